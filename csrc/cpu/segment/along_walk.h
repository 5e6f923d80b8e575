// The walk of along.h.
#pragma once

#include <atomic>

#include "cpu/parallel.h"
#include "cpu/segment/along.h"
#include "cpu/simd.h"

namespace tfops::cpu::TFOPS_ISA {

using One = std::integral_constant<int64_t, 1>;

// A visitor has `operator()(element, cell, width, position)`, where the first two are offsets into
// the elements and the table, and `skip(element, width)`. The rest says how it may be walked.
struct Visitor {
  static constexpr bool kRunsBackwards = false, kWritesTable = true;
  TFOPS_INLINE void skip(int64_t, int64_t) const {}
};

template <class Visit, class Count, class Width>
[[gnu::noinline]] bool walk_part(const AlongCall& shared_call, const Visit& shared_visit,
                                 Range slabs, Range positions, Range own, Count groups,
                                 Width width) {
  const AlongCall call = shared_call;
  const Visit visit = shared_visit;
  if constexpr (std::is_same_v<Count, One>) own = {0, 1};
  bool in_range = true;
  for (int64_t slab = slabs.begin; slab < slabs.end; ++slab) {
    const int64_t* ids = call.ids_of(slab);
    const int64_t first_row = slab * call.length, first_segment = slab * call.size;
#pragma GCC unroll 2
    for (int64_t step = positions.begin; step < positions.end; ++step) {
      const int64_t at = Visit::kRunsBackwards ? positions.begin + positions.end - 1 - step : step;
      for (int64_t group = own.begin; group < own.end; ++group) {
        const int64_t id = ids[at * groups + group];
        const int64_t element = ((first_row + at) * groups + group) * width;
        if (static_cast<uint64_t>(id) < static_cast<uint64_t>(call.size)) [[likely]] {
          visit(element, ((first_segment + id) * groups + group) * width, width, at);
        } else {
          in_range = false;
          visit.skip(element, width);
        }
      }
    }
  }
  return in_range;
}

// Visits these positions of every slab, and returns whether all their ids were in the table.
template <class Visit>
bool walk(const AlongCall& call, Range positions, const Visit& visit) {
  constexpr int64_t kPartWidth = 64;  // threads would fight over the cache lines of narrower parts
  const int64_t row = call.groups * call.width;
  const int64_t bytes = call.slabs * positions.size() * (4 * row + 8 * call.groups);
  const int64_t workers = workers_for(kStreamingCost * bytes);
  const int64_t bundles = std::min(call.slabs, workers > 1 ? 8 * workers : 1);
  int64_t parts = ceil_div(workers, bundles);
  if (Visit::kWritesTable) parts = std::min({parts, call.groups, ceil_div(row, kPartWidth)});

  std::atomic<bool> in_range = true;
  const auto work = [&](int64_t task) {
    const Range slabs = part_of(call.slabs, task / parts, bundles);
    Range some = positions, own{0, call.groups};
    if (Visit::kWritesTable) {
      own = part_of(call.groups, task % parts, parts);
    } else {
      some = part_of(positions.size(), task % parts, parts);
      some = {positions.begin + some.begin, positions.begin + some.end};
    }
    const auto run = [&](auto groups, auto width) {
      if (!walk_part(call, visit, slabs, some, own, groups, width)) in_range = false;
    };
    if (call.width > 1) return run(call.groups, call.width);
    call.groups > 1 ? run(call.groups, One{}) : run(One{}, One{});
  };
  run_tasks(bundles * parts, workers, work);
  return in_range;
}

}  // namespace tfops::cpu::TFOPS_ISA
