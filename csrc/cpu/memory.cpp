#include "cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <vector>

#include "common/macros.h"

namespace tfops::cpu {
namespace {

constexpr std::align_val_t kAlignment{kCacheLine};
constexpr size_t kMinBlock = 4 << 10, kMaxKeptBlocks = 32;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kMaxKeptBytes = 0;  // a reused block would hide overruns
#else
constexpr size_t kMaxKeptBytes = 32 << 20;
#endif

class KeptBlocks {
 public:
  ~KeptBlocks() { shrink_to(0); }

  // Returns a block that is large enough but not wasteful, or null.
  Block take(size_t bytes) {
    const auto fits = [bytes](Kept kept) { return kept.bytes >= bytes && kept.bytes / 2 < bytes; };
    const auto found = std::find_if(blocks_.rbegin(), blocks_.rend(), fits);  // still in cache
    if (found == blocks_.rend()) return {};
    Block block(found->data, {found->bytes});
    total_ -= found->bytes;
    blocks_.erase(found.base() - 1);
    return block;
  }

  void keep(void* data, size_t bytes) {
    shrink_to(kMaxKeptBytes - bytes);
    blocks_.push_back({data, bytes});
    total_ += bytes;
  }

 private:
  struct Kept {
    void* data;
    size_t bytes;
  };

  void shrink_to(size_t limit) {
    while (total_ > limit || blocks_.size() >= kMaxKeptBlocks) {
      ::operator delete(blocks_.front().data, kAlignment);
      total_ -= blocks_.front().bytes;
      blocks_.erase(blocks_.begin());
    }
  }

  std::vector<Kept> blocks_;  // oldest first
  size_t total_ = 0;
};

thread_local KeptBlocks kept_blocks;

}  // namespace

void prefer_huge_pages(void* data, size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < 2 * kHugePage) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Block acquire_block(size_t bytes) {
  bytes = std::max(bytes, kMinBlock);
  if (Block block = kept_blocks.take(bytes)) return block;
  Block block(::operator new(bytes, kAlignment), {bytes});
  prefer_huge_pages(block.get(), bytes);
  return block;
}

void ReleaseBlock::operator()(void* data) const {
  if (bytes <= kMaxKeptBytes) return kept_blocks.keep(data, bytes);
  ::operator delete(data, kAlignment);
}

}  // namespace tfops::cpu

TFOPS_EXPORT void tfops_prefer_huge_pages(void* data, size_t bytes) {
  tfops::cpu::prefer_huge_pages(data, bytes);
}
