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

// The build says how many of the sets, from the baseline up, it compiles.
#if TFOPS_BUILT_ISAS == 3
#define TFOPS_ACTIVE_KERNEL(name)                \
  (active_isa() == Isa::kAvx512 ? avx512::name   \
   : active_isa() == Isa::kAvx2 ? avx2::name     \
                                : baseline::name)
#elif TFOPS_BUILT_ISAS == 2
#define TFOPS_ACTIVE_KERNEL(name) (active_isa() == Isa::kAvx2 ? avx2::name : baseline::name)
#else
#define TFOPS_ACTIVE_KERNEL(name) baseline::name
#endif
// clang-format on
