// How a reduction walks its rows. There are two ways.
//
// Scatter reads the rows in memory order and updates a table with a row per segment. It wins while
// that table stays in cache, and for rows so narrow that sorting them would cost more than the
// misses. Threads take blocks of rows, each block with a table of its own, and the tables are
// merged in order. Threads beyond the number of blocks share a block by owning ranges of segments.
//
// Grouped lists the rows of each segment, then reduces a segment in registers and stores it once.
// Threads take spans of segments with about equal numbers of rows. A long segment is cut into
// pieces, which are merged in order. Either can follow a gather's indices.
//
// Blocks and pieces fix the order of floating-point operations, so they depend on the input alone.
// Ranges and spans do not affect that order, and follow the number of threads.
#pragma once

#include <variant>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/segment/groups.h"

namespace tfops::cpu {

// Tables beyond this size are worth prefetching from.
constexpr int64_t kNearCacheBytes = 512 << 10;

struct ScatterPlan {
  int64_t blocks;
  int64_t stretch;  // a float sum starts afresh after this many rows, so that it cannot stall
  int64_t workers;
  std::vector<Range> owners;  // ranges that cover the segments
};

struct Span {
  Range segments;
  Range positions;
  int64_t piece;  // -1 for whole segments, else the index of this part of one long segment
  bool bypasses_cache = false;  // whether its totals had better go straight to memory
};

struct GroupedPlan {
  Groups groups;
  std::vector<Span> spans;
  int64_t pieces;
  int64_t max_span_segments;
  int64_t workers;
  bool evicts_output;
  bool reads_far;  // whether the rows are worth prefetching
};

using Plan = std::variant<ScatterPlan, GroupedPlan>;

// `element_bytes` is the size of the type that the reduction accumulates in.
Plan plan_reduction(const SegmentCall& call, int64_t element_bytes);
// Whether a gather of floats should take plan_scatter instead.
bool scatters_gather(const SegmentCall& call, int64_t element_bytes);
GroupedPlan plan_grouped(Groups groups, const SegmentCall& call, int64_t row_bytes);
ScatterPlan plan_scatter(const SegmentIds& ids, int64_t row_bytes);

}  // namespace tfops::cpu
