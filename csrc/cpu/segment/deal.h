// The inner loop of a counting sort.
#pragma once

#include <cstdint>

namespace tfops::cpu {

// Calls place(index, cursors[key(index)]++) for each index below `count`. A processor that has to
// guess whether a cursor's load follows its store guesses badly, so each step is done for a batch.
template <class Cursor, class Key, class Place>
[[gnu::always_inline]] inline void deal(int64_t count, Cursor* cursors, const Key key,
                                        const Place place) {
  constexpr int kBatch = 8;
  int64_t index = 0;
  for (; index + kBatch <= count; index += kBatch) {
    uint64_t slots[kBatch];
#pragma GCC unroll 8
    for (int nth = 0; nth < kBatch; ++nth) slots[nth] = key(index + nth);
#pragma GCC unroll 8
    for (int nth = 0; nth < kBatch; ++nth) slots[nth] = cursors[slots[nth]]++;
#pragma GCC unroll 8
    for (int nth = 0; nth < kBatch; ++nth) place(index + nth, slots[nth]);
  }
  for (; index < count; ++index) place(index, cursors[key(index)]++);
}

}  // namespace tfops::cpu
