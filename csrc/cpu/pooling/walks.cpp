// Chooses among the walks that passes.h describes, by the shape alone.
#include <utility>

#include "cpu/memory.h"
#include "cpu/pooling/passes.h"

namespace tfops::cpu {
namespace {

constexpr int64_t kMaxTerms = 64;

bool changes_nothing(const Axis& axis) { return axis.window == 1 && axis.input == axis.output; }

bool is_one_window(const Axis& axis) {
  return axis.output == 1 && axis.window == axis.input && axis.before == 0;
}

// Counts above kMaxTerms are all alike, which keeps their products small.
int64_t most_terms(const Axis& axis, Fold fold) {
  return is_transposed(fold)
             ? std::min({ceil_div(axis.window, axis.stride), axis.output, kMaxTerms + 1})
             : std::min({axis.window, axis.input, kMaxTerms + 1});
}

int64_t most_terms(const Windows& windows, Fold fold) {
  return most_terms(windows.depth, fold) * most_terms(windows.height, fold) *
         most_terms(windows.width, fold);
}

// `detour` is what the other way costs beyond its terms, in terms.
bool has_few_terms(const Windows& windows, Fold fold, int64_t detour) {
  constexpr int64_t kScalarScatter = 16;
  const int64_t terms = most_terms(windows, fold), columns = most_terms(windows.width, fold);
  if (terms > kMaxTerms) return false;
  if (fold == Fold::kScatter) return terms <= kScalarScatter;
  const int64_t fresh_columns = is_transposed(fold) ? 1 : std::min(windows.width.stride, columns);
  return terms <= terms / columns * fresh_columns + columns + detour;
}

bool suits_pixels(const Windows& windows, const Passes& passes) {
  constexpr int64_t kSecondPass = 5, kLongPixelBytes = 2048, kMaxStreams = 32, kPixelsPerTerm = 8;
  const Fold fold = passes.fold;
  if (windows.inner >= kWidePixel) {
    // Terms that lie pages apart would outnumber what the prefetcher can follow.
    const bool is_scattered = windows.inner * passes.element_bytes >= kLongPixelBytes &&
                              most_terms(windows, fold) > kMaxStreams;
    return has_few_terms(windows, fold, kSecondPass) && (!is_scattered || fold == Fold::kScatter);
  }
  const TargetAxis width(windows.width, fold);
  const bool can_skip = windows.inner == 1 && width.advance <= kMaxLaneStride;
  const bool lanes_fit =
      width.period == 1 && (width.advance == 1 || (width.advance > 1 && can_skip));
  // Each series has a set-up for its terms, and all but one go an element at a time.
  const int64_t series = width.series_count(), regular = width.size - series + 1;
  return passes.is_float && lanes_fit && regular > kStep &&
         regular / series >= kPixelsPerTerm * most_terms(windows, fold) &&
         has_few_terms(windows, fold, kSecondPass);
}

bool suits_planes(const PoolCall& call, const Passes& passes) {
  constexpr int64_t kSecondPass = 16;
  const int64_t most_bytes = passes.fold == Fold::kScatter ? 16 << 10 : 8 << 10;
  const Windows& windows = call.windows;
  return windows.inner < kWidePixel && call.planes >= kWidePixel &&
         windows.input_plane() + windows.output_plane() <= most_bytes / passes.element_bytes &&
         has_few_terms(windows, passes.fold, kSecondPass);
}

// Drops the axes that change nothing, by making them part of the pixels or of the planes.
PoolCall without_idle_axes(PoolCall call) {
  auto& [depth, height, width, inner] = call.windows;
  for (int turn = 0; turn < 2 && changes_nothing(width); ++turn) {
    inner *= width.input;
    width = height, height = depth, depth = {};
  }
  if (changes_nothing(depth)) {
    call.planes *= std::exchange(depth, {}).input;
    if (changes_nothing(height)) call.planes *= std::exchange(height, {}).input;
  }
  return call;
}

void walk_runs(const PoolCall& call, const Passes& passes, int64_t length) {
  const bool transposed = is_transposed(passes.fold);
  const int64_t runs = call.planes * call.windows.output_plane();
  run_ranges(runs, ceil_div(cost_of(call, passes), runs), [&](Range range) {
    const int64_t output = range.begin, input = output * length;
    passes.along_runs(
        passes.advanced(sides_of(call), transposed ? output : input, transposed ? input : output),
        range.size(), length);
  });
}

}  // namespace

PoolCall simplified(PoolCall call) {
  call = without_idle_axes(call);
  auto& [depth, height, width, inner] = call.windows;
  // Windows of whole planes, whose rows would not fill a vector.
  while (width.input * inner < kWidePixel && is_one_window(width) && is_one_window(height) &&
         height.input > 1) {
    width.input = width.window = width.stride = width.input * height.input;
    height = depth, depth = {};
  }
  if (!changes_nothing(depth) || !changes_nothing(height)) return call;
  call = without_idle_axes(call);
  if (width.before == 0 && width.window <= width.stride && width.input % width.stride == 0 &&
      width.input / width.stride == width.output) {  // no window would cross into the next plane
    width.input *= call.planes, width.output *= call.planes, call.planes = 1;
  }
  return call;
}

int64_t run_length(const Windows& windows) {
  int64_t length = windows.inner == 1;
  bool is_whole = true;  // whether the windows cover all the axes within this one
  for (const Axis& axis : {windows.width, windows.height, windows.depth}) {
    const bool lie_end_to_end = axis.before == 0 && axis.dilation == 1 &&
                                (axis.output == 1 || axis.stride == axis.window) &&
                                axis.output * axis.window == axis.input;
    if (!lie_end_to_end || (!is_whole && axis.window > 1)) return 0;
    length *= axis.window, is_whole &= axis.output == 1;
  }
  return length;
}

int64_t cost_of(const PoolCall& call, const Passes& passes) {
  const Windows& windows = call.windows;
  const int64_t inputs = call.planes * windows.input_plane();
  const int64_t outputs = call.planes * windows.output_plane();
  const int64_t terms = std::min(most_terms(windows, Fold::kMax), kMaxTerms);
  return 4 * (inputs + outputs * (2 + terms) / 2) * passes.value_bytes;
}

bool walk(const PoolCall& given, const Passes& passes) {
  const PoolCall by_planes = without_idle_axes(given), by_rows = simplified(given);
  const Fold fold = passes.fold;
  if (const int64_t length = run_length(by_planes.windows); length >= kStep) {
    if (fold == Fold::kScatter) return false;
    walk_runs(by_planes, passes, length);
  } else if (suits_pixels(by_rows.windows, passes)) {
    walk_pixels(by_rows, passes);
  } else if (suits_planes(by_planes, passes)) {
    walk_planes(by_planes, passes);
  } else {
    if (fold == Fold::kScatter) return false;
    walk_lines(by_rows, passes);
  }
  return true;
}

void for_each_run(const PoolCall& call, int64_t element_bytes,
                  const std::function<void(const Run&)>& work) {
  const Pixel sizes = sizes_of(call.windows, false);
  const int64_t inner = call.windows.inner;
  run_ranges(call.planes * sizes.depth * sizes.height * sizes.width, element_bytes * inner,
             [&](Range pixels) { split_into_runs(pixels, sizes, inner, work); });
}

}  // namespace tfops::cpu
