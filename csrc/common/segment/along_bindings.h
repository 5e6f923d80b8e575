// The primitives of along.h as torch sees them, for any device.
//
// A Device supplies `allocate` and `contiguous`, and is constructed from an AlongLayout. Its
// methods are `highest_id`, which is at least -1, `check_ids`, and the kernels `linear` and
// `extremum`, which are given at least one element to write.
#pragma once

#include <torch/csrc/stable/library.h>

#include "common/segment/along.h"
#include "common/segment/checks.h"
#include "common/text.h"

namespace tfops::segment {

inline Tensor view_of(const Tensor& tensor, Shape sizes, Shape strides) {
  AtenTensorHandle view;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), sizes.size(), sizes.data(),
                                                        strides.data(), 0, &view));
  return Tensor(view);
}

// The int64 elements that these sizes and strides pick from `tensor`, with no gaps.
template <class Device>
Tensor dense_int64(const Tensor& tensor, Shape sizes, Shape strides) {
  bool is_ready = tensor.scalar_type() == ScalarType::Long;
  for (int64_t dim = sizes.size(), step = 1; dim-- > 0; step *= sizes[dim]) {
    is_ready &= sizes[dim] == 1 || strides[dim] == step;
  }
  if (is_ready) return tensor;
  Tensor copy = Device::allocate(tensor, sizes, ScalarType::Long);
  return torch::stable::copy_(copy, view_of(tensor, sizes, strides));
}

enum class Linear { kAdd, kTake, kPlace };  // the last adds, given that no two ids are equal

struct AlongLayout {
  AlongCall call;
  Tensor src, ids;  // which `call` points into
  int64_t dim;
  int64_t held_ids;  // those of the call, or if it has none, the whole index, which sets the size
  bool is_integer;
};

// Checks a call, and finds the layout of along.h in it. A 1-D index lies along `dim`. Any other has
// the first dimensions of `src`, or size 1 in place of any but `dim`.
template <class Device>
class AlongBindings : AlongLayout {
 public:
  template <class Library>
  static void add_to(Library& library) {
    library.impl("_segment_add_along", TORCH_BOX(&Of<Linear::kAdd>::linear));
    library.impl("_segment_take_along", TORCH_BOX(&Of<Linear::kTake>::linear));
    library.impl("_segment_place_along", TORCH_BOX(&Of<Linear::kPlace>::linear));
    library.impl("_segment_extremum_along", TORCH_BOX(&extremum));
  }

 private:
  // GCC 12 crashes on the address of a member template here.
  template <Linear kKind>
  struct Of {
    static Tensor linear(Tensor src, Tensor index, int64_t dim, std::optional<int64_t> size,
                         bool is_mean, bool may_drop, Text op) {
      constexpr bool kTakes = kKind == Linear::kTake;
      AlongBindings job(op, src, index, dim, size, may_drop, kTakes);
      if (is_mean && job.is_integer) fail(op, ": only floats and complex numbers have this mean");
      job.call.is_mean = is_mean;
      return job.within_memory([&] {
        Tensor out = job.allocate_out(kTakes, job.call.dtype);
        job.call.out = out.mutable_data_ptr();
        out.numel() > 0 ? job.device_.linear(kKind, out) : job.device_.check_ids();
        return out;
      });
    }
  };

  static std::tuple<Tensor, Tensor> extremum(Tensor src, Tensor index, int64_t dim,
                                             std::optional<int64_t> size, bool largest,
                                             bool may_drop, Text op) {
    AlongBindings job(op, src, index, dim, size, may_drop, false);
    return job.within_memory([&] {
      Tensor best = job.allocate_out(false, job.call.dtype);
      Tensor winners = job.allocate_out(false, ScalarType::Long);
      job.call.out = best.mutable_data_ptr();
      int64_t* const positions = static_cast<int64_t*>(winners.mutable_data_ptr());
      best.numel() > 0 ? job.device_.extremum(largest, positions) : job.device_.check_ids();
      return std::tuple{best, winners};
    });
  }

  // `values` is the table if `takes`, and else the elements.
  AlongBindings(const Text& op, const Tensor& values, const Tensor& index, int64_t given_dim,
                std::optional<int64_t> size, bool may_drop, bool takes)
      : AlongLayout{{.op = op.c_str(),
                     .dtype = values.scalar_type(),
                     .may_drop = may_drop,
                     .device_index = values.get_device_index()},
                    values,
                    index},
        device_(*this) {
    const int64_t rank = src.dim();
    if (given_dim < -rank || given_dim >= rank) {
      fail(op, ": dim must be a dimension of src, got ", given_dim);
    }
    dim = given_dim < 0 ? given_dim + rank : given_dim;
    is_int64(call.op, "index", index);
    check_same_device(call.op, "index", index, "src", src);
    visit_dtype(call.dtype, call.op, [&]<class T>() { is_integer = kIsInteger<T>; });
    find_layout(index, takes);
    src = Device::contiguous(src);
    call.in = src.const_data_ptr();

    if (takes && size && *size != src.size(dim)) {
      fail(op, ": dim_size must be ", src.size(dim), ", got ", *size);
    }
    if (size && *size < 0) fail(op, ": dim_size must not be negative, got ", *size);
    call.size = takes  ? src.size(dim)
                : size ? *size
                       : std::min(device_.highest_id(), INT64_MAX - 1) + 1;
  }

  void find_layout(const Tensor& index, bool takes) {
    const int64_t rank = src.dim(), first = index.dim() == 1 ? dim : 0;
    std::vector<int64_t> sizes = src.sizes().vec(), strides(rank);
    bool fits = first + index.dim() > dim && first + index.dim() <= rank;
    if (fits && takes) sizes[dim] = index.size(dim - first);
    int64_t last_varying = dim;
    call.shares_ids = true;
    for (int64_t each = first; fits && each < first + index.dim(); ++each) {
      const int64_t size = index.size(each - first);
      fits = size == sizes[each] || (size == 1 && each != dim);
      if (size != 1) strides[each] = index.stride(each - first);
      if (strides[each] == 0 && size != 0) continue;
      call.shares_ids &= each >= dim;
      last_varying = std::max(last_varying, each);
    }
    if (!fits) {
      fail(call.op, ": index of shape ", shape_text(index.sizes()), " does not fit src of shape ",
           shape_text(src.sizes()), " with dim = ", dim);
    }
    call.length = sizes[dim];
    call.slabs = call.groups = call.width = 1;
    for (int64_t each = 0; each < rank; ++each) {
      if (each == dim) continue;
      (each < dim ? call.slabs : each <= last_varying ? call.groups : call.width) *= sizes[each];
      if (each < dim ? call.shares_ids : each > last_varying) sizes[each] = 1;
    }
    held_ids = call.id_count();
    if (held_ids > 0) {
      ids = dense_int64<Device>(index, sizes, strides);
    } else {
      ids = dense_int64<Device>(index, index.sizes(), index.strides());
      held_ids = index.numel();
    }
    call.ids = static_cast<const int64_t*>(ids.const_data_ptr());
  }

  Tensor allocate_out(bool takes, ScalarType dtype) const {
    std::vector<int64_t> shape = src.sizes().vec();
    shape[dim] = takes ? call.length : call.size;
    return Device::allocate(src, shape, dtype);
  }

  // Returns compute(), or says which size there was no memory for.
  template <class Compute>
  auto within_memory(const Compute& compute) const {
    try {
      return compute();
    } catch (const std::bad_alloc&) {
      fail<std::runtime_error>(call.op, ": out of memory with dim_size = ", call.size,
                               " and src of shape ", shape_text(src.sizes()));
    }
  }

  Device device_;
};

}  // namespace tfops::segment
