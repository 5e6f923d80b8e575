// Cuts a ChannelLayout into tiles, which threads take. Each group is a matrix of `outer` rows, and
// a tile is read in the order of memory, in one of two ways:
//
// By columns. Lanes span a row, and each column has its coefficients and sums in the L1 cache.
//   Narrow rows are joined end to end, so 3 channels fill vectors as well as 512 do.
// By runs. Lanes span the `inner` elements of one channel, whose values stay in registers.
//
// Tiles depend on the layout alone, so sums do not depend on threads or the instruction set.
#pragma once

#include "common/batch_norm/call.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace tfops::cpu {

// The most columns, and so the most channels, in a tile.
constexpr int64_t kMaxColumns = 1024;

enum class Walk { kByColumns, kByRuns };
enum class Order { kForwards, kBackwards };

struct Tile {
  int64_t group;
  int64_t part;  // tells apart the tiles that share channels
  Range rows, channels, inner;
  int64_t start;  // the position of its first element
};

class Tiles {
 public:
  // Each element moves `element_bytes`.
  static Tiles for_sums(const ChannelLayout& layout, int64_t element_bytes);
  static Tiles for_map(const ChannelLayout& layout, int64_t element_bytes);

  Walk walk() const { return walk_; }
  int64_t parts() const { return row_parts_ * inner_parts_; }
  // By columns: how many rows to take as one. Above 1, tiles hold whole rows.
  int64_t joined_rows() const { return joined_rows_; }

  // Whether the call overflows the cache, and every row or run is made of whole steps.
  bool should_stream() const;
  // How many elements ahead lies what a tile will read soon.
  int64_t lookahead(int64_t itemsize) const;

  // Calls `work` on every tile, in parallel.
  void run(Order order, const std::function<void(const Tile&)>& work) const;

 private:
  Tiles(const ChannelLayout& layout, Walk walk, int64_t element_bytes);

  Tile at(int64_t index) const;

  ChannelLayout layout_;
  Walk walk_;
  int64_t bytes_;
  bool has_whole_steps_;
  int64_t joined_rows_ = 1;
  int64_t rows_, channels_, inner_;  // of a whole tile
  int64_t row_parts_, strips_, inner_parts_;
};

}  // namespace tfops::cpu
