// Turns tensors into a SegmentCall. Anyone can call our internal ops, so nothing here relies on the
// checks in Python.
#pragma once

#include <algorithm>
#include <optional>
#include <string_view>

#include "common/segment/call.h"
#include "common/tensors.h"

namespace tfops::segment {

// In the order of Reduction.
constexpr std::array<std::string_view, 6> kUnsortedOps = {
    "unsorted_segment_sum",  "unsorted_segment_mean", "unsorted_segment_sqrt_n",
    "unsorted_segment_prod", "unsorted_segment_min",  "unsorted_segment_max"};

inline Reduction parse_reduction(std::string_view name) {
  static constexpr size_t kPrefix = std::string_view("unsorted_segment_").size();
  const auto found =
      std::ranges::find(kUnsortedOps, name, [](auto op) { return op.substr(kPrefix); });
  if (found == kUnsortedOps.end()) {
    fail("segment reduction must be sum, mean, sqrt_n, prod, min or max, got '", name, "'");
  }
  return static_cast<Reduction>(found - kUnsortedOps.begin());
}

inline bool is_int64(const char* op, const char* name, const Tensor& ids) {
  const ScalarType dtype = ids.scalar_type();
  if (dtype != ScalarType::Int && dtype != ScalarType::Long) {
    fail(op, ": ", name, " must be int32 or int64, got ", dtype_name(dtype));
  }
  return dtype == ScalarType::Long;
}

inline SegmentIds describe_ids(const char* op, const char* name, const Tensor& ids) {
  const bool is_wide = is_int64(op, name, ids);
  if (ids.dim() != 1) fail(op, ": ", name, " must be 1-D, got shape ", shape_text(ids.sizes()));
  return {ids.const_data_ptr(), ids.stride(0), is_wide, ids.size(0), 0};
}

inline SegmentCall describe(const char* op, Reduction reduction, const char* name,
                            const Tensor& tensor, const Tensor& ids) {
  SegmentCall call{};
  call.op = op;
  call.reduction = reduction;
  call.dtype = tensor.scalar_type();
  call.device_index = tensor.get_device_index();
  visit_dtype(call.dtype, op, [&]<class T>() {
    if (kIsComplex<T> && is_extremum(reduction)) {
      fail(op, ": ", name, " must be real, got ", dtype_name(call.dtype));
    }
  });
  if (tensor.dim() == 0) fail(op, ": ", name, " must have rows, got a scalar");
  call.ids = describe_ids(op, "segment_ids", ids);
  check_same_device(op, "segment_ids", ids, name, tensor);
  return call;
}

inline void check_row_count(const SegmentCall& call, const char* name, const Tensor& tensor) {
  if (tensor.size(0) != call.ids.rows) {
    fail(call.op, ": segment_ids has ", call.ids.rows, " ids, but ", name, " has shape ",
         shape_text(tensor.sizes()));
  }
}

inline void set_num_segments(SegmentCall& call, int64_t num_segments) {
  if (num_segments < 0) fail(call.op, ": num_segments must not be negative, got ", num_segments);
  call.ids.num_segments = num_segments;
}

inline void set_empty_value(SegmentCall& call, const std::optional<Tensor>& empty_value,
                            const Tensor& data) {
  if (!empty_value) return;
  if (!is_extremum(call.reduction)) fail(call.op, ": only min and max take an empty_value");
  check_like(call.op, "empty_value", *empty_value, {}, "data", data);
  call.empty_value = empty_value->const_data_ptr();
}

// The edges whose distinct indices are wanted. Only the signs of their ids matter.
inline SegmentCall describe_distinct(const char* op, const Tensor& indices, const Tensor& ids,
                                     int64_t rows) {
  SegmentCall call{.op = op,
                   .device_index = ids.get_device_index(),
                   .ids = describe_ids(op, "segment_ids", ids),
                   .gather = {true, describe_ids(op, "indices", indices)}};
  check_same_device(op, "segment_ids", ids, "indices", indices);
  check_row_count(call, "indices", indices);
  if (std::max(call.ids.rows, rows) > UINT32_MAX) {
    fail(op, ": at most ", UINT32_MAX, " indices and rows of data are supported");
  }
  call.ids.num_segments = INT64_MAX;
  call.gather.indices.num_segments = std::max<int64_t>(rows, 0);
  return call;
}

inline ScalarType result_dtype(const SegmentCall& call) {
  ScalarType dtype = call.dtype;
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if (is_average(call.reduction)) {
      dtype = torch::headeronly::CppTypeToScalarType<Quotient<T>>::value;
    }
  });
  return dtype;
}

}  // namespace tfops::segment
