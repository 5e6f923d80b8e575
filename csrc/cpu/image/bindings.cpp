#include "common/image/bindings.h"
#include "cpu/image/kernels.h"
#include "cpu/tensors.h"

namespace tfops::cpu {
namespace {

struct Cpu {
  static constexpr bool kReadsStrides = true;
  static constexpr auto will_fill = cpu::will_fill;
  static constexpr auto resample = cpu::resample;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) { ImageBindings<Cpu>::add_to(library); }

}  // namespace tfops::cpu
