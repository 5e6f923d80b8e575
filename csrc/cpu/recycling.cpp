#include "cpu/recycling.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>

#include "common/integers.h"
#include "cpu/tensors.h"

namespace tfops::cpu {
namespace {

constexpr int64_t kSmallest = 32 << 20, kLargest = 512 << 20;

struct Pages {
  explicit Pages(size_t bytes) : bytes(bytes), data(::operator new(bytes, kAlignment)) {
    prefer_huge_pages(data, bytes);
  }
  Pages(const Pages&) = delete;
  ~Pages() { ::operator delete(data, kAlignment); }

  static constexpr std::align_val_t kAlignment{kHugePage};
  const size_t bytes;
  void* const data;
};

// A lock could be held by another thread at a fork. Two serve a chain of ops.
std::atomic<Pages*> kept[2];

Pages* take(size_t bytes) {
  for (std::atomic<Pages*>& slot : kept) {
    Pages* pages = slot.exchange(nullptr);
    if (pages && pages->bytes >= bytes && pages->bytes / 2 < bytes) return pages;
    delete pages;  // first, so that kept blocks do not add to the peak
  }
  return new Pages(ceil_div(bytes, kHugePage) * kHugePage);
}

void keep(Pages* pages) {
#ifdef MADV_FREE
  madvise(pages->data, pages->bytes, MADV_FREE);  // the system may take them if it runs short
#endif
  for (std::atomic<Pages*>& slot : kept) {
    if (!(pages = slot.exchange(pages))) return;
  }
  delete pages;
}

}  // namespace

Tensor recycled(const Tensor& fresh) {
  const int64_t bytes = fresh.numel() * fresh.element_size();
  static const char* const setting = std::getenv("TFOPS_RECYCLE");
  if ((setting && setting == std::string_view("0")) || bytes < kSmallest || bytes > kLargest) {
    will_fill(fresh);
    return fresh;
  }
  Pages* pages = take(bytes);
  return torch::stable::from_blob(pages->data, fresh.sizes(), fresh.strides(), fresh.device(),
                                  fresh.scalar_type(), [pages](void*) { keep(pages); });
}

}  // namespace tfops::cpu
