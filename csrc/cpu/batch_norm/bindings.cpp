#include "common/batch_norm/bindings.h"
#include "cpu/batch_norm/kernels.h"
#include "cpu/tensors.h"

namespace tfops::cpu {
namespace {

struct Cpu {
  static bool can_read(const ChannelCall&, const void*) { return true; }
  static constexpr auto will_fill = cpu::will_fill;
  static void sums(const ChannelSumsCall& call) { TFOPS_ACTIVE_KERNEL(channel_sums)(call); }
  static void map(const ChannelMapCall& call) { TFOPS_ACTIVE_KERNEL(channel_map)(call); }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) { BatchNormBindings<Cpu>::add_to(library); }

}  // namespace tfops::cpu
