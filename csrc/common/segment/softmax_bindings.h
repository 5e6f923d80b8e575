// Softmax over ids that may come with a grouping, as torch sees it, for any device.
#pragma once

#include "common/segment/gather_bindings.h"

namespace tfops::segment {

template <class Device>
class SoftmaxBindings : GatherBindings<Device> {
 public:
  template <class Library>
  static void add_to(Library& library) {
    library.impl("_segment_softmax", TORCH_BOX(&softmax));
    library.impl("_segment_softmax_vjp", TORCH_BOX(&softmax_vjp));
  }

 private:
  using Optional = std::optional<Tensor>;

  static Tensor softmax(Tensor data, Tensor ids, int64_t count, Optional order, Optional ends) {
    SegmentCall call = describe_grouped(data, ids, count, order, ends);
    if (count > 0) call.reduction = Reduction::kMax;  // that of the first pass
    return run<Device>(or_zeros(Device::softmax, call), call, {{&SegmentCall::values, data}},
                       call.ids.rows, call.dtype);
  }

  static Tensor softmax_vjp(Tensor grad, Tensor softmax, Tensor ids, int64_t count, Optional order,
                            Optional ends) {
    const SegmentCall call = describe_grouped(softmax, ids, count, order, ends);
    check_like(call.op, "grad", grad, softmax.sizes(), "softmax", softmax);
    return run<Device>(or_zeros(Device::softmax_vjp, call), call,
                       {{&SegmentCall::values, grad}, {&SegmentCall::data, softmax}}, call.ids.rows,
                       call.dtype);
  }

  // With no segments, every row is dropped.
  static Kernel or_zeros(Kernel kernel, const SegmentCall& call) {
    return call.ids.num_segments > 0 ? kernel : Device::spread;
  }

  static SegmentCall describe_grouped(const Tensor& data, const Tensor& ids, int64_t count,
                                      Optional& order, Optional& ends) {
    SegmentCall call = describe(ends ? "segment_softmax" : "unsorted_segment_softmax",
                                Reduction::kSum, "data", data, ids);
    if (call.dtype != ScalarType::Float && call.dtype != ScalarType::Double) {
      fail(call.op, ": this kernel takes float32 or float64, got ", dtype_name(call.dtype));
    }
    check_row_count(call, "data", data);
    set_num_segments(call, count);
    GatherBindings<Device>::set_grouping(call, order, ends, data);
    return call;
  }
};

}  // namespace tfops::segment
