// Stores that go past the caches, which spares reading the target's lines first.
#pragma once

#include "cpu/simd.h"

namespace tfops::cpu::TFOPS_ISA {

template <class V>
constexpr bool kCanStoreUncached = sizeof(V) >= 32 && sizeof(V) <= kVectorBytes;

// `target` must be aligned to the vector. Call finish_uncached_stores before other threads read it.
template <class V>
  requires kCanStoreUncached<V>
TFOPS_INLINE void store_uncached(void* target, V value) {
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32) {
    _mm256_stream_si256(static_cast<__m256i*>(target), (__m256i)value);
  } else {
    _mm512_stream_si512(static_cast<__m512i*>(target), (__m512i)value);
  }
#endif
}

TFOPS_INLINE void finish_uncached_stores() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

}  // namespace tfops::cpu::TFOPS_ISA
