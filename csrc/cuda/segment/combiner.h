// Combines integers into a table in global memory, by sum or by maximum. Neither depends on the
// order, and both start from 0.
//
// Atomics on one address take turns, so a block first combines what it can in shared memory. The
// first index to ask for a slot keeps it, and a frequent one is likely to ask early.
#pragma once

#include "cuda/threads.h"

namespace tfops::cuda {

using Word64 = unsigned long long;  // as the atomics spell it

// Declare it __shared__. Every thread of the block must call `clear` first, and `flush` last.
template <class Word, bool kAdds>
class Combiner {
 public:
  __device__ __forceinline__ void clear() {
    for (int slot = threadIdx.x; slot < kSlots; slot += kBlockSize) {
      owners_[slot] = kVacant;
      words_[slot] = 0;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void put(Word* table, uint64_t index, Word word) {
    if (word == 0) return;
    if (index < kVacant) {
      // Each block has its own hash, so two frequent indices collide in few of them.
      const unsigned key = index, multiplier = (2 * blockIdx.x + 1) * 0x9e3779b1u;
      const unsigned slot = key * multiplier >> (32 - kSlotBits);
      const unsigned owner = atomicCAS(&owners_[slot], kVacant, key);
      if (owner == kVacant || owner == key) return combine_shared(&words_[slot], word);
    }
    combine(table + index, word);
  }

  __device__ __forceinline__ void flush(Word* table) {
    __syncthreads();
    for (int slot = threadIdx.x; slot < kSlots; slot += kBlockSize) {
      if (words_[slot] != 0) combine(table + owners_[slot], words_[slot]);
    }
  }

 private:
  static constexpr int kSlotBits = 11, kSlots = 1 << kSlotBits;
  static constexpr unsigned kVacant = ~0u;

  static __device__ __forceinline__ void combine(Word* target, Word word) {
    if constexpr (kAdds) {
      atomicAdd(target, word);
    } else {
      atomicMax(target, word);
    }
  }

  // Shared memory has no 64-bit add, and a loop of swaps would crawl where threads contend. Each
  // carry out of the low half is seen by just one thread, so the halves add up in any order.
  static __device__ __forceinline__ void combine_shared(Word* target, Word word) {
    if constexpr (kAdds && sizeof(Word) == 8) {
      unsigned* halves = reinterpret_cast<unsigned*>(target);
      const unsigned high = (word + atomicAdd(&halves[0], unsigned(word))) >> 32;
      if (high != 0) atomicAdd(&halves[1], high);
    } else {
      combine(target, word);
    }
  }

  Word words_[kSlots];
  unsigned owners_[kSlots];
};

}  // namespace tfops::cuda
