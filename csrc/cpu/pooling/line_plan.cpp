#include "cpu/pooling/line_plan.h"

#include <bit>

#include "cpu/memory.h"

namespace tfops::cpu {
namespace {

constexpr int64_t kLineBytes = 8 << 10;
constexpr int64_t kLongPixel = 64;

}  // namespace

LinePlan::LinePlan(const PoolCall& call, const Passes& passes)
    : is_transposed(cpu::is_transposed(passes.fold)), windows(call.windows) {
  auto& [depth, height, width, inner] = windows;
  if (std::max({depth.input, depth.window, height.input, height.window}) == 1 &&
      inner >= kLongPixel && std::min(width.window, width.input) <= kSumBlock) {
    // The sweep would only copy. As rows, the pixels can also be cut into tiles.
    height = width;
    width = {.input = inner, .output = inner};
    inner = 1;
  }
  source = sizes_of(windows, !is_transposed);
  target = sizes_of(windows, is_transposed);
  rows = call.planes * target.depth * target.height;
  choose_tiles(passes.lanes, passes.value_bytes);
  list_steps(passes.lanes, passes.value_bytes);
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
  const int64_t most = tiles_per_row > 1 ? 1 : std::min(rows, kMaxRowsPerTile);
  const int64_t row_bytes = std::max(line_elements * value_bytes, tile_pixels * pixel_bytes);
  rows_per_tile = std::clamp<int64_t>(kLineBytes / row_bytes, 1, most);
}

void LinePlan::list_steps(int lanes, int value_bytes) {
  static_assert(std::endian::native == std::endian::little, "picks are written a byte at a time");
  const Axis& width = windows.width;
  if (std::max(tile_pixels, reach + 1) * windows.inner > INT32_MAX) throw std::bad_alloc();
  const int32_t inner = windows.inner;
  // The transpose stays on one source pixel for a stride, whose first phases have one more term.
  const int64_t advance = is_transposed ? 1 : width.stride;
  const int64_t period = is_transposed ? width.stride : 1;
  const int64_t longer_phases = width.window % period;
  int64_t phase = width.before % period, from = 0;
  int used = lanes;
  for (int32_t pixel = 0; pixel < tile_pixels; ++pixel) {
    const int32_t first = from * inner;
    const bool takes_optional = phase < longer_phases;
    for (int32_t channel = 0; channel < inner; ++channel) {
      if (used == lanes || uint32_t(first + channel - steps.back().source) >= uint32_t(lanes)) {
        // The transpose returns to a narrow pixel's first channel within the same vector.
        const int32_t source = first + (period > 1 && inner < lanes ? 0 : channel);
        const int32_t target = pixel * inner + channel;
        steps.push_back({source, target, is_transposed ? source : target, 0});
        picks.resize(steps.size() * lanes * value_bytes);
        used = 0;
      }
      picks[((steps.size() - 1) * lanes + used++) * value_bytes] =
          first + channel - steps.back().source + lanes * takes_optional;
    }
    if (++phase == period) phase = 0, from += advance;
  }

  const size_t steps_per_row = steps.size(), picks_per_row = picks.size();
  steps.resize(rows_per_tile * steps_per_row);
  picks.resize(rows_per_tile * picks_per_row + kStepsAtOnce * lanes * value_bytes);
  for (int64_t row = 1; row < rows_per_tile; ++row) {
    std::copy_n(picks.begin(), picks_per_row, picks.begin() + row * picks_per_row);
    for (size_t index = 0; index < steps_per_row; ++index) {
      AcrossStep& step = steps[row * steps_per_row + index] = steps[index];
      step.source += row * line_elements, step.target += row * tile_pixels * inner, step.row = row;
    }
  }
  steps.resize(steps.size() + kStepsAtOnce, {.target = INT32_MAX});
}

Tile LinePlan::tile(int64_t column) const {
  const Axis& width = windows.width;
  Tile tile{};
  tile.target = {column * tile_pixels, std::min((column + 1) * tile_pixels, target.width)};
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

}  // namespace tfops::cpu
