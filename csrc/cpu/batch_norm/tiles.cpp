#include "cpu/batch_norm/tiles.h"

#include <numeric>
#include <utility>

namespace tfops::cpu {
namespace {

// The size of a tile along something that has `total`: smaller if there would be too few to share.
int64_t tile_size(int64_t total, int64_t least, int64_t most) {
  constexpr int64_t kEnoughTiles = 4;
  return std::clamp(total / kEnoughTiles, least, most);
}

// The size of nearly equal parts of at most `most`.
int64_t evened(int64_t total, int64_t most) { return ceil_div(total, ceil_div(total, most)); }

// The fewest pieces of `size` elements that make whole steps.
int64_t pieces_for_whole_steps(int64_t size) { return kStep / std::gcd<int64_t>(size, kStep); }

int64_t rows_to_join(int64_t rows, int64_t width) {
  constexpr int64_t kWideEnough = 256, kMinJoinedRows = 16;
  const int64_t whole_steps = pieces_for_whole_steps(width);
  const int64_t wanted = whole_steps * ceil_div(kWideEnough, whole_steps * width);
  // Each column costs a tile some set-up, which a few rows would not repay.
  return std::max<int64_t>(1, std::min({wanted, kMaxColumns / width, rows / kMinJoinedRows}));
}

Range nth_range(int64_t index, int64_t size, int64_t total) {
  return {index * size, std::min((index + 1) * size, total)};
}

}  // namespace

Tiles Tiles::for_sums(const ChannelLayout& layout, int64_t element_bytes) {
  // A run ends in a sum across lanes, which costs more than the columns of a short one do.
  const bool has_short_runs = layout.inner == 1 || (layout.inner < 8 * kStep && layout.outer >= 8);
  return {layout, has_short_runs ? Walk::kByColumns : Walk::kByRuns, element_bytes};
}

Tiles Tiles::for_map(const ChannelLayout& layout, int64_t element_bytes) {
  const Tiles by_runs(layout, Walk::kByRuns, element_bytes);
  if (layout.inner > kMaxColumns || by_runs.should_stream()) return by_runs;
  // Runs of 7 x 7 or 14 x 14 cannot be streamed one by one, but several together can.
  const Tiles by_columns(layout, Walk::kByColumns, element_bytes);
  const bool streams_repay = by_columns.should_stream() && layout.outer >= 16;
  return layout.inner < kStep || streams_repay ? by_columns : by_runs;
}

Tiles::Tiles(const ChannelLayout& layout, Walk walk, int64_t element_bytes)
    : layout_(layout),
      walk_(walk),
      bytes_(layout.all_channels() * layout.per_channel() * element_bytes) {
  const int64_t all_elements = layout.all_channels() * layout.per_channel();
  const int64_t elements = tile_size(all_elements, 1 << 14, 1 << 16);
  if (walk == Walk::kByColumns) {
    inner_ = layout.inner;
    channels_ = std::min(layout.channels, kMaxColumns / inner_);
    if (const int64_t unit = pieces_for_whole_steps(inner_);
        unit < channels_ && channels_ < layout.channels) {
      channels_ -= channels_ % unit;
    }
    joined_rows_ = rows_to_join(layout.outer, layout.width());
    const int64_t columns = joined_rows_ * channels_ * inner_;
    const int64_t rows = std::max(tile_size(all_elements / columns, 64, 256), elements / columns);
    rows_ = joined_rows_ * evened(ceil_div(layout.outer, joined_rows_), rows);
    has_whole_steps_ = columns % kStep == 0 && joined_rows_ * layout.width() % kStep == 0 &&
                       layout.outer * layout.width() % kStep == 0;
  } else {
    inner_ = std::min(layout.inner, elements / kStep * kStep);
    channels_ = std::min({layout.channels, kMaxColumns, ceil_div(elements / 4, inner_)});
    rows_ = evened(layout.outer, ceil_div(elements, channels_ * inner_));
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

bool Tiles::should_stream() const { return has_whole_steps_ && bytes_ > kUsableCache; }

int64_t Tiles::lookahead(int64_t itemsize) const {
  if (walk_ == Walk::kByColumns && strips_ > 1) return layout_.width();
  return (bytes_ > kUsableCache ? kBytesAhead : kBytesAhead / 8) / itemsize;
}

void Tiles::run(Order order, const std::function<void(const Tile&)>& work) const {
  const int64_t count = layout_.groups * strips_ * parts();
  const int64_t workers = std::min(workers_for(kStreamingCost * bytes_), count);
  const int64_t per_worker = workers > 1 ? std::min<int64_t>(count / workers, 16) : 1;
  // In either order, a worker starts with the same share, which may be in its own cache.
  run_tasks(workers * per_worker, workers, [&](int64_t task) {
    const Range share = part_of(count, task / per_worker, workers);
    const Range steps = part_of(share.size(), task % per_worker, per_worker);
    for (int64_t step = steps.begin; step < steps.end; ++step) {
      work(at(order == Order::kBackwards ? share.end - 1 - step : share.begin + step));
    }
  });
}

}  // namespace tfops::cpu
