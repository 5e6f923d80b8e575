#include "cpu/batch_norm/tiles.h"

#include <numeric>
#include <utility>

namespace tfops::cpu {
namespace {

constexpr int64_t kTileElements = 1 << 16;

int64_t rows_to_join(int64_t rows, int64_t width) {
  constexpr int64_t kWideEnough = 256, kMinJoinedRows = 16;
  const int64_t whole_steps = kStep / std::gcd<int64_t>(width, kStep);
  const int64_t wanted = whole_steps * ceil_div(kWideEnough, whole_steps * width);
  // Each column costs a tile some set-up, which a few rows would not repay.
  return std::max<int64_t>(1, std::min({wanted, kMaxColumns / width, rows / kMinJoinedRows}));
}

Range nth_range(int64_t index, int64_t size, int64_t total) {
  return {index * size, std::min((index + 1) * size, total)};
}

}  // namespace

Tiles::Tiles(const ChannelLayout& layout, Walk walk, int64_t element_bytes)
    : layout_(layout), bytes_(layout.all_channels() * layout.per_channel() * element_bytes) {
  if (walk == Walk::kByColumns) {
    constexpr int64_t kMinRows = 128;
    inner_ = layout.inner;
    channels_ = std::min(layout.channels, kMaxColumns / inner_);
    joined_rows_ = rows_to_join(layout.outer, layout.width());
    const int64_t columns = joined_rows_ * channels_ * inner_;
    rows_ = joined_rows_ * std::max(kMinRows, kTileElements / columns);
    has_whole_steps_ = columns % kStep == 0 && joined_rows_ * layout.width() % kStep == 0 &&
                       layout.outer * layout.width() % kStep == 0;
  } else {
    inner_ = std::min(layout.inner, kTileElements);
    channels_ = std::min({layout.channels, kMaxColumns, ceil_div(kTileElements / 4, inner_)});
    rows_ = ceil_div(kTileElements, channels_ * inner_);
    has_whole_steps_ = layout.inner % kStep == 0;
  }
  row_parts_ = ceil_div(layout.outer, rows_);
  strips_ = ceil_div(layout.channels, channels_);
  inner_parts_ = ceil_div(layout.inner, inner_);
}

Tile Tiles::at(int64_t index) const {
  const auto take = [&index](int64_t count) { return std::exchange(index, index / count) % count; };
  const int64_t inner_part = take(inner_parts_), strip = take(strips_), row_part = take(row_parts_);
  Tile tile{index, row_part * inner_parts_ + inner_part, nth_range(row_part, rows_, layout_.outer),
            nth_range(strip, channels_, layout_.channels),
            nth_range(inner_part, inner_, layout_.inner)};
  tile.start = layout_.start(tile.group, tile.channels.begin) + tile.rows.begin * layout_.width() +
               tile.inner.begin;
  return tile;
}

bool Tiles::overflow_cache() const {
  // Not the system's figure, which counts cache that these cores cannot reach or must share.
  constexpr int64_t kUsableCache = 16 << 20;
  return bytes_ > kUsableCache;
}

void Tiles::run(Order order, const std::function<void(const Tile&)>& work) const {
  const int64_t count = layout_.groups * strips_ * parts();
  run_ranges(count, ceil_div(bytes_, count), [&](Range range) {
    for (int64_t index = range.begin; index < range.end; ++index) {
      work(at(order == Order::kBackwards ? count - 1 - index : index));
    }
  });
}

}  // namespace tfops::cpu
