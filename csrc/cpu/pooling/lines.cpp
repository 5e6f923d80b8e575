// The walk by lines that passes.h describes. Threads share out the tiles.
#include "cpu/memory.h"
#include "cpu/pooling/line_plan.h"

namespace tfops::cpu {
namespace {

constexpr int kRowsAtOnce = 9;  // many more streams would defeat the prefetcher

// The factors of an Across. Most of the interior is left out, since it is all alike.
class ColumnFactors {
 public:
  ColumnFactors(const LinePlan& plan, const Passes& passes) {
    if (passes.fold != Fold::kAverage && passes.fold != Fold::kSpread) return;
    const Axis& width = plan.windows.width;
    const int64_t length = plan.is_transposed ? plan.line_pixels : plan.tile_pixels;
    const Range interior = interior_of(width);
    const int64_t repeats = plan.windows.inner;
    entry_bytes_ = repeats * passes.value_bytes;
    margin_ = plan.is_transposed ? length : 0;
    interior_ = interior.begin;
    left_out_ = std::max<int64_t>(interior.size() - length, 0);
    const int64_t kept = width.output - left_out_;
    // A short last tile may compute, and then drop, steps of a whole one.
    const int64_t size = (margin_ + kept + length) * repeats + passes.lanes;
    bytes_ = Scratch<char>(size * passes.value_bytes);
    const auto fill = [&]<class Value>(Value* factors) {
      std::fill_n(factors, size, 1);
      for (int64_t entry = 0; entry < kept; ++entry) {
        const Value count = width.inputs_of(entry < interior_ ? entry : entry + left_out_).count;
        std::fill_n(factors + (margin_ + entry) * repeats, repeats,
                    plan.is_transposed ? 1 / count : count);
      }
    };
    passes.value_bytes == sizeof(float) ? fill(reinterpret_cast<float*>(bytes_.get()))
                                        : fill(reinterpret_cast<double*>(bytes_.get()));
  }

  // Valid for the length of a line or a tile. For the transpose, `pixel` may lie in the padding.
  const void* from(int64_t pixel, int64_t skipped) const {
    const int64_t entry = margin_ + pixel - std::clamp<int64_t>(pixel - interior_, 0, left_out_);
    return bytes_.get() + (entry + skipped) * entry_bytes_;
  }

 private:
  int64_t entry_bytes_ = 0, margin_ = 0, interior_ = 0, left_out_ = 0;
  Scratch<char> bytes_;
};

// One thread's walk through some consecutive tiles.
class Walk {
 public:
  Walk(const PoolCall& call, const Passes& passes, const LinePlan& plan,
       const ColumnFactors& factors, char* lines)
      : call_(call), passes_(passes), plan_(plan), factors_(factors), lines_(lines) {}

  void run(Range tiles) {
    int64_t row = tiles.begin / plan_.tiles_per_row * plan_.rows_per_tile;
    int64_t column = tiles.begin % plan_.tiles_per_row;
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      if (index == tiles.begin || plan_.tiles_per_row > 1) start_column(column);
      const Range rows{row, std::min(row + plan_.rows_per_tile, plan_.rows)};
      pass_down(rows);
      pass_across(rows);
      if (++column == plan_.tiles_per_row) column = 0, row = rows.end;
    }
  }

 private:
  // For a row of the tile, and a pixel of its line.
  char* line_at(int64_t row, int64_t pixel) const {
    return lines_ + (row * plan_.line_elements + pixel * plan_.windows.inner) * passes_.value_bytes;
  }
  char* taps_at(int64_t row, int64_t pixel) const {
    return line_at(row + (passes_.fold == Fold::kMaxWithTaps) * plan_.rows_per_tile, pixel);
  }

  void start_column(int64_t column) {
    tile_ = plan_.tile(column);
    const int64_t begin = tile_.source.begin - tile_.origin, end = tile_.source.end - tile_.origin;
    const int64_t inner = plan_.windows.inner, after = (tile_.line_size - end) * inner;
    for (int64_t row = 0; row < plan_.rows_per_tile; ++row) {
      passes_.pad(line_at(row, 0), taps_at(row, 0), begin * inner);
      passes_.pad(line_at(row, end), taps_at(row, end), after + passes_.lanes);
    }
  }

  void pass_down(Range rows) {
    const int64_t depths = plan_.target.depth, heights = plan_.target.height;
    for (int64_t row = rows.begin; row < rows.end;) {
      const int64_t slice = row / heights, top = slice * heights;
      const Range part{row - top, std::min(rows.end - top, heights)};
      const Span slices = depth_.terms_of(slice % depths);
      height_.for_each_series(part, [&](int64_t height, int64_t repeats) {
        fill_lines(slice / depths, slices, height_.terms_of(height), top + height - rows.begin,
                   repeats);
      });
      row += part.size();
    }
  }

  void fill_lines(int64_t plane, Span<int64_t> slices, Span<int64_t> rows, int64_t line,
                  int64_t repeats) {
    const int64_t inner = plan_.windows.inner, row_size = plan_.source.width * inner;
    Term terms[kRowsAtOnce];
    size_t count = 0;
    Sweep sweep{
        .terms = terms,
        .size = tile_.source.size() * inner,
        .repeats = repeats,
        .source_step = repeats > 1 ? height_.advance * row_size : 0,
        .target_step = repeats > 1 ? height_.period * plan_.line_elements : 0,
        .source = call_.source,
        .target = line_at(line, tile_.source.begin - tile_.origin),
        .target_taps = taps_at(line, tile_.source.begin - tile_.origin),
    };
    for (int64_t d = slices.count; d-- > 0;) {
      const int64_t slice = depth_.source(slices, d);
      const int64_t first_row = (plane * plan_.source.depth + slice) * plan_.source.height;
      for (int64_t h = rows.count; h-- > 0;) {
        if (count == kRowsAtOnce) {
          passes_.into_lines(sweep);
          count = 0, sweep.continues = true;
        }
        const int64_t row = height_.source(rows, h);
        Term& term = terms[count++];
        term.offset = (first_row + row) * row_size + tile_.source.begin * inner;
        if (passes_.fold == Fold::kMaxWithTaps) {
          term.label = plan_.windows.tap({slices.tap + d, rows.tap + h, tile_.first_term});
        } else if (plan_.is_transposed) {
          term.label = 1.0 / (depth_.window_size(slice) * height_.window_size(row));
        }
      }
    }
    sweep.terms = {terms, count};
    passes_.into_lines(sweep);
    if (passes_.fold == Fold::kAverage) {
      std::fill_n(row_counts_ + line, repeats, slices.count * rows.count);
    }
  }

  void pass_across(Range rows) const {
    const int64_t inner = plan_.windows.inner;
    const int64_t offset = (rows.begin * plan_.target.width + tile_.target.begin) * inner;
    const int64_t size = rows.size() * tile_.target.size() * inner;
    const int64_t first = tile_.has_optional;  // which only an undilated axis can have
    const auto& steps = plan_.steps;
    passes_.across({
        .steps = steps.data(),
        .step_count =
            std::ranges::lower_bound(steps, size, {}, &AcrossStep::target) - steps.begin(),
        .picks = plan_.picks.data(),
        .lines = line_at(0, first),
        .line_taps = taps_at(0, first),
        .terms = tile_.terms,
        .term_step = plan_.windows.width.dilation * inner,
        .has_optional = tile_.has_optional,
        .factors = factors_.from(plan_.is_transposed ? tile_.origin : tile_.target.begin, first),
        .row_counts = row_counts_,
        .target = static_cast<char*>(call_.target) + offset * passes_.element_bytes,
        .target_taps = call_.target_taps ? call_.target_taps + offset : nullptr,
        .size = size,
    });
  }

  const PoolCall& call_;
  const Passes& passes_;
  const LinePlan& plan_;
  const ColumnFactors& factors_;
  char* const lines_;  // a line for each row of a tile, and then as many lines of taps
  const TargetAxis depth_{plan_.windows.depth, passes_.fold};
  const TargetAxis height_{plan_.windows.height, passes_.fold};
  Tile tile_;
  Number row_counts_[kMaxRowsPerTile] = {};
};

}  // namespace

void walk_lines(const PoolCall& call, const Passes& passes) {
  const LinePlan plan(call, passes);
  const ColumnFactors factors(plan, passes);
  const int64_t tiles = ceil_div(plan.rows, plan.rows_per_tile) * plan.tiles_per_row;
  const int64_t workers = std::min(workers_for(2 * cost_of(call, passes)), tiles);
  const int64_t worker_bytes = plan.rows_per_tile * plan.line_elements * passes.value_bytes *
                               (passes.fold == Fold::kMaxWithTaps ? 2 : 1);
  const Scratch<char> lines(workers * worker_bytes);
  const int64_t parts = workers > 1 ? std::min(16 * workers, tiles) : 1;
  run_tasks(parts, workers, [&](int64_t part, int64_t worker) {
    Walk(call, passes, plan, factors, lines.get() + worker * worker_bytes)
        .run(part_of(tiles, part, parts));
  });
}

}  // namespace tfops::cpu
