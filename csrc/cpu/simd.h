// SIMD on the compiler's vector extensions, for *_kernel.cpp files. Arithmetic, comparisons and
// `?:` work lane by lane, so the same formula serves a scalar and a vector of any size.
#pragma once

#include <bit>
#include <cstring>

#include "common/dtypes.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define TFOPS_INLINE inline __attribute__((always_inline))
#define TFOPS_INLINE_LAMBDA __attribute__((always_inline))
#define TFOPS_UNROLL _Pragma("GCC unroll 16")

namespace tfops::cpu::TFOPS_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr int kMaxLanes = kIsComplex<T> ? 1 : std::min<int>(kVectorBytes / sizeof(T), 16);

template <class T, int kLanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kLanes * sizeof(T))));
};
template <class T>
struct VectorOf<T, 1> {
  using type = T;
};
template <class T, int kLanes>
using Vector = typename VectorOf<T, kLanes>::type;

template <int kLanes, class T>
TFOPS_INLINE Vector<T, kLanes> splat(T value) {
  return value - Vector<T, kLanes>{};
}

template <int kLanes>
TFOPS_INLINE Vector<float, kLanes> widen_float16(Vector<uint16_t, kLanes> bits) {
#ifdef __AVX512F__
  if constexpr (kLanes == 16) return _mm512_maskz_cvtph_ps(0xffff, (__m256i)bits);
#endif
#ifdef __AVX2__
  if constexpr (kLanes == 8) return _mm256_cvtph_ps((__m128i)bits);
  if constexpr (kLanes == 4) return _mm_cvtph_ps(_mm_cvtsi64_si128(std::bit_cast<int64_t>(bits)));
#endif
  Vector<float, kLanes> wide{};
  for (int lane = 0; lane < kLanes; ++lane) wide[lane] = std::bit_cast<Half>(uint16_t{bits[lane]});
  return wide;
}

template <int kLanes>
TFOPS_INLINE Vector<uint16_t, kLanes> round_to_float16(Vector<float, kLanes> wide) {
  using Bits = Vector<uint16_t, kLanes>;
#ifdef __AVX512F__
  if constexpr (kLanes == 16)
    return (Bits)_mm512_maskz_cvtps_ph(0xffff, wide, _MM_FROUND_TO_NEAREST_INT);
#endif
#ifdef __AVX2__
  if constexpr (kLanes == 8) return (Bits)_mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT);
  if constexpr (kLanes == 4) return (Bits)_mm_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT)[0];
#endif
  Bits bits{};
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = Half(wide[lane]).x;
  return bits;
}

template <int kLanes>
TFOPS_INLINE Vector<float, kLanes> widen_bfloat16(Vector<uint16_t, kLanes> bits) {
  using Words = Vector<uint32_t, kLanes>;
  using Floats = Vector<float, kLanes>;
#ifdef __AVX2__
  // GCC would widen the two halves separately.
  if constexpr (kLanes == 8) return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#endif
  return (Floats)(__builtin_convertvector(bits, Words) << 16);
}

template <int kLanes>
TFOPS_INLINE Vector<uint16_t, kLanes> round_to_bfloat16(Vector<float, kLanes> wide) {
  using Words = Vector<uint32_t, kLanes>;
  const Words bits = (Words)wide;
  const Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const Words quiet_nan = splat<kLanes>(uint32_t{0x7fc0});
  return __builtin_convertvector(wide != wide ? quiet_nan : nearest_even, Vector<uint16_t, kLanes>);
}

// Loads kLanes unaligned elements and converts them to To.
template <class To, int kLanes, class From>
TFOPS_INLINE Vector<To, kLanes> load(const From* source) {
  if constexpr (kLanes == 1) {
    return static_cast<To>(*source);
  } else {
    Vector<std::conditional_t<kIsHalf<From>, uint16_t, From>, kLanes> raw;
    std::memcpy(&raw, source, sizeof(raw));
    if constexpr (std::is_same_v<From, Half>) {
      return widen_float16<kLanes>(raw);
    } else if constexpr (std::is_same_v<From, BFloat16>) {
      return widen_bfloat16<kLanes>(raw);
    } else {
      return __builtin_convertvector(raw, Vector<To, kLanes>);
    }
  }
}

// Stores kLanes unaligned elements, rounding to nearest even if T is a half type.
template <int kLanes, class T>
TFOPS_INLINE void store(T* target, Vector<Accumulator<T>, kLanes> value) {
  const auto write = [target](auto raw) TFOPS_INLINE_LAMBDA {
    // Unlike memcpy, this tells the compiler that no pointer or size can have changed.
    typedef decltype(raw) Unaligned __attribute__((aligned(1)));
    *reinterpret_cast<Unaligned*>(target) = raw;
  };
  if constexpr (kLanes == 1) {
    *target = static_cast<T>(value);
  } else if constexpr (std::is_same_v<T, Half>) {
    write(round_to_float16<kLanes>(value));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    write(round_to_bfloat16<kLanes>(value));
  } else {
    write(value);
  }
}

// Loads kLanes bytes as wider integers.
template <class To, int kLanes>
TFOPS_INLINE Vector<To, kLanes> load_bytes(const uint8_t* source) {
  // GCC would widen the lanes one by one.
#ifdef __AVX512F__
  if constexpr (kLanes == 16 && sizeof(To) == 4) {
    return (Vector<To, 16>)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)load<uint8_t, 16>(source));
  }
#endif
#ifdef __AVX2__
  if constexpr (kLanes == 8 && sizeof(To) == 4) {
    return (Vector<To, 8>)_mm256_cvtepu8_epi32(_mm_loadu_si64(source));
  }
  if constexpr (kLanes == 4 && sizeof(To) == 8) {
    return (Vector<To, 4>)_mm256_cvtepu8_epi64(_mm_loadu_si32(source));
  }
#endif
  return __builtin_convertvector(load<uint16_t, kLanes>(source), Vector<To, kLanes>);
}

// Stores kLanes whole numbers from 0 to 255 as bytes.
template <int kLanes, class T>
TFOPS_INLINE void store_bytes(uint8_t* target, Vector<T, kLanes> value) {
  const auto words = __builtin_convertvector(value, Vector<int32_t, kLanes>);
#ifdef __AVX2__
  if constexpr (kLanes == 8) {  // GCC would narrow the lanes one by one
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)words),
                                           _mm256_extracti128_si256((__m256i)words, 1));
    return _mm_storeu_si64(target, _mm_packus_epi16(shorts, shorts));
  }
#endif
  const auto shorts = __builtin_convertvector(words, Vector<int16_t, kLanes>);
  store<kLanes>(target, __builtin_convertvector(shorts, Vector<uint8_t, kLanes>));
}

// The signed integer that fills a lane of T.
template <class T>
using LaneIndex =
    std::conditional_t<sizeof(T) <= 2, std::conditional_t<sizeof(T) == 1, int8_t, int16_t>,
                       std::conditional_t<sizeof(T) == 4, int32_t, int64_t>>;

// Lane i of the result is value[picks[i] % lanes]. `picks` is a vector of LaneIndex.
template <class V, class Picks>
TFOPS_INLINE V permute(V value, Picks picks) {
#if __has_builtin(__builtin_shuffle)
  return __builtin_shuffle(value, picks);
#else
  constexpr int kLanes = sizeof(V) / sizeof(value[0]);
  V result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = value[picks[lane] & (kLanes - 1)];
  return result;
#endif
}

// How a row is covered: by up to kVectors vectors of kLanes, or by any number if kVectors is 0.
// The last vector overlaps the one before it instead of leaving a scalar tail.
template <int kLaneCount, int kVectorCount>
struct RowShape {
  static constexpr int kLanes = kLaneCount, kVectors = kVectorCount;

  // Tells the compiler what visit_row_shape knew, so that narrow rows need no loops.
  static TFOPS_INLINE int64_t known(int64_t width) {
    if (width < kLanes || (kVectors > 0 && width > kLanes * kVectors)) __builtin_unreachable();
    return kVectors == 1 ? kLanes : width;
  }
};

// Calls visit(RowShape<...>{}) for rows of `width` elements of T.
template <class T, int kLanes = kMaxLanes<T>, class Visit>
TFOPS_INLINE auto visit_row_shape(int64_t width, const Visit& visit) {
  if constexpr (kLanes == kMaxLanes<T>) {
    if (width > (kLanes == 1 ? 1 : 2 * kLanes)) return visit(RowShape<kLanes, 0>{});
  }
  if constexpr (kLanes == 1) {
    return visit(RowShape<1, 1>{});
  } else {
    if (width < kLanes) return visit_row_shape<T, kLanes / 2>(width, visit);
    return visit(RowShape<kLanes, 2>{});
  }
}

// Sets row[column] = compute(column), a vector at a time. The last vector is computed first, so
// `compute` may read `row`.
template <class Shape, class T, class Compute>
TFOPS_INLINE void fill_row(T* row, int64_t width, const Compute& compute) {
  const int64_t last = width - Shape::kLanes;
  const auto tail = compute(last);
  if constexpr (Shape::kVectors == 0) {
    int64_t column = 0;
    do {
      store<Shape::kLanes>(row + column, compute(column));
    } while ((column += Shape::kLanes) < last);
  } else if (last > 0) {
    store<Shape::kLanes>(row, compute(0));
  }
  store<Shape::kLanes>(row + last, tail);
}

// Sets out[i] = function(inputs[i]...) for i below `count`. `out` may be one of the inputs.
template <class Out, class Function, class... Inputs>
void transform(Out* out, int64_t count, const Function function, const Inputs*... inputs) {
  using Value = Accumulator<Out>;
  constexpr int kLanes = kMaxLanes<Value>;
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) {
    store<kLanes>(out + index, function(load<Value, kLanes>(inputs + index)...));
  }
  for (; index < count; ++index) store<1>(out + index, function(load<Value, 1>(inputs + index)...));
}

}  // namespace tfops::cpu::TFOPS_ISA
