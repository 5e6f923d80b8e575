// How the walk by lines cuts the target into tiles: parts of a long row, or several short rows.
// A line's ends hold the identity, so no pixel is a special case in the pass across.
#pragma once

#include <vector>

#include "cpu/pooling/passes.h"

namespace tfops::cpu {

constexpr int64_t kMaxRowsPerTile = 64;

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

struct LinePlan {
  LinePlan(const PoolCall& call, const Passes& passes);

  Tile tile(int64_t column) const;

  bool is_transposed;
  Windows windows;
  Pixel<int64_t> source, target;  // the sizes of a plane
  int64_t rows;                   // of the whole target
  int64_t tile_pixels, tiles_per_row, rows_per_tile;
  int64_t reach;                  // from the first term of a tile's first pixel to that of its last
  int64_t line_pixels;            // the most that any tile needs
  int64_t line_elements;          // from one line to the next, with room for a vector to overrun
  std::vector<AcrossStep> steps;  // of a whole tile, in the order of their targets
  std::vector<uint8_t> picks;

 private:
  int64_t all_terms() const;
  void choose_tiles(int lanes, int value_bytes);
  void list_steps(int lanes, int value_bytes);
};

}  // namespace tfops::cpu
