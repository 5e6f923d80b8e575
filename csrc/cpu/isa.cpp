#include "cpu/isa.h"

#include <atomic>

#include "common/macros.h"

namespace tfops::cpu {
namespace {

// These features must cover the compiler flags in setup.py.
Isa best_isa_of_processor() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  return Isa::kBaseline;
}

std::atomic<Isa> active{best_isa_of_processor()};

}  // namespace

Isa active_isa() { return active.load(std::memory_order_relaxed); }

TFOPS_EXPORT int tfops_best_isa() { return static_cast<int>(best_isa_of_processor()); }
TFOPS_EXPORT int tfops_active_isa() { return static_cast<int>(active_isa()); }
TFOPS_EXPORT void tfops_set_isa(int isa) { active = static_cast<Isa>(isa); }
TFOPS_EXPORT const char* tfops_built_isas() { return TFOPS_BUILT_ISAS; }
TFOPS_EXPORT const char* tfops_dtypes() { return TFOPS_DTYPES; }

}  // namespace tfops::cpu
