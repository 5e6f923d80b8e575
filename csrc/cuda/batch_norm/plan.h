// Shares a ChannelLayout among threads. A thread stays with one *unit* and takes a few of its
// packs, so its coefficients and sums stay in registers. A *team* of threads shares one *part* of a
// unit.
//
// By columns, a unit is a pack of columns, and neighbouring threads take neighbouring units. Narrow
//   or odd rows are joined end to end, so 3 channels move in 16-byte accesses too.
// By runs, a unit is a channel, and neighbouring threads take neighbouring packs of its runs.
//
// A plan depends on the layout and dtype alone, so sums repeat on any GPU.
#pragma once

#include <bit>

#include "common/batch_norm/call.h"
#include "cuda/pack.h"
#include "cuda/threads.h"

namespace tfops::cuda {

// The packs that a thread loads before it uses any.
constexpr int kBatch = 4;

struct Plan {
  ChannelLayout layout;
  bool by_columns;
  int pack_size;
  int team, teams;                // threads to a team, and teams to a block
  int steps;                      // packs to a thread
  int64_t units;                  // in each group
  int64_t packs, parts;           // in each unit
  int64_t run_packs, run_stride;  // a unit's packs lie in runs, which by columns have one each
  int64_t unit_blocks;            // blocks to cover one part of every unit

  TFOPS_SHARED int64_t threads() const { return unit_blocks * parts * kBlockSize; }

  // Whether each block spans whole rows of a few channels, and adds up each channel's columns.
  // One block merges a channel's sums, so narrow rows must not leave one for each column.
  TFOPS_SHARED bool folds_columns() const {
    return by_columns && unit_blocks == 1 && layout.groups == 1 && layout.channels <= 16;
  }
};

inline int64_t element_bytes(const ChannelCall& call) {
  int64_t bytes = 0;
  visit_float_dtype(call, [&]<class T>() { bytes = sizeof(T); });
  return bytes;
}

// The threads that `packs` keep busy for one batch each, as a power of two.
inline int team_for(int64_t packs, int limit) {
  return std::min<uint64_t>(std::bit_ceil<uint64_t>(ceil_div(packs, kBatch)), limit);
}

inline void plan_columns(Plan& plan, int64_t full_pack) {
  int64_t rows = plan.layout.outer, width = plan.layout.width();
  while (rows % 2 == 0 && (width % full_pack != 0 || 2 * width <= kWarpSize * full_pack)) {
    rows /= 2;
    width *= 2;
  }
  plan.pack_size = width % full_pack == 0 ? full_pack : 1;
  plan.units = width / plan.pack_size;
  plan.packs = rows;
  plan.run_packs = 1;
  plan.run_stride = width;
  // A block spans a warp's worth of units if there are that many, and more if rows are few.
  const int64_t all_units = plan.layout.groups * plan.units;
  const int64_t span = std::max(kWarpSize, kBlockSize / team_for(rows, kBlockSize));
  plan.teams = all_units < 2 * span ? std::min<int64_t>(all_units, kBlockSize) : span;
  plan.team = kBlockSize / plan.teams;
}

inline void plan_runs(Plan& plan, int64_t full_pack) {
  plan.pack_size = plan.layout.inner % full_pack == 0 ? full_pack : 1;
  plan.units = plan.layout.channels;
  plan.run_packs = plan.layout.inner / plan.pack_size;
  plan.run_stride = plan.layout.width();
  plan.packs = plan.layout.outer * plan.run_packs;
  plan.team = team_for(plan.packs, kWarpSize);
  plan.teams = kBlockSize / plan.team;
}

inline Plan make_plan(const ChannelCall& call) {
  constexpr int64_t kMaxBatches = 8;
  const ChannelLayout& layout = call.layout;
  const int64_t full_pack = kAccessBytes / element_bytes(call);
  // Each column leaves its sums in memory, which takes many rows to repay.
  const bool has_poor_runs = layout.inner % full_pack != 0 || layout.inner < 8 * full_pack;
  Plan plan{layout, layout.inner == 1 || (has_poor_runs && layout.outer >= 32)};
  (plan.by_columns ? plan_columns : plan_runs)(plan, full_pack);

  const int64_t all_units = layout.groups * plan.units;
  const int64_t batches = all_units * plan.packs / (TFOPS_THREADS_TO_FILL_A_GPU * kBatch);
  plan.steps = kBatch * std::clamp<int64_t>(batches, 1, kMaxBatches);
  plan.parts = ceil_div(plan.packs, plan.team * plan.steps);
  plan.unit_blocks = ceil_div(all_units, plan.teams);
  return plan;
}

// Calls visit.template operator()<T, kSize>().
template <class Visit>
void visit_plan(const ChannelCall& call, const Plan& plan, const Visit& visit) {
  visit_float_dtype(call, [&]<class T>() {
    if (plan.pack_size == 1) return visit.template operator()<T, 1>();
    visit.template operator()<T, kAccessBytes / sizeof(T)>();
  });
}

}  // namespace tfops::cuda
