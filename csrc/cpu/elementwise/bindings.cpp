#include "common/elementwise/bindings.h"
#include "cpu/elementwise/kernels.h"
#include "cpu/tensors.h"

namespace tfops::cpu {
namespace {

struct Cpu {
  static constexpr auto will_fill = cpu::will_fill;
  static constexpr auto gradient = elementwise_gradient;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) { ElementwiseBindings<Cpu>::add_to(library); }

}  // namespace tfops::cpu
