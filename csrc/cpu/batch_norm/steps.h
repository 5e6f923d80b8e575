// The loops that the batch norm kernels share.
#pragma once

#include "cpu/batch_norm/tiles.h"
#include "cpu/memory.h"
#include "cpu/simd.h"

namespace tfops::cpu::TFOPS_ISA {

// The processor's own prefetcher stops at the end of each page.
template <class T>
TFOPS_INLINE void prefetch_step(const T* address) {
  constexpr uintptr_t kBytesAhead = 3072;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(address) + kBytesAhead;
  TFOPS_UNROLL
  for (size_t byte = 0; byte < kStep * sizeof(T); byte += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
  }
}

// An ordinary store first reads its line from memory. A streaming store does not, but needs
// alignment and leaves nothing in the cache, so it serves calls that would overflow the cache
// anyway.
template <class T>
struct Output {
  T* data;
  bool streams;

  TFOPS_INLINE Output from(int64_t start) const { return {data + start, streams}; }

  TFOPS_INLINE void prefetch(int64_t index) const {
    if (!streams) prefetch_step(data + index);
  }

  template <int kLanes>
  TFOPS_INLINE void write(int64_t index, Vector<Accumulator<T>, kLanes> value) const {
#ifdef __AVX2__
    if constexpr (kLanes > 1) {
      if (streams) return stream<kLanes>(data + index, value);
    }
#endif
    store<kLanes>(data + index, value);
  }

  // Other threads see streamed data only after this.
  TFOPS_INLINE void finish() const {
#ifdef __AVX2__
    if (streams) _mm_sfence();
#endif
  }

 private:
#ifdef __AVX2__
  template <int kLanes>
  static TFOPS_INLINE void stream(T* target, Vector<Accumulator<T>, kLanes> value) {
    Vector<long long, kLanes * sizeof(T) / 8> bits;
    store<kLanes>(reinterpret_cast<T*>(&bits), value);
    auto* aligned = reinterpret_cast<decltype(bits)*>(target);
    if constexpr (sizeof(bits) == 16) {
      _mm_stream_si128(aligned, bits);
    } else if constexpr (sizeof(bits) == 32) {
      _mm256_stream_si256(aligned, bits);
    } else {
      _mm512_stream_si512(aligned, bits);
    }
  }
#endif
};

template <class T>
Output<T> output_for(void* data, const Tiles& tiles) {
  const bool is_aligned = reinterpret_cast<uintptr_t>(data) % kVectorBytes == 0;
  return {static_cast<T*>(data), is_aligned && tiles.has_whole_steps() && tiles.overflow_cache()};
}

// Prefetches `arrays` for each whole step below `count`, and calls visit(index, nth) for each of
// the step's vectors. Returns the number of elements that these cover.
template <int kLanes, class Arrays, class Visit>
TFOPS_INLINE int64_t for_whole_steps(int64_t count, const Arrays& arrays, const Visit& visit) {
  int64_t index = 0;
  for (; index + kStep <= count; index += kStep) {
    arrays.prefetch(index);
    TFOPS_UNROLL
    for (int nth = 0; nth < kStep / kLanes; ++nth) visit(index + nth * kLanes, nth);
  }
  return index;
}

// Calls visit.template operator()<kLanes>(index) to cover each index below `count` once.
template <class Value, class Arrays, class Visit>
TFOPS_INLINE void for_each_vector(int64_t count, const Arrays& arrays, const Visit& visit) {
  constexpr int kLanes = kMaxLanes<Value>;
  int64_t index = for_whole_steps<kLanes>(count, arrays, [&](int64_t at, int) TFOPS_INLINE_LAMBDA {
    visit.template operator()<kLanes>(at);
  });
  for (; index < count; ++index) visit.template operator()<1>(index);
}

// A tile walked by columns: `rows` rows of `width`, then one of `rest` if joining left some over.
struct ColumnTile {
  int64_t period;  // the width before joining
  int64_t width, stride, rows, rest;

  ColumnTile(const ChannelLayout& layout, const Tile& tile, int64_t joined_rows)
      : period(tile.channels.size() * layout.inner),
        width(joined_rows * period),
        stride(joined_rows * layout.width()),
        rows(tile.rows.size() / joined_rows),
        rest(tile.rows.size() % joined_rows * period) {}

  // Gives each column the value_of its channel.
  template <class Value, class ValueOf>
  TFOPS_INLINE void spread(const Tile& tile, Value* columns, const ValueOf& value_of) const {
    const int64_t inner = tile.inner.size();
    for (int64_t index = 0; index < tile.channels.size(); ++index) {
      const Value value = value_of(tile.channels.begin + index);
      if (inner == 1) {
        columns[index] = value;
      } else {
        std::fill_n(columns + index * inner, inner, value);
      }
    }
    for (int64_t done = period; done < width; done *= 2) {
      std::copy_n(columns, std::min(done, width - done), columns + done);
    }
  }
};

}  // namespace tfops::cpu::TFOPS_ISA
