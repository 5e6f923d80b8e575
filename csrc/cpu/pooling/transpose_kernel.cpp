// Moves several planes to and from a block, where they lie side by side.
#include <utility>

#include "cpu/memory.h"
#include "cpu/pooling/kernels.h"
#include "cpu/simd.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

// Shuffles are cheap only within 16 bytes, so a wider vector holds several squares side by side.
template <class T>
constexpr int kSide = 16 / sizeof(T);
template <class T>
constexpr int kSquares = kVectorBytes >= 32 && sizeof(T) > 1 ? 2 : 1;
template <class T>
constexpr int kPlanes = kSide<T> * kSquares<T>;
template <class T>
using Row = Vector<T, kPlanes<T>>;

template <class T, int kHalf, int... kLane>
TFOPS_INLINE Row<T> interleave(Row<T> even, Row<T> odd, std::integer_sequence<int, kLane...>) {
  constexpr int kSize = kSide<T>;
  return __builtin_shufflevector(
      even, odd,
      (kLane % 2 * kPlanes<T> + kLane / kSize * kSize + kHalf * kSize / 2 + kLane % kSize / 2)...);
}

template <class T>
TFOPS_INLINE void transpose_squares(Row<T> (&rows)[kSide<T>]) {
  constexpr int kSize = kSide<T>;
  constexpr std::make_integer_sequence<int, kPlanes<T>> kLanes;
  TFOPS_UNROLL
  for (int turn = 1; turn < kSize; turn *= 2) {
    Row<T> next[kSize];
    TFOPS_UNROLL
    for (int row = 0; row < kSize / 2; ++row) {
      next[2 * row] = interleave<T, 0>(rows[row], rows[row + kSize / 2], kLanes);
      next[2 * row + 1] = interleave<T, 1>(rows[row], rows[row + kSize / 2], kLanes);
    }
    TFOPS_UNROLL
    for (int row = 0; row < kSize; ++row) rows[row] = next[row];
  }
}

using Words = Vector<uint64_t, 2>;

template <int kBytes>
TFOPS_INLINE Words load_start(const void* source) {
  if constexpr (kBytes == 16) return load<uint64_t, 2>(static_cast<const uint64_t*>(source));
  uint64_t word = 0;
  std::memcpy(&word, source, std::min(kBytes, 8));
  return Words{word};
}

template <int kBytes>
TFOPS_INLINE void store_start(void* target, Words words) {
  if constexpr (kBytes == 16) return store<2>(static_cast<uint64_t*>(target), words);
  const uint64_t word = words[0];
  std::memcpy(target, &word, std::min(kBytes, 8));
}

// kCount elements of kPlanes planes.
template <class T, int kCount, bool kIntoBlock>
TFOPS_INLINE void move_tile(const T* source, T* target, int64_t plane_size, int64_t lanes) {
  constexpr int kSize = kSide<T>, kBytes = kCount * sizeof(T);
  Row<T> rows[kSize] = {};
  if constexpr (kIntoBlock) {
    TFOPS_UNROLL
    for (int row = 0; row < kSize; ++row) {
      const Words low = load_start<kBytes>(source + row * plane_size);
      if constexpr (kSquares<T> == 1) {
        rows[row] = (Row<T>)low;
      } else {
#ifdef __AVX2__
        const Words high = load_start<kBytes>(source + (row + kSize) * plane_size);
        rows[row] = (Row<T>)_mm256_set_m128i((__m128i)high, (__m128i)low);
#endif
      }
    }
    transpose_squares<T>(rows);
    TFOPS_UNROLL
    for (int row = 0; row < kCount; ++row) store<kPlanes<T>>(target + row * lanes, rows[row]);
  } else {
    TFOPS_UNROLL
    for (int row = 0; row < kCount; ++row) rows[row] = load<T, kPlanes<T>>(source + row * lanes);
    transpose_squares<T>(rows);
    TFOPS_UNROLL
    for (int row = 0; row < kSize; ++row) {
      const auto words = (Vector<uint64_t, 2 * kSquares<T>>)rows[row];
      store_start<kBytes>(target + row * plane_size, __builtin_shufflevector(words, words, 0, 1));
      if constexpr (kSquares<T> == 2) {
        store_start<kBytes>(target + (row + kSize) * plane_size,
                            __builtin_shufflevector(words, words, 2, 3));
      }
    }
  }
}

// The last tile in each direction overlaps the one before it.
template <class T, bool kIntoBlock, int kCount = kSide<T>>
void move(const Transposition given) {
  if constexpr (kCount > 1) {
    if (given.size < kCount) return move<T, kIntoBlock, (kCount > 4 ? 4 : 1)>(given);
  }
  const int64_t size = given.size, lanes = given.lanes;
  const T* const source = static_cast<const T*>(given.source);
  T* const target = static_cast<T*>(given.target);
  // Meanwhile, the next block's planes are fetched in the order of memory.
  uintptr_t ahead =
      reinterpret_cast<uintptr_t>((kIntoBlock ? source : target) + given.planes * size);
  constexpr int kTileBytes = kPlanes<T> * kCount * sizeof(T);
  for (int64_t next = 0; next < given.planes; next += kPlanes<T>) {
    const int64_t plane = std::min(next, given.planes - kPlanes<T>);
    for (int64_t index = 0; index < size; index += kCount) {
      const int64_t at = std::min(index, size - kCount);
      const int64_t in_array = plane * size + at, in_block = at * lanes + plane;
      TFOPS_UNROLL
      for (int byte = 0; byte < kTileBytes; byte += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte), 0, 2);
      }
      ahead += kTileBytes;
      move_tile<T, kCount, kIntoBlock>(source + (kIntoBlock ? in_array : in_block),
                                       target + (kIntoBlock ? in_block : in_array), size, lanes);
    }
  }
}

template <class T>
void move_either_way(const Transposition& given) {
  given.is_into_block ? move<T, true>(given) : move<T, false>(given);
}

}  // namespace

void pool_transpose(const Transposition& given) {
  if (given.element_bytes == 1) move_either_way<uint8_t>(given);
  if (given.element_bytes == 2) move_either_way<uint16_t>(given);
  if (given.element_bytes == 4) move_either_way<uint32_t>(given);
  if (given.element_bytes == 8) move_either_way<uint64_t>(given);
}

}  // namespace tfops::cpu::TFOPS_ISA
