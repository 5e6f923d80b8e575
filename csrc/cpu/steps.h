// Reads one or two arrays and writes a third, kStep elements at a time.
#pragma once

#include "cpu/memory.h"
#include "cpu/uncached.h"

namespace tfops::cpu::TFOPS_ISA {

// kStep values, in as many vectors as that takes.
template <class Value>
using Step = Vector<Value, kMaxLanes<Value>>[kStep / kMaxLanes<Value>];

template <class T>
TFOPS_INLINE void prefetch_step(const T* address, int64_t ahead) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(address) + ahead * sizeof(T);
  TFOPS_UNROLL
  for (size_t byte = 0; byte < kStep * sizeof(T); byte += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + byte));
  }
}

template <class Value, class T>
TFOPS_INLINE void load_step(Step<Value>& step, const T* source) {
  constexpr int kLanes = kMaxLanes<Value>;
  TFOPS_UNROLL
  for (int nth = 0; nth < kStep / kLanes; ++nth)
    step[nth] = load<Value, kLanes>(source + nth * kLanes);
}

// Combines the lanes of a step by halves, which is the same order for any size of vector.
template <class Value, int kLanes, int kCount, class Combine>
TFOPS_INLINE Value fold_lanes(const Vector<Value, kLanes> (&vectors)[kCount], Combine combine) {
  if constexpr (kCount > 1) {
    Vector<Value, kLanes> halved[kCount / 2];
    TFOPS_UNROLL
    for (int nth = 0; nth < kCount / 2; ++nth)
      halved[nth] = combine(vectors[nth], vectors[nth + kCount / 2]);
    return fold_lanes<Value, kLanes>(halved, combine);
  } else if constexpr (kLanes > 1) {
    Vector<Value, kLanes / 2> halves[2];
    std::memcpy(halves, vectors, sizeof(halves));
    return fold_lanes<Value, kLanes / 2>(halves, combine);
  } else {
    return vectors[0];
  }
}

template <class T>
TFOPS_INLINE void store_step(T* target, const Step<Accumulator<T>>& step) {
  constexpr int kLanes = kMaxLanes<Accumulator<T>>;
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (std::is_same_v<T, BFloat16>) {
    // The two vectors share the work of narrowing, and of making NaN a word of ones.
    const auto rounded = [](Vector<uint32_t, 8> bits) {
      return (__m256i)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    };
    const __m256i bits =
        _mm256_packus_epi32(rounded((Vector<uint32_t, 8>)step[0]),
                            rounded((Vector<uint32_t, 8>)step[1])) |
        _mm256_packs_epi32((__m256i)(step[0] != step[0]), (__m256i)(step[1] != step[1]));
    return _mm256_storeu_si256(reinterpret_cast<__m256i*>(target),
                               _mm256_permute4x64_epi64(bits, 0xd8));
  }
#endif
  TFOPS_UNROLL
  for (int nth = 0; nth < kStep / kLanes; ++nth) store<kLanes>(target + nth * kLanes, step[nth]);
}

// `target` is aligned to a vector.
template <class T>
TFOPS_INLINE void stream_step(T* target, const Step<Accumulator<T>>& step) {
#ifdef __AVX2__
  constexpr int kBytes = std::min<int>(kVectorBytes, kStep * sizeof(T));
  constexpr int kCount = kStep * sizeof(T) / kBytes;
  using Bits = Vector<long long, kBytes / 8>;
  Bits bits[kCount];
  store_step(reinterpret_cast<T*>(bits), step);
  TFOPS_UNROLL
  for (int nth = 0; nth < kCount; ++nth)
    store_uncached(reinterpret_cast<Bits*>(target) + nth, bits[nth]);
#else
  store_step(target, step);
#endif
}

// An ordinary store first reads its line from memory. A streaming store does not, but needs
// alignment and leaves nothing in the cache, so it serves calls that would overflow the cache
// anyway.
template <class T>
struct Output {
  T* data;
  bool streams;

  TFOPS_INLINE Output from(int64_t start) const { return {data + start, streams}; }

  TFOPS_INLINE void write(int64_t index, const Step<Accumulator<T>>& step, int64_t ahead) const {
    if (streams) return stream_step(data + index, step);
    prefetch_step(data + index, ahead);
    store_step(data + index, step);
  }

  // Other threads see streamed data only after this.
  TFOPS_INLINE void finish() const {
    if (streams) finish_uncached_stores();
  }
};

// The arrays that a loop moves through together.
template <class T, bool kHasOther, bool kHasOutput>
struct Arrays {
  using Value = Accumulator<T>;
  static constexpr int kLanes = kMaxLanes<Value>;

  const T *x, *other;
  Output<T> out;
  int64_t ahead;  // how far to prefetch; the processor itself stops at the end of each page

  TFOPS_INLINE Arrays from(int64_t start) const {
    return {x + start, other + start * kHasOther, out.from(start * kHasOutput), ahead};
  }

  // `formula` takes the values of x and other, and returns the output's.
  template <int kCount, class Formula>
  TFOPS_INLINE auto evaluate(int64_t index, const Formula& formula) const {
    Vector<Value, kCount> second{};
    if constexpr (kHasOther) second = load<Value, kCount>(other + index);
    return formula(load<Value, kCount>(x + index), second);
  }

  template <int kCount, class Formula>
  TFOPS_INLINE void apply_at(int64_t index, const Formula& formula) const {
    const auto value = evaluate<kCount>(index, formula);
    if constexpr (kHasOutput) store<kCount>(out.data + index, value);
  }

  // Applies formula_for(nth) to the nth vector of one step.
  template <class FormulaFor>
  TFOPS_INLINE void apply_to_step(int64_t index, const FormulaFor& formula_for) const {
    prefetch_step(x + index, ahead);
    if constexpr (kHasOther) prefetch_step(other + index, ahead);
    Step<Value> step;
    TFOPS_UNROLL
    for (int nth = 0; nth < kStep / kLanes; ++nth) {
      step[nth] = evaluate<kLanes>(index + nth * kLanes, formula_for(nth));
    }
    if constexpr (kHasOutput) out.write(index, step, ahead);
  }

  // Does so for each whole step below `count`, and returns where those end.
  template <class FormulaFor>
  TFOPS_INLINE int64_t apply_to_steps(int64_t count, const FormulaFor& formula_for) const {
    int64_t index = 0;
    for (; index + kStep <= count; index += kStep) apply_to_step(index, formula_for);
    return index;
  }
};

}  // namespace tfops::cpu::TFOPS_ISA
