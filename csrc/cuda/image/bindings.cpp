#include "common/image/bindings.h"
#include "cuda/image/kernels.h"

namespace tfops::cuda {
namespace {

struct Cuda {
  static constexpr bool kReadsStrides = false;
  static void will_fill(const Tensor&) {}
  static constexpr auto resample = cuda::resample;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CUDA, library) { ImageBindings<Cuda>::add_to(library); }

}  // namespace tfops::cuda
