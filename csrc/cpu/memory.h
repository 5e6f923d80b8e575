#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <new>

namespace tfops::cpu {

constexpr int64_t kCacheLine = 64;

// Faulting in 4 KB pages costs more than most kernels spend on filling them.
inline void prefer_huge_pages(void* data, size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised, aligned working memory. Allocate it outside parallel regions: it may throw.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t count) {
    if (count == 0) return;
    size_t bytes;
    if (__builtin_mul_overflow(count, sizeof(T), &bytes)) throw std::bad_alloc();
    data_.reset(static_cast<T*>(::operator new(bytes, kAlignment)));
    prefer_huge_pages(data_.get(), bytes);
  }

  T* get() const { return data_.get(); }
  T& operator[](int64_t index) const { return get()[index]; }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
};

// Takes an integer because the address may come from an id that has not been checked yet.
[[gnu::always_inline]] inline void prefetch(uintptr_t address, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes - 1; offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset));
    asm volatile("");  // GCC deletes a loop that only prefetches
  }
  __builtin_prefetch(reinterpret_cast<const void*>(address + bytes - 1));
}

}  // namespace tfops::cpu
