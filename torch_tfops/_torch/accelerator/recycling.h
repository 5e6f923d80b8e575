// Gives large CPU results memory that earlier ones have used, since a kernel spends less time on
// filling a page than the system does on supplying it.
//
// Only the first block of a storage comes from here. The storage keeps torch's allocator, so it
// resizes, and moves to shared memory, as any other does.
#pragma once

#include <ATen/core/Tensor.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace tfops {

class Recycler {
 public:
  // Never destroyed, since a tensor may outlive this file's statics.
  static Recycler& get() {
    static Recycler& recycler = *new Recycler();
    return recycler;
  }

  // Replaces the memory of a new tensor, to which nothing has been written.
  void supply(const at::Tensor& tensor) {
    const c10::Storage& storage = tensor.storage();
    if (storage.nbytes() > kMostKeptBytes || c10::memoryProfilingEnabled()) return;
    if (void* data = take((storage.nbytes() + kGrain - 1) & -kGrain)) {
      storage.set_data_ptr_noswap({data, data, [](void* data) { get().keep(data); }, at::kCPU});
    }
  }

  // Returns how many bytes were kept.
  size_t release() {
    const std::lock_guard lock(mutex_);
    const size_t released = kept_bytes_;
    shrink_to(0);
    return released;
  }

 private:
  static constexpr size_t kGrain = 64 << 10, kHugePage = 2 << 20, kNewestBytes = 32 << 20;
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kMostKeptBytes = 0;  // a block of ours would hide overruns
#else
  static constexpr size_t kMostKeptBytes = 256 << 20;
#endif

  struct Block {
    void* data;
    size_t bytes;
    bool is_reclaimable = false;
  };

  Recycler() {
    const auto unlock = [] { get().mutex_.unlock(); };
    pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
  }

  void* take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto fits = [&](Block kept) {
      return kept.bytes >= bytes && kept.bytes <= bytes * 5 / 4;
    };
    const auto found = std::find_if(kept_.rbegin(), kept_.rend(), fits);  // still in cache
    const Block block = found == kept_.rend() ? map(bytes) : *found;
    if (found != kept_.rend()) {
      kept_bytes_ -= block.bytes;
      kept_.erase(found.base() - 1);
    }
    if (block.data) lent_[block.data] = block.bytes;
    return block.data;
  }

  // Aligned, so that all but its tail can lie in huge pages.
  static Block map(size_t bytes) {
    void* area = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED) return {};
    const size_t before = -reinterpret_cast<uintptr_t>(area) % kHugePage;
    char* data = static_cast<char*>(area) + before;
    if (before > 0) munmap(area, before);
    munmap(data + bytes, kHugePage - before);
    madvise(data, bytes, MADV_HUGEPAGE);
    return {data, bytes};
  }

  void keep(void* data) {
    const std::lock_guard lock(mutex_);
    const size_t bytes = lent_.extract(data).mapped();
    kept_.push_back({data, bytes});
    kept_bytes_ += bytes;
    shrink_to(kMostKeptBytes);
    // The system may take older blocks' pages back until they are written again. Telling it so
    // interrupts every core, and costs time for each small page, so a tail stays as it is.
    size_t newer_bytes = 0;
    for (auto block = kept_.rbegin(); block != kept_.rend(); ++block) {
      newer_bytes += block->bytes;
      if (newer_bytes > kNewestBytes && !std::exchange(block->is_reclaimable, true)) {
        madvise(block->data, block->bytes & -kHugePage, MADV_FREE);
      }
    }
  }

  void shrink_to(size_t limit) {
    while (kept_bytes_ > limit || kept_.size() > kMostKeptBlocks) {
      munmap(kept_.front().data, kept_.front().bytes);
      kept_bytes_ -= kept_.front().bytes;
      kept_.pop_front();
    }
  }

  static constexpr size_t kMostKeptBlocks = 32;
  std::mutex mutex_;
  std::deque<Block> kept_;  // oldest first
  size_t kept_bytes_ = 0;
  std::unordered_map<void*, size_t> lent_;
};

}  // namespace tfops
