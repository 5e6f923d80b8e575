// Max, average and the average's transpose all turn a source into a target in two passes.
//
// 1. Down: the source rows that a target row depends on are combined into one line, which stays in
//    the cache. Rows are contiguous, so this fills whole vectors for any number of channels.
// 2. Across: each target pixel combines a few pixels of the line, called its terms. The line's ends
//    hold the identity, so no pixel is a special case.
//
// A k x k window thus costs about 2k operations. Wide pixels are covered by vectors. Narrow ones
// share a vector: all its lanes are computed, and a shuffle picks those that the stride keeps.
//
// Threads share out tiles: parts of a long row, or several short rows. The order of a sum does not
// depend on them, nor on the size of a vector.
#pragma once

#include <vector>

#include "common/pooling.h"
#include "cpu/parallel.h"

namespace tfops::cpu {

// Long sums are added in blocks of this many terms, or they would stop growing.
constexpr int64_t kSumBlock = 4096;
constexpr int64_t kMaxRowsPerTile = 64;

// One vector's worth of narrow pixels: where it starts in the line and in the tile, in elements.
struct Step {
  int64_t source, target;
};

// Positions and sizes are in pixels.
struct Tile {
  Range target;
  int64_t origin;      // the source pixel at the start of the line; negative in the padding
  int64_t line_size;   // which includes the padding
  Range source;        // the part of the line that is not padding
  int64_t first_term;  // terms that are padding for the whole tile are left out
  int64_t terms;       // how many every pixel has
  bool has_optional;   // whether some pixels have one more, which comes first
};

// Where a target pixel's terms start in the line. It starts at the first pixel of a tile.
class TermCursor {
 public:
  TermCursor(const Axis& width, bool is_transposed)
      : advance_(is_transposed ? 1 : width.stride),
        period_(is_transposed ? width.stride : 1),
        longer_phases_(width.window % period_),
        phase_(width.before % period_) {}

  int64_t pixel() const { return pixel_; }
  bool takes_optional() const { return phase_ < longer_phases_; }
  void next() {
    if (++phase_ == period_) phase_ = 0, pixel_ += advance_;
  }

 private:
  int64_t advance_, period_, longer_phases_, phase_, pixel_ = 0;
};

struct LinePlan {
  LinePlan(const PoolCall& call, bool is_transposed, int lanes, int value_bytes);

  Tile tile(int64_t index) const;

  // Calls work(rows, tile, worker) on all of the target. Rows count through planes and depth.
  void run(const std::function<void(Range, int64_t, int64_t)>& work) const;

  bool is_transposed, is_wide;
  int64_t planes;
  Windows windows;
  Pixel<int64_t> source, target;  // the sizes of a plane
  int64_t tile_pixels, tiles_per_row, rows_per_tile, workers;
  int64_t reach;          // from the first term of a tile's first pixel to that of its last
  int64_t line_pixels;    // the most that any tile needs
  int64_t line_elements;  // from one line to the next, with room for a vector to overrun

  // For narrow pixels. Each step has a pick for each lane: the lane to take, plus `lanes` if that
  // pixel takes the optional term.
  std::vector<Step> steps;
  std::vector<uint8_t> picks;

 private:
  int64_t all_terms() const;
  void choose_tiles(int lanes, int value_bytes);
  void list_steps(int lanes);
};

// The number of real columns in each output's window or, for the transpose, its reciprocal. Narrow
// pixels have an entry for each element. Most of the interior is left out, since it is all alike.
template <class Value>
class ColumnFactors {
 public:
  ColumnFactors() = default;
  explicit ColumnFactors(const LinePlan& plan);

  // Valid for a line's or a tile's length, and from as far before the first output.
  const Value* from(int64_t pixel) const {
    const int64_t entry = margin_ + pixel - std::clamp<int64_t>(pixel - interior_, 0, left_out_);
    return factors_.data() + entry * repeats_;
  }

 private:
  int64_t repeats_ = 0, margin_ = 0, interior_ = 0, left_out_ = 0;
  std::vector<Value> factors_;
};

}  // namespace tfops::cpu
