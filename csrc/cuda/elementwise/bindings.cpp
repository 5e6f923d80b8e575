#include "common/elementwise/bindings.h"
#include "cuda/elementwise/kernels.h"

namespace tfops::cuda {
namespace {

struct Cuda {
  static void will_fill(const Tensor&) {}
  static constexpr auto gradient = elementwise_gradient;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CUDA, library) { ElementwiseBindings<Cuda>::add_to(library); }

}  // namespace tfops::cuda
