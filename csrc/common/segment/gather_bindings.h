// The primitives of the sorted, sparse and grouped segment ops as torch sees them, for any device.
#pragma once

#include <torch/csrc/stable/library.h>

#include "common/segment/checks.h"
#include "common/segment/panels.h"
#include "common/text.h"

namespace tfops::segment {

template <class Device>
class GatherBindings {
 public:
  template <class Library>
  static void add_to(Library& library) {
    library.impl("_segment_gather_reduce", TORCH_BOX(&gather_reduce));
    library.impl("_segment_gather_dot", TORCH_BOX(&gather_dot));
  }

  // For a device that has `sorted_ends`. One call, since the dispatcher is most of a small one.
  static Tensor sorted_lookup(Tensor values, Tensor indices, Tensor ids,
                              std::optional<int64_t> num_segments, Text reduction,
                              bool /* sparse_gradient */, Text op) {
    const Tensor ends = Device::sorted_ends(ids, num_segments, op);
    return gather_reduce(values, {}, ends.numel(), indices, ids, {}, ends, {}, {}, {}, {}, {}, {},
                         reduction, {}, op);
  }

  static Tensor sparse_lookup(Tensor values, std::optional<Tensor> weights, int64_t num_segments,
                              Tensor indices, Tensor ids, std::optional<Tensor> order,
                              std::optional<Tensor> ends, Text reduction, Text op) {
    return gather_reduce(values, weights, num_segments, indices, ids, order, ends, {}, {}, {}, {},
                         {}, {}, reduction, {}, op);
  }

 protected:
  using Optional = std::optional<Tensor>;

  // Only the derivatives use the grouping of the indices, `back_order` and `back_ends`.
  static Tensor gather_reduce(Tensor values, Optional weights, int64_t num_segments,
                              Optional indices, Tensor ids, Optional order, Optional ends,
                              Optional by_index, Optional index_weights, Optional by_id,
                              Optional id_weights, Optional /* back_order */,
                              Optional /* back_ends */, Text reduction, Optional empty_value,
                              Text op) {
    SegmentCall call = describe(op.c_str(), parse_reduction(reduction), "data", values, ids);
    set_num_segments(call, num_segments);
    set_empty_value(call, empty_value, values);
    set_grouping(call, order, ends, values);
    if (indices) {
      set_indices(call, *indices, values);
    } else {
      check_row_count(call, "data", values);
    }
    if (!weights && !by_index && !by_id) {
      return run<Device>(Device::reduce, call, {{&SegmentCall::values, values}}, num_segments,
                         result_dtype(call));
    }

    if (!indices) fail(call.op, ": weights and gates need indices");
    if (is_average(call.reduction)) fail(call.op, ": an average takes neither weights nor a gate");
    const Optional& some_weights = weights ? weights : index_weights ? index_weights : id_weights;
    return within_memory(call, values, [&] {
      set_heads(call, some_weights && some_weights->dim() == 2 ? some_weights->size(1) : 1, values);
      call.gather.weights = dense_weights(call, weights, values);
      set_gate(call, by_index, index_weights, by_id, id_weights, values);
      // A panel would cut through heads.
      Buffer<Device>().make_rows_dense(values);
      return run<Device>(Device::weighted_reduce, call, {{&SegmentCall::values, values}},
                         num_segments, call.dtype);
    });
  }

  static Tensor gather_dot(Tensor left, Tensor right, int64_t heads, Tensor indices, Tensor ids,
                           Optional order, Optional /* ends */, Optional by_index,
                           Optional index_weights, Optional by_id, Optional id_weights,
                           Optional /* back_order */, Optional /* back_ends */, Text op) {
    SegmentCall call = describe(op.c_str(), Reduction::kSum, "data", left, ids);
    set_num_segments(call, right.dim() > 0 ? right.size(0) : 0);
    check_like(call.op, "grad", right, with_rows(left, call.ids.num_segments), "data", left);
    call.grouping.order = dense_positions(call, "order", order, call.ids.rows, left);
    set_indices(call, indices, left);
    return within_memory(call, left, [&] {
      set_heads(call, heads, left);
      set_gate(call, by_index, index_weights, by_id, id_weights, left);
      call.values = dense_matrix(left);
      const Matrix segment_values = dense_matrix(right);
      Tensor out = Device::allocate(left, {call.ids.rows, heads}, weight_dtype(call));
      call.out = out.mutable_data_ptr();
      if (out.numel() > 0) Device::dot(call, segment_values);
      return out;
    });
  }

  // These helpers replace a tensor by a dense copy where they must, so it outlives the call.
  static Matrix dense_matrix(Tensor& tensor) {
    Buffer<Device>().make_rows_dense(tensor);
    return {tensor.const_data_ptr(), tensor.stride(0)};
  }

  static const void* dense_data(const SegmentCall& call, const char* name, Optional& tensor,
                                Shape shape, ScalarType dtype, const Tensor& values) {
    if (!tensor) return nullptr;
    check_same_device(call.op, name, *tensor, "data", values);
    if (tensor->scalar_type() != dtype || !tensor->sizes().equals(shape)) {
      fail(call.op, ": ", name, " must be ", dtype_name(dtype), " of shape ", shape_text(shape),
           ", got ", dtype_name(tensor->scalar_type()), " of shape ", shape_text(tensor->sizes()));
    }
    if (!tensor->is_contiguous()) tensor = tfops::contiguous(*tensor);
    return tensor->const_data_ptr();
  }

  static const int64_t* dense_positions(const SegmentCall& call, const char* name, Optional& tensor,
                                        int64_t size, const Tensor& values) {
    return static_cast<const int64_t*>(
        dense_data(call, name, tensor, {size}, ScalarType::Long, values));
  }

  static Weights dense_weights(const SegmentCall& call, Optional& weights, const Tensor& values) {
    return dense_data(call, "weights", weights, {call.ids.rows, call.gather.heads},
                      weight_dtype(call), values);
  }

  static ScalarType weight_dtype(const SegmentCall& call) {
    visit_dtype(call.dtype, call.op, [&]<class T>() {
      if (!std::is_floating_point_v<Accumulator<T>>) {
        fail(call.op, ": weights need floating-point data, got ", dtype_name(call.dtype));
      }
    });
    return call.dtype == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
  }

  // Kernels list rows and indices in 32 bits, which halves their traffic.
  static void check_limit(const SegmentCall& call, const char* what, int64_t count) {
    if (count > UINT32_MAX)
      fail(call.op, ": at most ", UINT32_MAX, " ", what, " are supported, got ", count);
  }

  static void set_grouping(SegmentCall& call, Optional& order, Optional& ends,
                           const Tensor& values) {
    if (order) check_limit(call, "ids", call.ids.rows);
    call.grouping = {dense_positions(call, "order", order, call.ids.rows, values),
                     dense_positions(call, "ends", ends, call.ids.num_segments, values)};
  }

  static void set_indices(SegmentCall& call, const Tensor& indices, const Tensor& values) {
    call.gather.is_used = true;
    call.gather.heads = 1;
    call.gather.indices = describe_ids(call.op, "indices", indices);
    call.gather.indices.num_segments = values.size(0);
    check_same_device(call.op, "indices", indices, "data", values);
    check_row_count(call, "indices", indices);
    check_limit(call, "indices", call.ids.rows);
    check_limit(call, "rows of data", values.size(0));
    check_limit(call, "segments", call.ids.num_segments);
  }

  static void set_heads(SegmentCall& call, int64_t heads, const Tensor& values) {
    call.width = checked_width(call, values);
    if (heads > 0 ? call.width % heads != 0 : heads < 0 || call.width > 0) {
      fail(call.op, ": ", heads, " weights cannot share rows of ", call.width, " elements");
    }
    call.whole_width = call.width;
    call.gather.heads = heads;
  }

  static void set_gate(SegmentCall& call, Optional& by_index, Optional& index_weights,
                       Optional& by_id, Optional& id_weights, const Tensor& values) {
    if (!by_index && !by_id) return;
    if (!by_index || !by_id || call.reduction != Reduction::kSum) {
      fail(call.op, ": a gate needs both of its sides, and a sum");
    }
    check_like(call.op, "by_index", *by_index, values.sizes(), "data", values);
    check_like(call.op, "by_id", *by_id, with_rows(values, call.ids.num_segments), "data", values);
    call.gather.has_gate = true;
    call.data = dense_matrix(*by_index);
    call.result = dense_matrix(*by_id);
    call.gather.index_weights = dense_weights(call, index_weights, values);
    call.gather.id_weights = dense_weights(call, id_weights, values);
  }
};

}  // namespace tfops::segment
