// The primitives that turn offsets into ids, as torch sees them. Dimensions before the last are a
// batch.
#pragma once

#include "cuda/segment/grouping_bindings.h"

namespace tfops::cuda {

inline Shape batch_of(const Tensor& tensor) { return tensor.sizes().slice(0, tensor.dim() - 1); }

inline Tensor allocate_lines(const Tensor& like, int64_t length, ScalarType dtype) {
  std::vector<int64_t> shape = like.sizes().vec();
  shape.back() = length;
  return allocate(like, shape, dtype);
}

// Replaces `tensor` by a dense copy if it must, so that this outlives the call.
inline SegmentIds describe_lines(const char* op, const char* name, Tensor& tensor) {
  const bool is_wide = segment::is_int64(op, name, tensor);
  if (tensor.dim() == 0) fail(op, ": ", name, " must have a dimension, got a scalar");
  tensor = tfops::contiguous(tensor);
  return {tensor.const_data_ptr(), 1, is_wide, tensor.sizes().back(), 0};
}

inline RunsCall describe_runs(const char* op, const char* name, Tensor& offsets) {
  RunsCall call{op, offsets.get_device_index(), describe_lines(op, name, offsets), 1};
  for (const int64_t size : batch_of(offsets)) call.members *= size;
  return call;
}

inline Tensor run_ids(Tensor indptr, std::optional<int64_t> length, Text op) {
  RunsCall call = describe_runs(op.c_str(), "indptr", indptr);
  if (length && *length < 0) fail(op, ": length must not be negative");
  call.length = length.value_or(0);
  if (!length && indptr.numel() > 0) {
    const Tensor largest = torch::stable::amax(torch::stable::flatten(indptr), 0);
    call.length = std::max<int64_t>(read_on_host(call.op, largest, "indptr", "out"), 0);
  }
  call.runs = call.offsets.rows - 1;
  const Tensor ids = allocate_lines(indptr, call.length, ScalarType::Long);
  find_runs(call, static_cast<int64_t*>(ids.mutable_data_ptr()), nullptr);
  return ids;
}

inline std::tuple<Tensor, Tensor, Tensor> bags(Tensor input, Tensor offsets, bool has_last,
                                               std::optional<int64_t> padding, Text op) {
  check_same_device(op.c_str(), "offsets", offsets, "input", input);
  RunsCall call = describe_runs(op.c_str(), "offsets", offsets);
  const SegmentIds values = describe_lines(call.op, "input", input);
  if (!batch_of(input).equals(batch_of(offsets))) {
    fail(op, ": offsets must be 1-D, got shape ", shape_text(offsets.sizes()));
  }
  if (call.offsets.rows == 0 && (has_last || values.rows > 0)) {
    fail(op, ": offsets must start at 0, but has no elements");
  }
  call.length = values.rows;
  call.runs = call.offsets.rows - has_last;
  if (call.runs > INT32_MAX)
    fail(op, ": at most ", INT32_MAX, " bags are supported, got ", call.runs);
  call.covers_all = true;
  if (padding) call.padding = {values, *padding};

  const Tensor ids = allocate_lines(input, call.length, ScalarType::Int);
  const Tensor ends = allocate_lines(input, call.runs, ScalarType::Long);
  const Tensor order = allocate_lines(input, padding ? call.length : 0, ScalarType::Long);
  find_runs(call, static_cast<int32_t*>(ids.mutable_data_ptr()), positions_of(ends));
  if (padding && call.members > 0) {
    const SegmentCall grouping{.op = call.op,
                               .device_index = call.device_index,
                               .ids = {ids.const_data_ptr(), 1, false, call.length, call.runs}};
    group_ids(grouping, call.members, positions_of(order), positions_of(ends));
  }
  return {ids, order, ends};
}

}  // namespace tfops::cuda
