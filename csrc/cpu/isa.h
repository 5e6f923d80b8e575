// Files named *_kernel.cpp are compiled once per instruction set, with TFOPS_ISA as the name of
// their namespace. Everything else is compiled once, for the baseline.
#pragma once

namespace tfops::cpu {

enum class Isa { kBaseline, kAvx2, kAvx512 };

Isa active_isa();

}  // namespace tfops::cpu

// clang-format off
#define TFOPS_DECLARE_KERNELS(...)    \
  namespace baseline { __VA_ARGS__ }  \
  namespace avx2 { __VA_ARGS__ }      \
  namespace avx512 { __VA_ARGS__ }

// The build names the namespace that serves each set: the nearest one that it compiles.
#define TFOPS_ACTIVE_KERNEL(name)                          \
  (active_isa() == Isa::kAvx512 ? TFOPS_FOR_AVX512::name   \
   : active_isa() == Isa::kAvx2 ? TFOPS_FOR_AVX2::name     \
                                : TFOPS_FOR_BASELINE::name)
// clang-format on
