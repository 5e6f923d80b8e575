// The walk by pixels that passes.h describes. Threads share out the target's pixels.
#include "cpu/pooling/passes.h"

namespace tfops::cpu {
namespace {

constexpr int kMaxTerms = 64;
constexpr size_t kMaxPrefetched = 4;  // more would cost more instructions than they save

bool changes_nothing(const Axis& axis) { return axis.window == 1 && axis.input == axis.output; }

bool is_one_window(const Axis& axis) {
  return axis.output == 1 && axis.window == axis.input && axis.before == 0;
}

int64_t most_terms(const Axis& axis, bool is_transposed) {
  return is_transposed ? std::min(ceil_div(axis.window, axis.stride), axis.output)
                       : std::min(axis.window, axis.input);
}

}  // namespace

PoolCall simplified(PoolCall call) {
  auto& [depth, height, width, inner] = call.windows;
  for (int turn = 0; turn < 2 && changes_nothing(width); ++turn) {
    inner *= width.input;
    width = height, height = depth, depth = {};
  }
  // Windows of whole planes, whose rows would not fill a vector.
  while (width.input * inner < kWidePixel && is_one_window(width) && is_one_window(height) &&
         height.input > 1) {
    width.input = width.window = width.stride = width.input * height.input;
    height = depth, depth = {};
  }
  if (!changes_nothing(depth) || !changes_nothing(height)) return call;
  call.planes *= depth.input * height.input;
  depth = height = {};
  if (width.before == 0 && width.window <= width.stride && width.input % width.stride == 0 &&
      width.input / width.stride == width.output) {  // no window would cross into the next plane
    width.input *= call.planes, width.output *= call.planes, call.planes = 1;
  }
  return call;
}

bool suits_pixels(const Windows& windows, Fold fold) {
  // What the other way costs beyond its terms, in terms.
  constexpr int kSecondPass = 5, kScalarScatter = 16;
  const bool transposed = is_transposed(fold);
  const int64_t rows =
      most_terms(windows.depth, transposed) * most_terms(windows.height, transposed);
  const int64_t columns = most_terms(windows.width, transposed), terms = rows * columns;
  if (windows.inner < kWidePixel || terms > kMaxTerms) return false;
  if (fold == Fold::kScatter) return terms <= kScalarScatter;
  const int64_t fresh_columns = transposed ? 1 : std::min(windows.width.stride, columns);
  return terms <= rows * fresh_columns + columns + kSecondPass;
}

void for_each_run(const PoolCall& call, bool is_input, int64_t element_bytes,
                  const std::function<void(const Run&)>& work) {
  const Pixel sizes = sizes_of(call.windows, is_input);
  const int64_t inner = call.windows.inner;
  const int64_t pixels = call.planes * sizes.depth * sizes.height * sizes.width;
  run_ranges(pixels, element_bytes * inner, [&](Range range) {
    for (int64_t pixel = range.begin; pixel < range.end;) {
      const int64_t row = pixel / sizes.width, slice = row / sizes.height;
      const Pixel first{slice % sizes.depth, row % sizes.height, pixel % sizes.width};
      const int64_t count = std::min(sizes.width - first.width, range.end - pixel);
      work({slice / sizes.depth, first, count, pixel * inner});
      pixel += count;
    }
  });
}

void walk_pixels(const PoolCall& call, const Passes& passes) {
  const Windows& windows = call.windows;
  const bool transposed = is_transposed(passes.fold);
  const bool has_taps = passes.fold == Fold::kMaxWithTaps || passes.fold == Fold::kScatter;
  const TargetAxis depth(windows.depth, transposed), height(windows.height, transposed),
      width(windows.width, transposed);
  const Pixel sizes = sizes_of(windows, !transposed);
  const int64_t inner = windows.inner;
  const int64_t cost = 8 + (transposed ? 0 : 8 * windows.input_plane() / windows.output_plane());
  for_each_run(call, transposed, cost, [&](const Run& run) {
    const Span slices = depth.terms_of(run.first.depth), rows = height.terms_of(run.first.height);
    const Range pixels{run.first.width, run.first.width + run.pixels};
    width.for_each_series(pixels, [&](int64_t pixel, int64_t repeats) {
      const Span columns = width.terms_of(pixel);
      Term terms[kMaxTerms];
      int64_t fresh[kMaxTerms];
      int count = 0;
      size_t fresh_count = 0;
      for (int64_t d = slices.count; d-- > 0;) {
        const int64_t slice = depth.source(slices, d);
        for (int64_t h = rows.count; h-- > 0;) {
          const int64_t row = height.source(rows, h);
          const int64_t start =
              ((run.plane * sizes.depth + slice) * sizes.height + row) * sizes.width;
          for (int64_t w = columns.count; w-- > 0;) {
            const int64_t column = width.source(columns, w);
            Term& term = terms[count++];
            term.offset = (start + column) * inner;
            if (depth.is_fresh(slices, d) && height.is_fresh(rows, h) &&
                width.is_fresh(columns, w)) {
              fresh[fresh_count++] = term.offset;
            }
            if (has_taps) {
              term.label =
                  windows.tap({depth.tap(slices, d), height.tap(rows, h), width.tap(columns, w)});
            } else if (transposed) {
              term.label = 1.0 / (depth.window_size(slice) * height.window_size(row) *
                                  width.window_size(column));
            }
          }
        }
      }
      const int64_t offset = run.offset + (pixel - pixels.begin) * inner;
      passes.into_pixels({
          .terms = terms,
          .count = count,
          .size = inner,
          .repeats = repeats,
          .source_step = repeats > 1 ? width.advance * inner : 0,
          .target_step = repeats > 1 ? width.period * inner : 0,
          .source = call.source,
          .source_taps = call.taps,
          .target = static_cast<char*>(call.target) + offset * passes.element_bytes,
          .target_taps = call.target_taps ? call.target_taps + offset : nullptr,
          .fresh_offsets = {fresh, fresh_count > kMaxPrefetched ? 0 : fresh_count},
          .divisor = count,
          .continues = false,
      });
    });
  });
}

}  // namespace tfops::cpu
