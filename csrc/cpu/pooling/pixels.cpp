#include "cpu/pooling/pixels.h"

#include "cpu/memory.h"

namespace tfops::cpu {
namespace {

// The terms of all the series of an axis.
int64_t count_terms(const TargetAxis& axis) {
  int64_t count = 0;
  axis.for_each_series({0, axis.size},
                       [&](int64_t first, int64_t) { count += axis.terms_of(first).count; });
  return count;
}

}  // namespace

PixelPlan::PixelPlan(const Windows& windows, const Passes& passes, bool prefetches, bool streams)
    : windows_(windows),
      passes_(passes),
      depth_(windows.depth, passes.fold),
      height_(windows.height, passes.fold),
      width_(windows.width, passes.fold),
      source_(sizes_of(windows, !is_transposed(passes.fold))),
      prefetches_(prefetches),
      streams_(streams) {
  // Stencils point into the terms, which must therefore never move.
  terms_.reserve(count_terms(depth_) * count_terms(height_) * count_terms(width_));
  stencils_.reserve(depth_.series_count() * height_.series_count() * width_.series_count());
  depth_.for_each_series({0, depth_.size}, [&](int64_t slice, int64_t) {
    const Span slices = depth_.terms_of(slice);
    height_.for_each_series({0, height_.size}, [&](int64_t row, int64_t) {
      const Span rows = height_.terms_of(row);
      width_.for_each_series({0, width_.size}, [&](int64_t column, int64_t repeats) {
        add_stencil(slices, rows, column, repeats);
      });
    });
  });
}

void PixelPlan::add_stencil(Span<int64_t> slices, Span<int64_t> rows, int64_t first,
                            int64_t repeats) {
  const Span columns = width_.terms_of(first);
  const int64_t count = slices.count * rows.count * columns.count;
  Stencil& stencil = stencils_.emplace_back(
      Stencil{Terms(terms_.data() + terms_.size(), count), first, repeats, count});
  for (int64_t d = slices.count; d-- > 0;) {
    const int64_t slice = depth_.source(slices, d);
    for (int64_t h = rows.count; h-- > 0;) {
      const int64_t row = height_.source(rows, h);
      for (int64_t w = columns.count; w-- > 0;) {
        const int64_t column = width_.source(columns, w);
        Term& term = terms_.emplace_back();
        term.offset = ((slice * source_.height + row) * source_.width + column) * windows_.inner;
        if (has_taps(passes_.fold)) {
          term.label =
              windows_.tap({depth_.tap(slices, d), height_.tap(rows, h), width_.tap(columns, w)});
        } else if (passes_.fold == Fold::kSpread) {
          term.label = 1.0 / (depth_.window_size(slice) * height_.window_size(row) *
                              width_.window_size(column));
        }
        if (prefetches_ && depth_.is_fresh(slices, d) && height_.is_fresh(rows, h) &&
            width_.is_fresh(columns, w) && stencil.fresh_count++ < std::ssize(stencil.fresh)) {
          stencil.fresh[stencil.fresh_count - 1] = term.offset;
        }
      }
    }
  }
  if (stencil.fresh_count > std::ssize(stencil.fresh)) stencil.fresh_count = 0;
}

void PixelPlan::fill(const Sides& sides, Range pixels) const {
  const int64_t inner = windows_.inner;
  const size_t per_row = width_.series_count();
  // A stride that is never taken may be too large to multiply.
  PixelRow row{.inner = inner,
               .source_step = std::min(width_.advance, source_.width) * inner,
               .target_step = std::min(width_.period, width_.size) * inner,
               .prefetches = prefetches_,
               .streams = streams_};
  split_into_runs(pixels, {depth_.size, height_.size, width_.size}, inner, [&](const Run& run) {
    const auto slice = depth_.place_of(run.first.depth), line = height_.place_of(run.first.height);
    const int64_t shift = (run.plane * source_.depth + slice.shift) * source_.height + line.shift;
    row.stencils = {&stencils_[(slice.series * height_.series_count() + line.series) * per_row],
                    per_row};
    row.sides = passes_.advanced(sides, shift * source_.width * inner,
                                 run.offset - run.first.width * inner);
    if (run.pixels == width_.size) return passes_.into_pixels(row);
    fill_part(row, {run.first.width, run.first.width + run.pixels});
  });
  if (streams_) passes_.into_pixels({.inner = inner});
}

void PixelPlan::fill_part(const PixelRow row, Range pixels) const {
  width_.for_each_series(pixels, [&](int64_t first, int64_t repeats) {
    const auto [series, shift] = width_.place_of(first);
    Stencil stencil = row.stencils[series];
    stencil.first = first, stencil.repeats = repeats;
    PixelRow part = row;
    part.stencils = {&stencil, 1};
    part.sides = passes_.advanced(row.sides, shift * row.inner, 0);
    passes_.into_pixels(part);
  });
}

void walk_pixels(const PoolCall& call, const Passes& passes) {
  constexpr int64_t kInnerCache = 1 << 20;
  const Windows& windows = call.windows;
  const int64_t bytes = call.planes * passes.element_bytes;
  const int64_t target =
      is_transposed(passes.fold) ? windows.input_plane() : windows.output_plane();
  const bool is_aligned =
      windows.inner % kStep == 0 && reinterpret_cast<uintptr_t>(call.target) % kCacheLine == 0;
  const bool prefetches = bytes * (windows.input_plane() + windows.output_plane()) > kInnerCache;
  const PixelPlan plan(windows, passes, prefetches,
                       is_aligned && bytes * target > kUsableCache / 2);
  const int64_t pixels = call.planes * target / windows.inner;
  run_ranges(pixels, ceil_div(cost_of(call, passes), pixels),
             [&](Range range) { plan.fill(sides_of(call), range); });
}

}  // namespace tfops::cpu
