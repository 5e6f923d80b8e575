#include "common/elementwise/bindings.h"
#include "cpu/elementwise/kernels.h"
#include "cpu/recycling.h"

namespace tfops::cpu {
namespace {

struct Cpu {
  static constexpr auto to_fill = recycled;
  static constexpr auto gradient = elementwise_gradient;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) { ElementwiseBindings<Cpu>::add_to(library); }

}  // namespace tfops::cpu
