// A GPU's part of the bindings along a dimension, and those of scatter/_shortcuts.py.
#pragma once

#include "common/segment/along_bindings.h"
#include "common/segment/math.h"
#include "common/segment/panels.h"
#include "cuda/segment/offset_bindings.h"

namespace tfops::cuda {

class Along {
 public:
  static constexpr auto allocate = tfops::allocate;
  static constexpr auto contiguous = tfops::contiguous;

  explicit Along(const segment::AlongLayout& layout) : layout_(layout), call_(layout.call) {}

  int64_t highest_id() const {
    if (layout_.held_ids == 0) return -1;
    const Tensor highest =
        torch::stable::amax(segment::view_of(layout_.ids, {layout_.held_ids}, {1}), 0);
    return std::max<int64_t>(read_on_host(call_.op, highest, "index", "dim_size"), -1);
  }

  void check_ids() const {
    cuda::check_ids({.op = call_.op, .device_index = call_.device_index, .ids = listed_ids(call_)});
  }

  void linear(segment::Linear kind, const Tensor&) const {
    using enum segment::Linear;
    (kind == kTake ? take_along : kind == kPlace ? place_along : add_along)(call_);
  }

  void extremum(bool largest, int64_t* winners) const { extremum_along(call_, largest, winners); }

 private:
  const segment::AlongLayout& layout_;
  const AlongCall& call_;
};

template <class Device>
Tensor add_runs(Tensor src, Tensor indptr, bool is_mean, Text op) {
  const Reduction reduction = is_mean ? Reduction::kMean : Reduction::kSum;
  SegmentCall call = segment::describe(op.c_str(), reduction, "src", src, indptr);
  const int64_t runs = call.ids.rows - 1;
  if (runs < 0) fail(op, ": indptr must have an element");
  const Tensor offsets = segment::dense_int64<Device>(indptr, indptr.sizes(), indptr.strides());
  call.ids = {.rows = src.size(0), .num_segments = runs};
  call.grouping.ends = static_cast<const int64_t*>(offsets.const_data_ptr()) + 1;
  if (runs == 0 || segment::checked_width(call, src) == 0) {
    run_ids(offsets, call.ids.rows, op);  // only for its checks
    call.ids.rows = 0;
  }
  return segment::run<Device>(segment_add_runs, call, {{&SegmentCall::values, src}}, runs,
                              segment::result_dtype(call));
}

template <class Device>
Tensor index_softmax(Tensor src, Tensor index, int64_t size, Text op) {
  SegmentCall call = segment::describe(op.c_str(), Reduction::kMax, "src", src, index);
  visit_wide_float(call, []<class>() {});
  segment::check_row_count(call, "src", src);
  segment::set_num_segments(call, size);
  call.ids.refuses_negative = true;
  if (size == 0) call.reduction = Reduction::kSum;  // every id is bad, which `spread` asserts
  return segment::run<Device>(size > 0 ? segment_index_softmax : segment_spread, call,
                              {{&SegmentCall::values, src}}, call.ids.rows, call.dtype);
}

}  // namespace tfops::cuda
