// Groups edges by the rows that they use, in a time that does not grow with the table.
#include <torch/csrc/stable/library.h>

#include <bit>
#include <numeric>
#include <tuple>

#include "common/segment/checks.h"
#include "common/text.h"
#include "cpu/segment/deal.h"
#include "cpu/segment/ids.h"
#include "cpu/tensors.h"

namespace tfops::cpu {
namespace {

struct Entry {
  uint32_t index, position;
};

// Lists the edges that are not dropped, and returns how many they are.
int64_t list_edges(const SegmentCall& call, Entry* entries) {
  const SegmentIds ids = call.ids, indices = call.gather.indices;
  int64_t count = 0;
  bool is_outside = false;
  for (int64_t position = 0; position < ids.rows; ++position) {
    if (ids[position] < 0) continue;
    const uint64_t index = indices[position];
    is_outside |= index >= uint64_t(indices.num_segments);
    entries[count++] = {uint32_t(index), uint32_t(position)};
  }
  if (is_outside) check_ids(call);
  return count;
}

// A stable radix sort, by the bits that an index below `rows` can have.
void sort_by_index(Scratch<Entry>& entries, int64_t count, int64_t rows) {
  constexpr int kMaxDigitBits = 11;  // more buckets would not stay in the nearest cache
  if (count < 2 || rows < 2) return;
  const int bits = std::bit_width<uint64_t>(rows - 1);
  const int widest = std::clamp<int>(std::bit_width<uint64_t>(count), 6, kMaxDigitBits);
  const int digit_bits = ceil_div(bits, ceil_div(bits, widest));
  const uint32_t mask = (1 << digit_bits) - 1;
  Scratch<Entry> sorted(count);
  uint32_t next[1 << kMaxDigitBits];
  for (int shift = 0; shift < bits; shift += digit_bits) {
    const Entry* from = entries.get();
    Entry* to = sorted.get();
    const auto digit = [=](int64_t at) { return from[at].index >> shift & mask; };
    std::fill_n(next, mask + 1, 0);
    deal(count, next, digit, [](int64_t, uint64_t) {});
    std::exclusive_scan(next, next + mask + 1, next, 0u);
    deal(count, next, digit, [=](int64_t at, uint64_t slot) {
      // There are more buckets than streams that the processor can follow.
      prefetch<Entry>(reinterpret_cast<uintptr_t>(to + slot) + kCacheLine, 1);
      to[slot] = from[at];
    });
    std::swap(entries, sorted);
  }
}

int64_t* positions_of(const Tensor& tensor) {
  return static_cast<int64_t*>(tensor.mutable_data_ptr());
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> distinct(Tensor indices, Tensor segment_ids,
                                                            int64_t rows, Text op) {
  const SegmentCall call = segment::describe_distinct(op.c_str(), indices, segment_ids, rows);
  Scratch<Entry> sorted(call.ids.rows);
  const int64_t count = list_edges(call, sorted.get());
  sort_by_index(sorted, count, rows);

  const Entry* entries = sorted.get();
  int64_t used_count = count > 0;
  for (int64_t at = 1; at < count; ++at) used_count += entries[at].index != entries[at - 1].index;
  const auto vector = [&](int64_t size) { return allocate(indices, {size}, ScalarType::Long); };
  const Tensor used = allocate(indices, {1, used_count}, ScalarType::Long),
               ends = vector(used_count), places = vector(count), sources = vector(count),
               order = vector(count);
  int64_t *used_at = positions_of(used), *end_at = positions_of(ends),
          *place_at = positions_of(places), *source_at = positions_of(sources),
          *order_at = positions_of(order);
  run_tasks(2, workers_for(count * 32), [=, ids = call.ids](int64_t task) {
    if (task == 0) {
      for (int64_t at = 0; at < count; ++at)
        source_at[at] = ids[order_at[at] = entries[at].position];
      return;
    }
    // As in `deal`, a batch is read before any of it is stored.
    constexpr int kBatch = 8;
    for (int64_t first = 0, place = -1, last = -1; first < count; first += kBatch) {
      uint32_t batch[kBatch];
#pragma GCC unroll 8
      for (int nth = 0; nth < kBatch; ++nth)
        batch[nth] = entries[std::min(first + nth, count - 1)].index;
#pragma GCC unroll 8
      for (int nth = 0; nth < kBatch; ++nth) {
        if (first + nth == count) return;
        place_at[first + nth] = place += batch[nth] != last;
        used_at[place] = last = batch[nth];
        end_at[place] = first + nth + 1;
      }
    }
  });
  return {used, ends, places, sources, order};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) {
  library.impl("_segment_distinct", TORCH_BOX(&distinct));
}

}  // namespace tfops::cpu
