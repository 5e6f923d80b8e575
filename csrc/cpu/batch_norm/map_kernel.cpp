// A line through each channel: normalisation, and every gradient that has the shape of x.
#include "common/batch_norm_math.h"
#include "cpu/batch_norm/kernels.h"
#include "cpu/batch_norm/steps.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

template <class T, bool kHasOther, class Value = Accumulator<T>>
void map_columns(const Arrays<T, kHasOther, true> arrays, const Coefficients<Value>* lines,
                 const Tile& tile, const ColumnTile shape) {
  using Line = Coefficients<Value>;
  alignas(kCacheLine) Value center[kMaxColumns], slope[kMaxColumns], offset[kMaxColumns],
      weight[kMaxColumns];
  const auto spread = [&](Value* columns, Value Line::* member) {
    shape.spread(tile, columns, [&](int64_t channel) { return lines[channel].*member; });
  };
  spread(center, &Line::center);
  spread(slope, &Line::slope);
  spread(offset, &Line::offset);
  if constexpr (kHasOther) spread(weight, &Line::weight);

  const auto formula = [&]<int kLanes>(int64_t column, auto x, auto other) TFOPS_INLINE_LAMBDA {
    Coefficients<Vector<Value, kLanes>> line{load<Value, kLanes>(center + column),
                                             load<Value, kLanes>(slope + column),
                                             load<Value, kLanes>(offset + column)};
    if constexpr (kHasOther) line.weight = load<Value, kLanes>(weight + column);
    return line.template apply<kHasOther>(x, other);
  };
  for (int64_t index = 0; index < shape.rows + (shape.rest > 0); ++index) {
    const auto row = arrays.from(tile.start + index * shape.stride);
    const int64_t width = index < shape.rows ? shape.width : shape.rest;
    int64_t column = row.apply_to_steps(width, [&](int) TFOPS_INLINE_LAMBDA { return formula; });
    for (; column < width; ++column) {
      row.template apply_at<1>(column, formula);
      asm volatile("");  // vectorising this tail would only make code
    }
  }
}

// The last vector of a run overlaps the one before it, instead of leaving a scalar tail.
template <class T, bool kHasOther, class Value = Accumulator<T>>
void map_runs(const Arrays<T, kHasOther, true> arrays, const Coefficients<Value>* lines,
              const Tile tile, const ChannelLayout layout) {
  constexpr int kLanes = kMaxLanes<Value>;
  const int64_t count = tile.inner.size();
  for (int64_t row = 0; row < tile.rows.size(); ++row) {
    for (int64_t nth = 0; nth < tile.channels.size(); ++nth) {
      const auto run = arrays.from(tile.start + row * layout.width() + nth * layout.inner);
      const Coefficients<Value> line = lines[tile.channels.begin + nth];
      const auto formula = [line]<int kCount>(int64_t, auto x, auto other) TFOPS_INLINE_LAMBDA {
        const Coefficients<Vector<Value, kCount>> wide{
            splat<kCount>(line.center), splat<kCount>(line.slope), splat<kCount>(line.offset),
            splat<kCount>(line.weight)};
        return wide.template apply<kHasOther>(x, other);
      };
      int64_t index = run.apply_to_steps(count, [&](int) TFOPS_INLINE_LAMBDA { return formula; });
      for (; index < count && count < kLanes; ++index) run.template apply_at<1>(index, formula);
      for (; index < count; index += kLanes) {
        run.template apply_at<kLanes>(std::min(index, count - kLanes), formula);
      }
    }
  }
}

template <class T, bool kHasOther>
void map(const ChannelMapCall& call) {
  using Value = Accumulator<T>;
  const ChannelLayout& layout = call.layout;
  const Scratch<Coefficients<Value>> lines(layout.all_channels());
  run_ranges(layout.all_channels(), 2 * sizeof(lines[0]), [&](Range range) {
    for (int64_t index = range.begin; index < range.end; ++index) {
      lines[index] = coefficients_of<Value>(call, index);
    }
  });

  const Tiles tiles = Tiles::for_map(layout, (2 + kHasOther) * sizeof(T));
  const Arrays<T, kHasOther, true> arrays{
      static_cast<const T*>(call.x), static_cast<const T*>(call.other),
      output_for<T>(call.out, tiles), tiles.lookahead(sizeof(T))};
  // Whatever made or summed x went forwards, so its end is the part that is still in the cache.
  tiles.run(Order::kBackwards, [&](const Tile& tile) {
    const Coefficients<Value>* of_group = lines.get() + tile.group * layout.channels;
    if (tiles.walk() == Walk::kByRuns) {
      map_runs(arrays, of_group, tile, layout);
    } else {
      map_columns(arrays, of_group, tile, ColumnTile(layout, tile, tiles.joined_rows()));
    }
    arrays.out.finish();
  });
}

}  // namespace

void channel_map(const ChannelMapCall& call) {
  visit_float_dtype(call,
                    [&]<class T>() { call.other ? map<T, true>(call) : map<T, false>(call); });
}

}  // namespace tfops::cpu::TFOPS_ISA
