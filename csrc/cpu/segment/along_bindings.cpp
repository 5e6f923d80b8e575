// The primitives of along.h as torch sees them. Other devices build them from other ops.
#include <torch/csrc/stable/library.h>

#include "common/segment/checks.h"
#include "common/text.h"
#include "cpu/segment/along.h"
#include "cpu/segment/kernels.h"
#include "cpu/tensors.h"

namespace tfops::cpu {
namespace {

using Sizes = std::vector<int64_t>;

Tensor dense(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

// The int64 elements that these sizes and strides pick from `tensor`, with no gaps.
Tensor dense_int64(const Tensor& tensor, Shape sizes, Shape strides) {
  bool is_ready = tensor.scalar_type() == ScalarType::Long;
  for (int64_t dim = sizes.size(), step = 1; dim-- > 0; step *= sizes[dim]) {
    is_ready &= sizes[dim] == 1 || strides[dim] == step;
  }
  if (is_ready) return tensor;
  AtenTensorHandle view;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), sizes.size(), sizes.data(),
                                                        strides.data(), 0, &view));
  Tensor copy = allocate(tensor, sizes, ScalarType::Long);
  return torch::stable::copy_(copy, Tensor(view));
}

// Checks a call, and finds the layout of along.h in it. A 1-D index lies along `dim`. Any other has
// the first dimensions of `src`, or size 1 in place of any but `dim`.
class Along {
 public:
  // `src` is the table if `takes`, and else the elements.
  Along(const Text& op, const Tensor& src, const Tensor& index, int64_t dim,
        std::optional<int64_t> size, bool may_drop, bool takes)
      : call_{.op = op.c_str(), .dtype = src.scalar_type()},
        may_drop_(may_drop),
        src_(src),
        ids_(index) {
    const int64_t rank = src.dim();
    if (dim < -rank || dim >= rank) fail(op, ": dim must be a dimension of src, got ", dim);
    dim_ = dim < 0 ? dim + rank : dim;
    segment::is_int64(call_.op, "index", index);
    check_same_device(call_.op, "index", index, "src", src);
    visit_dtype(call_.dtype, call_.op, [&]<class T>() { is_integer_ = kIsInteger<T>; });
    find_layout(src, index, takes);
    src_ = dense(src);
    call_.in = src_.const_data_ptr();

    if (takes && size && *size != src.size(dim_)) {
      fail(op, ": dim_size must be ", src.size(dim_), ", got ", *size);
    }
    if (size && *size < 0) fail(op, ": dim_size must not be negative, got ", *size);
    call_.size = takes  ? src.size(dim_)
                 : size ? *size
                        : std::min(bounds().highest, INT64_MAX - 1) + 1;
  }

  Tensor allocate_out(bool takes, ScalarType dtype) const {
    Sizes shape = src_.sizes().vec();
    shape[dim_] = takes ? call_.length : call_.size;
    return allocate(src_, shape, dtype);
  }

  // Returns compute(), or says which size there was no memory for.
  template <class Compute>
  auto within_memory(const Compute& compute) const {
    try {
      return compute();
    } catch (const std::bad_alloc&) {
      fail<std::runtime_error>(call_.op, ": out of memory with dim_size = ", call_.size,
                               " and src of shape ", shape_text(src_.sizes()));
    }
  }

  template <class Kernel>
  void run(const Tensor& out, const Kernel& kernel) {
    call_.out = out.mutable_data_ptr();
    if (out.numel() == 0 || !kernel(call_)) check_ids();
  }

  Tensor linear(bool takes, bool is_mean) {
    if (is_mean && is_integer_) fail(call_.op, ": only floats and complex numbers have this mean");
    call_.is_mean = is_mean;
    return within_memory([&] {
      Tensor out = allocate_out(takes, call_.dtype);
      run(out, [&](const AlongCall& call) {
        if (!suits_rows() || (takes && is_integer_)) {
          return (takes ? TFOPS_ACTIVE_KERNEL(take_along) : TFOPS_ACTIVE_KERNEL(add_along))(call);
        }
        check_ids();
        by_rows(takes ? TFOPS_ACTIVE_KERNEL(segment_spread) : TFOPS_ACTIVE_KERNEL(segment_reduce),
                out);
        return true;
      });
      return out;
    });
  }

 private:
  void find_layout(const Tensor& src, const Tensor& index, bool takes) {
    const int64_t rank = src.dim(), first = index.dim() == 1 ? dim_ : 0;
    Sizes sizes = src.sizes().vec(), strides(rank);
    bool fits = first + index.dim() > dim_ && first + index.dim() <= rank;
    if (fits && takes) sizes[dim_] = index.size(dim_ - first);
    int64_t last_varying = dim_;
    call_.shares_ids = true;
    for (int64_t dim = first; fits && dim < first + index.dim(); ++dim) {
      const int64_t size = index.size(dim - first);
      fits = size == sizes[dim] || (size == 1 && dim != dim_);
      if (size != 1) strides[dim] = index.stride(dim - first);
      if (strides[dim] == 0 && size != 0) continue;
      call_.shares_ids &= dim >= dim_;
      last_varying = std::max(last_varying, dim);
    }
    if (!fits) {
      fail(call_.op, ": index of shape ", shape_text(index.sizes()), " does not fit src of shape ",
           shape_text(src.sizes()), " with dim = ", dim_);
    }
    call_.length = sizes[dim_];
    call_.slabs = call_.groups = call_.width = 1;
    for (int64_t dim = 0; dim < rank; ++dim) {
      if (dim == dim_) continue;
      (dim < dim_ ? call_.slabs : dim <= last_varying ? call_.groups : call_.width) *= sizes[dim];
      if (dim < dim_ ? call_.shares_ids : dim > last_varying) sizes[dim] = 1;
    }
    ids_ = dense_int64(index, sizes, strides);
    call_.ids = static_cast<const int64_t*>(ids_.const_data_ptr());
    id_count_ = (call_.shares_ids ? 1 : call_.slabs) * call_.length * call_.groups;
    if (id_count_ == 0 && index.numel() > 0) {  // it has no elements to place, but sets the size
      const Tensor whole = dense_int64(index, index.sizes(), index.strides());
      const auto* ids = static_cast<const int64_t*>(whole.const_data_ptr());
      bounds_ = TFOPS_ACTIVE_KERNEL(id_bounds)(ids, whole.numel());
    }
  }

  const IdBounds& bounds() {
    if (!bounds_) bounds_ = TFOPS_ACTIVE_KERNEL(id_bounds)(call_.ids, id_count_);
    return *bounds_;
  }

  void check_ids() {
    if (may_drop_ || id_count_ == 0) return;
    if (!bounds().has_negative && bounds().highest < call_.size) return;
    const auto is_outside = [&](int64_t id) { return id < 0 || id >= call_.size; };
    const int64_t at = std::find_if(call_.ids, call_.ids + id_count_ - 1, is_outside) - call_.ids;
    fail<std::out_of_range>(call_.op, ": index has ", call_.ids[at], " at position ",
                            at / call_.groups % call_.length, " of dimension ", dim_,
                            ", but must be at least 0 and less than ", call_.size);
  }

  // The kernels of rows drop a negative id, but refuse one that is too large.
  bool suits_rows() {
    constexpr int64_t kFewSlabs = 8, kLargeSlab = 1 << 18, kWorthAPlan = 1 << 11;
    if (call_.length * call_.width < kWorthAPlan) return false;
    const bool is_large = call_.slabs < kFewSlabs && call_.length * call_.width >= kLargeSlab;
    return call_.groups == 1 && (call_.slabs == 1 || is_large) && call_.size > 0 &&
           bounds().highest < call_.size;
  }

  void by_rows(void (*kernel)(SegmentCall), const Tensor& out) const {
    const auto slab_bytes = [&](const Tensor& x) {
      return x.numel() / call_.slabs * x.element_size();
    };
    for (int64_t slab = 0; slab < call_.slabs; ++slab) {
      kernel({.op = call_.op,
              .reduction = call_.is_mean ? Reduction::kMean : Reduction::kSum,
              .dtype = call_.dtype,
              .ids = {call_.ids_of(slab), 1, true, call_.length, call_.size},
              .width = call_.width,
              .whole_width = call_.width,
              .values = {static_cast<const char*>(call_.in) + slab * slab_bytes(src_), call_.width},
              .out = static_cast<char*>(call_.out) + slab * slab_bytes(out)});
    }
  }

  AlongCall call_;
  const bool may_drop_;
  bool is_integer_;
  int64_t dim_, id_count_;
  Tensor src_, ids_;
  std::optional<IdBounds> bounds_;
};

template <bool kTakes>
Tensor linear(Tensor src, Tensor index, int64_t dim, std::optional<int64_t> size, bool is_mean,
              bool may_drop, Text op) {
  return Along(op, src, index, dim, size, may_drop, kTakes).linear(kTakes, is_mean);
}

std::tuple<Tensor, Tensor> extremum(Tensor src, Tensor index, int64_t dim,
                                    std::optional<int64_t> size, bool largest, bool may_drop,
                                    Text op) {
  Along along(op, src, index, dim, size, may_drop, false);
  return along.within_memory([&] {
    Tensor best = along.allocate_out(false, src.scalar_type());
    Tensor winners = along.allocate_out(false, ScalarType::Long);
    along.run(best, [&](const AlongCall& call) {
      return TFOPS_ACTIVE_KERNEL(extremum_along)(call, largest,
                                                 static_cast<int64_t*>(winners.mutable_data_ptr()));
    });
    return std::tuple{best, winners};
  });
}

// Returns the last of a line of offsets.
int64_t checked_offsets(const Text& op, const int64_t* offsets, int64_t count, int64_t limit) {
  int64_t before = 0;
  for (int64_t at = 0; at < count; before = offsets[at++]) {
    if (offsets[at] < 0 || offsets[at] > limit) {
      fail<std::out_of_range>(op, ": indptr has ", offsets[at], " at position ", at,
                              ", but must be from 0 to ", limit);
    }
    if (offsets[at] < before) {
      fail(op, ": indptr has ", offsets[at], " at position ", at, ", after ", before,
           ", but must not decrease");
    }
  }
  return before;
}

Tensor run_ids(Tensor indptr, std::optional<int64_t> given_length, Text op) {
  segment::is_int64(op.c_str(), "indptr", indptr);
  if (indptr.dim() == 0) fail(op, ": indptr must have a dimension, got a scalar");
  if (given_length && *given_length < 0) fail(op, ": length must not be negative");
  const Tensor kept = dense_int64(indptr, indptr.sizes(), indptr.strides());
  const int64_t* offsets = static_cast<const int64_t*>(kept.const_data_ptr());
  Sizes shape = indptr.sizes().vec();
  const int64_t count = shape.back(), lines = count > 0 ? indptr.numel() / count : 0;
  int64_t length = given_length.value_or(0);
  for (int64_t line = 0; line < lines; ++line) {
    const int64_t limit = given_length.value_or(INT64_MAX);
    length = std::max(length, checked_offsets(op, offsets + line * count, count, limit));
  }
  shape.back() = length;
  try {
    Tensor ids = allocate(indptr, shape, ScalarType::Long);
    int64_t* out = static_cast<int64_t*>(ids.mutable_data_ptr());
    if (count == 0) std::fill_n(out, ids.numel(), -1);
    for (int64_t line = 0; line < lines; ++line) {
      TFOPS_ACTIVE_KERNEL(write_run_ids)(offsets + line * count, count - 1, out + line * length,
                                         length);
    }
    return ids;
  } catch (const std::bad_alloc&) {
    fail<std::runtime_error>(op, ": out of memory for an indptr that ends at ", length);
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) {
  library.impl("_segment_add_along", TORCH_BOX(&linear<false>));
  library.impl("_segment_take_along", TORCH_BOX(&linear<true>));
  library.impl("_segment_extremum_along", TORCH_BOX(&extremum));
  library.impl("_segment_run_ids", TORCH_BOX(&run_ids));
}

}  // namespace tfops::cpu
