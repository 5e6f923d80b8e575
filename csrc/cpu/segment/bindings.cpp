#include "common/segment_bindings.h"
#include "cpu/segment/ids.h"
#include "cpu/segment/kernels.h"
#include "cpu/tensors.h"

namespace tfops::cpu {
namespace {

struct Cpu {
  static constexpr auto allocate = cpu::allocate;
  static void check_ids(const SegmentCall& call) { cpu::check_ids(call); }
  static void reduce(SegmentCall call) { TFOPS_ACTIVE_KERNEL(segment_reduce)(call); }
  static void spread(SegmentCall call) { TFOPS_ACTIVE_KERNEL(segment_spread)(call); }
  static void reduce_jvp(SegmentCall call) { TFOPS_ACTIVE_KERNEL(segment_reduce_jvp)(call); }
  static void reduce_vjp(SegmentCall call) { TFOPS_ACTIVE_KERNEL(segment_reduce_vjp)(call); }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) { SegmentBindings<Cpu>::add_to(library); }

}  // namespace tfops::cpu
