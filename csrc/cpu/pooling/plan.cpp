#include "cpu/pooling/plan.h"

#include "cpu/memory.h"

namespace tfops::cpu {
namespace {

constexpr int64_t kLineBytes = 8 << 10;
constexpr int64_t kLongPixel = 64;

bool changes_nothing(const Axis& axis) { return axis.window == 1 && axis.input == axis.output; }

// Regroups the dimensions to make the passes long. The taps keep their numbers.
void simplify(int64_t& planes, Windows& windows) {
  auto& [depth, height, width, inner] = windows;
  for (int turn = 0; turn < 2 && changes_nothing(width); ++turn) {
    inner *= width.input;
    width = height, height = depth, depth = {};
  }
  if (!changes_nothing(depth) || !changes_nothing(height)) return;
  planes *= depth.input * height.input;
  depth = height = {};
  if (width.before == 0 && width.window <= width.stride && width.input % width.stride == 0 &&
      width.input / width.stride == width.output) {  // no window would cross into the next plane
    width.input *= planes, width.output *= planes, planes = 1;
  }
  if (inner >= kLongPixel && std::min(width.window, width.input) <= kSumBlock) {
    // The first pass would only copy. As rows, the pixels can also be cut into tiles.
    height = width;
    const int64_t pixel = inner % kLongPixel == 0 ? kLongPixel : 1;
    width = {.input = inner / pixel, .output = inner / pixel};
    inner = pixel;
  }
}

}  // namespace

LinePlan::LinePlan(const PoolCall& call, bool is_transposed, int lanes, int value_bytes)
    : is_transposed(is_transposed), planes(call.planes), windows(call.windows) {
  simplify(planes, windows);
  source = {windows.depth.input, windows.height.input, windows.width.input};
  target = {windows.depth.output, windows.height.output, windows.width.output};
  if (is_transposed) std::swap(source, target);
  is_wide = windows.inner >= lanes;
  workers = workers_for(planes * (windows.input_plane() + windows.output_plane()) * value_bytes *
                        (is_wide ? 2 : 4));
  choose_tiles(lanes, value_bytes);
  if (!is_wide) list_steps(lanes);
}

int64_t LinePlan::all_terms() const {
  const Axis& width = windows.width;
  return is_transposed ? ceil_div(width.window, width.stride) : width.window;
}

void LinePlan::choose_tiles(int lanes, int value_bytes) {
  const Axis& width = windows.width;
  const int64_t pixel_bytes = windows.inner * value_bytes;
  // In input pixels. Neighbouring tiles both compute their overlap, so it should be a small part.
  const int64_t usual = ceil_div(kLineBytes, pixel_bytes);
  const int64_t overlap = std::clamp<int64_t>(width.extent() - width.stride, 0, 4 * usual);
  const int64_t wanted =
      ceil_div(std::min(std::max(usual, 4 * overlap), width.input), width.stride);
  if (is_transposed) {  // whole strides, so that all tiles share their steps
    const int64_t strides = ceil_div(width.input, width.stride);
    tile_pixels = std::min(ceil_div(strides, strides / wanted) * width.stride, width.input);
    reach = (tile_pixels - 1 + width.before % width.stride) / width.stride;
  } else {
    tile_pixels = ceil_div(width.output, std::max<int64_t>(width.output / wanted, 1));
    reach = (tile_pixels - 1) * width.stride;
  }
  tiles_per_row = ceil_div(target.width, tile_pixels);
  const int64_t terms =
      width.dilation > 1 ? all_terms() : std::min(all_terms(), source.width + reach);
  line_pixels = reach + (terms - 1) * width.dilation + 1;
  const int64_t per_cache_line = kCacheLine / value_bytes;
  line_elements = ceil_div(line_pixels * windows.inner + lanes, per_cache_line) * per_cache_line;
  const int64_t rows = tiles_per_row > 1 ? 1 : planes * target.depth * target.height;
  rows_per_tile = std::clamp<int64_t>(kLineBytes / (line_elements * value_bytes), 1,
                                      std::min(rows, kMaxRowsPerTile));
}

void LinePlan::list_steps(int lanes) {
  const int64_t inner = windows.inner;
  TermCursor cursor(windows.width, is_transposed);
  int used = lanes;
  for (int64_t pixel = 0; pixel < tile_pixels; ++pixel, cursor.next()) {
    const int64_t first = cursor.pixel() * inner;
    for (int64_t channel = 0; channel < inner; ++channel) {
      if (used == lanes || first + channel < steps.back().source ||
          first + channel >= steps.back().source + lanes) {
        // The transpose returns to the pixel's first channel.
        const bool returns = is_transposed && windows.width.stride > 1;
        steps.push_back({first + (returns ? 0 : channel), pixel * inner + channel});
        picks.resize(steps.size() * lanes);
        used = 0;
      }
      picks[picks.size() - lanes + used++] =
          first + channel - steps.back().source + lanes * cursor.takes_optional();
    }
  }
}

Tile LinePlan::tile(int64_t index) const {
  const Axis& width = windows.width;
  Tile tile{};
  tile.target = {index * tile_pixels, std::min((index + 1) * tile_pixels, target.width)};
  int64_t end_term = all_terms();
  tile.origin = is_transposed ? width.strides_in(tile.target.begin + width.before) -
                                    (end_term - 1) * width.dilation
                              : width.start(tile.target.begin);
  if (width.dilation == 1) {
    tile.first_term = std::max<int64_t>(-tile.origin - reach, 0);
    end_term = std::min(end_term, source.width - tile.origin);
    tile.origin += tile.first_term;
  }
  tile.terms = end_term - tile.first_term;
  if (tile.terms <= 0) return {.target = tile.target};  // inputs that no window reads
  tile.line_size = reach + (tile.terms - 1) * width.dilation + 1;
  tile.source = {std::max<int64_t>(tile.origin, 0),
                 std::min(tile.origin + tile.line_size, source.width)};
  tile.has_optional = is_transposed && tile.first_term == 0 && width.window % width.stride != 0;
  tile.terms -= tile.has_optional;
  return tile;
}

void LinePlan::run(const std::function<void(Range, int64_t, int64_t)>& work) const {
  const int64_t rows = planes * target.depth * target.height;
  const int64_t tiles = ceil_div(rows, rows_per_tile) * tiles_per_row;
  const int64_t parts = workers > 1 ? std::min(16 * workers, tiles) : 1;
  run_tasks(parts, workers, [&](int64_t part, int64_t worker) {
    const Range range = part_of(tiles, part, parts);
    int64_t row = range.begin / tiles_per_row * rows_per_tile, column = range.begin % tiles_per_row;
    for (int64_t index = range.begin; index < range.end; ++index) {
      work({row, std::min(row + rows_per_tile, rows)}, column, worker);
      if (++column == tiles_per_row) column = 0, row += rows_per_tile;
    }
  });
}

template <class Value>
ColumnFactors<Value>::ColumnFactors(const LinePlan& plan) {
  constexpr int64_t kOverrun = 16;
  const Axis& width = plan.windows.width;
  const int64_t length = plan.is_transposed ? plan.line_pixels : plan.tile_pixels;
  const int64_t room = width.input + width.before - width.extent();
  const int64_t interior_end = room < 0 ? 0 : std::min(room / width.stride + 1, width.output);
  repeats_ = plan.is_wide ? 1 : plan.windows.inner;
  margin_ = plan.is_transposed ? length : 0;
  interior_ = ceil_div(width.before, width.stride);
  left_out_ = std::max<int64_t>(interior_end - interior_ - length, 0);
  const int64_t kept = width.output - left_out_;
  factors_.assign((kept + 2 * margin_) * repeats_ + kOverrun, 1);
  for (int64_t entry = 0; entry < kept; ++entry) {
    const Value count = width.inputs_of(entry < interior_ ? entry : entry + left_out_).count;
    std::fill_n(&factors_[(margin_ + entry) * repeats_], repeats_,
                plan.is_transposed ? 1 / count : count);
  }
}

template class ColumnFactors<float>;
template class ColumnFactors<double>;

}  // namespace tfops::cpu
