#include "common/batch_norm/bindings.h"
#include "cuda/batch_norm/kernels.h"

namespace tfops::cuda {
namespace {

struct Cuda {
  static constexpr bool kNeedsCenter = false;
  // A misaligned array is copied, so that the order of a sum never depends on an address.
  static bool can_read(const ChannelCall& call, const void* array) {
    return reinterpret_cast<uintptr_t>(array) % channel_alignment(call) == 0;
  }
  static void will_fill(const Tensor&) {}
  static constexpr auto sums = channel_sums;
  static constexpr auto map = channel_map;
  static constexpr auto move = channel_move;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CUDA, library) { BatchNormBindings<Cuda>::add_to(library); }

}  // namespace tfops::cuda
