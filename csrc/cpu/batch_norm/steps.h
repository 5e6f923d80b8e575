// The loops that the batch norm kernels share.
#pragma once

#include "cpu/batch_norm/tiles.h"
#include "cpu/steps.h"

namespace tfops::cpu::TFOPS_ISA {

template <class T>
Output<T> output_for(void* data, const Tiles& tiles) {
  const bool is_aligned = reinterpret_cast<uintptr_t>(data) % kVectorBytes == 0;
  return {static_cast<T*>(data), is_aligned && tiles.should_stream()};
}

// A tile walked by columns: `rows` rows of `width`, then one of `rest` if joining left some over.
struct ColumnTile {
  int64_t period;  // the width before joining
  int64_t width, stride, rows, rest;

  ColumnTile(const ChannelLayout& layout, const Tile& tile, int64_t joined_rows)
      : period(tile.channels.size() * layout.inner),
        width(joined_rows * period),
        stride(joined_rows * layout.width()),
        rows(tile.rows.size() / joined_rows),
        rest(tile.rows.size() % joined_rows * period) {}

  // Gives each column the value_of its channel.
  template <class Value, class ValueOf>
  TFOPS_INLINE void spread(const Tile& tile, Value* columns, const ValueOf& value_of) const {
    const int64_t inner = tile.inner.size();
    for (int64_t index = 0; index < tile.channels.size(); ++index) {
      const Value value = value_of(tile.channels.begin + index);
      if (inner == 1) {
        columns[index] = value;
      } else {
        std::fill_n(columns + index * inner, inner, value);
      }
    }
    for (int64_t done = period; done < width; done *= 2) {
      std::copy_n(columns, std::min(done, width - done), columns + done);
    }
  }
};

}  // namespace tfops::cpu::TFOPS_ISA
