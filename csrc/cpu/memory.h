#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace tfops::cpu {

constexpr int64_t kCacheLine = 64;
constexpr size_t kHugePage = 2 << 20;
// Not the system's figure, which counts cache that these cores cannot reach or must share.
constexpr int64_t kUsableCache = 16 << 20;
// The loops of steps.h take kStep elements at a time, and prefetch this far ahead.
constexpr int kStep = 16;
constexpr int64_t kBytesAhead = 3072;

// Faulting in 4 KB pages costs more than most kernels spend on filling them.
void prefer_huge_pages(void* data, size_t bytes);

struct ReleaseBlock {
  size_t bytes;
  void operator()(void* data) const;
};
using Block = std::unique_ptr<void, ReleaseBlock>;

// Each calling thread keeps its last few blocks, 32 MB at most. malloc would hand large ones back
// to the system, and the next call would spend up to a third of its time on page faults.
Block acquire_block(size_t bytes);

// Uninitialised, aligned working memory. Allocate it outside parallel regions: it may throw.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t count) {
    size_t bytes;
    if (__builtin_mul_overflow(count, sizeof(T), &bytes)) throw std::bad_alloc();
    if (bytes > 0) block_ = acquire_block(bytes);
  }

  T* get() const { return static_cast<T*>(block_.get()); }
  T& operator[](int64_t index) const { return get()[index]; }

 private:
  Block block_;
};

// Fetches `count` elements. Takes an integer because the address may come from an id that has not
// been checked yet.
template <class T>
[[gnu::always_inline]] inline void prefetch(uintptr_t address, int64_t count) {
  const uintptr_t last = address + (count - 1) * sizeof(T);
  const int64_t lines = ((count - 1) * sizeof(T) + kCacheLine - 1) / kCacheLine;
  for (int64_t line = 0; line < lines; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + line * kCacheLine));
    asm volatile("");  // GCC deletes a loop that only prefetches
  }
  __builtin_prefetch(reinterpret_cast<const void*>(last));
}

// A count of elements from kHalf to 2 * kHalf, which can be fetched without a loop.
template <int kHalf>
struct UpToTwice {
  int64_t count;
};

template <class T, int kHalf>
[[gnu::always_inline]] inline void prefetch(uintptr_t address, UpToTwice<kHalf> elements) {
  constexpr int kBytes = kHalf * sizeof(T);
  const uintptr_t last = address + elements.count * sizeof(T) - 1;
#pragma GCC unroll 16
  for (int offset = 0; offset < kBytes; offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset));
  }
  if (2 * kBytes > kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(address + kBytes - 1));
#pragma GCC unroll 16
  for (int offset = (kBytes - 1) / kCacheLine * kCacheLine; offset >= 0; offset -= kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(last - offset));
  }
  asm volatile("");
}

}  // namespace tfops::cpu
