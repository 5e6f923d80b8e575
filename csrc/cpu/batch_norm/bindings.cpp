#include "common/batch_norm/bindings.h"
#include "cpu/batch_norm/kernels.h"
#include "cpu/tensors.h"

namespace tfops::cpu {
namespace {

struct Cpu {
  static constexpr bool kNeedsCenter = true;
  static bool can_read(const ChannelCall&, const void*) { return true; }
  static constexpr auto will_fill = cpu::will_fill;
  static void sums(const ChannelSumsCall& call) { TFOPS_ACTIVE_KERNEL(channel_sums)(call); }

  static void map(const ChannelMapCall& call, const RunningCall& running) {
    TFOPS_ACTIVE_KERNEL(channel_map)(call);
    move(running);
  }

  static void move(const RunningCall call) {
    for (int64_t channel = 0; channel < call.channels; ++channel) {
      call.is_double ? move_statistics<double>(call, channel)
                     : move_statistics<float>(call, channel);
    }
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) { BatchNormBindings<Cpu>::add_to(library); }

}  // namespace tfops::cpu
