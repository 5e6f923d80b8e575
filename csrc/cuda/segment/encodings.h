// Turns a reduction into sums or maxima of integers, which atomics can take in any order.
//
// An element of the result has `bins()` words that start at 0. `encode` says which of them a term
// goes to, and `decode` reads them all, `stride` apart.
#pragma once

#include "common/reducers.h"
#include "cuda/segment/combiner.h"
#include "cuda/segment/limits.h"

namespace tfops::cuda {

template <class Word>
struct Encoded {
  int bin;
  Word word;
};

template <class Reducer>
struct Encoding {};

template <class Reducer>
concept HasEncoding = requires { typename Encoding<Reducer>::Word; };

template <class Value>
struct InOneWord {
  using Word = std::conditional_t<sizeof(Value) == 8, Word64, unsigned>;

  explicit InOneWord(int64_t /* rows */) {}
  __host__ __device__ int bins() const { return 1; }
};

template <std::integral T>
struct Encoding<Sum<T>> : InOneWord<T> {
  using InOneWord<T>::InOneWord;
  using Word = typename InOneWord<T>::Word;
  static constexpr bool kAdds = true;

  __device__ __forceinline__ Encoded<Word> encode(T term) const { return {0, term}; }
  __device__ __forceinline__ T decode(const Word* words, int) const { return *words; }
};

// The better value has the larger word. NaN is the best of all, and no float has the word 0.
template <class Stored, bool kLargest>
struct Encoding<Extremum<Stored, kLargest>> : InOneWord<Accumulator<Stored>> {
  using Value = Accumulator<Stored>;
  using InOneWord<Value>::InOneWord;
  using Word = typename InOneWord<Value>::Word;
  static constexpr bool kAdds = false;
  static constexpr Word kOnes = ~Word{0}, kTopBit = ~(kOnes >> 1), kFlip = kLargest ? 0 : kOnes;
  static constexpr Word kSign = std::is_signed_v<Value> ? kTopBit : 0;

  __device__ __forceinline__ Encoded<Word> encode(Value term) const {
    if constexpr (kIsInteger<Value>) {
      return {0, Word(term) ^ kSign ^ kFlip};
    } else {
      const Word bits = same_bits<Word>(term);
      return {0, term != term ? kOnes : bits ^ (bits & kSign ? kOnes : kSign) ^ kFlip};
    }
  }

  __device__ __forceinline__ Value decode(const Word* words, int) const {
    if (*words == 0) return Extremum<Stored, kLargest>::identity();
    const Word rank = *words ^ kFlip;
    if constexpr (kIsInteger<Value>) {
      return rank ^ kSign;
    } else {
      return same_bits<Value>(rank ^ (rank & kSign ? kSign : kOnes));
    }
  }
};

// An exact sum, in a fixed point that spans all of float32: nothing is lost to cancellation, and no
// pass must find a scale first. A finite term is a 24-bit integer times 2^(place - 149), with a
// place below 256. Each bin takes the terms of 16 or 8 adjacent places, shifted to its lowest, and
// holds under 2^62 whatever they are. A last bin counts +inf and -inf, and NaN as one of each.
template <>
struct Encoding<Sum<float>> {
  using Word = Word64;
  static constexpr bool kAdds = true;

  int place_bits;  // log2 of the places in a bin

  // There must be fewer than 2^31 rows.
  explicit Encoding(int64_t rows) : place_bits(rows < TFOPS_FEWEST_ROWS_FOR_NARROW_BINS ? 4 : 3) {}
  __host__ __device__ int bins() const { return (256 >> place_bits) + 1; }

  __device__ __forceinline__ Encoded<Word> encode(float term) const {
    const uint32_t bits = same_bits<uint32_t>(term);
    const int exponent = bits >> 23 & 255;
    if (exponent == 255) return {bins() - 1, Word{!(term < 0)} | Word{!(term > 0)} << 32};
    const int place = exponent > 0 ? exponent - 1 : 0;
    const Word integer = (bits & 0x7fffffff) - (place << 23);  // leaves a normal number's leading 1
    const Word shifted = integer << (place & ((1 << place_bits) - 1));
    return {place >> place_bits, bits >> 31 ? -shifted : shifted};
  }

  // Carries leave digits of either sign and at most half a unit of the next. Those cannot cancel,
  // so a double adds them with an error far below the one rounding to float32.
  __device__ __forceinline__ float decode(const Word* words, int stride) const {
    const int places = 1 << place_bits, finite_bins = bins() - 1;
    const double to_next_bin = 1.0 / (1 << places);
    int64_t carry = 0;
    double total = 0;
#pragma unroll 8
    for (int bin = 0; bin < finite_bins; ++bin) {
      const int64_t sum = carry + static_cast<int64_t>(words[bin * stride]);
      carry = (sum + (1 << (places - 1))) >> places;
      total = (total + static_cast<int>(sum - (carry << places))) * to_next_bin;
    }
    const Word infinities = words[finite_bins * stride];
    if (infinities == 0) return (total + carry) * 0x1p107;  // 2^(256 - 149)
    return (uint32_t(infinities) ? INFINITY : 0) - (infinities >> 32 ? INFINITY : 0);
  }
};

}  // namespace tfops::cuda
