// A per-channel affine map: normalisation, and every gradient that has the shape of x.
#include "common/batch_norm/math.h"
#include "cpu/batch_norm/kernels.h"
#include "cpu/batch_norm/steps.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

// An affine map, on scalars or vectors.
template <bool kHasOther, class Lanes>
TFOPS_INLINE auto along(Lanes center, Lanes slope, Lanes offset, Lanes weight) {
  return [=](Lanes x, Lanes other) TFOPS_INLINE_LAMBDA {
    return Coefficients<Lanes>{center, slope, offset, weight}.template apply<kHasOther>(x, other);
  };
}

template <class T, bool kHasOther, class Value = Accumulator<T>>
void map_columns(const Arrays<T, kHasOther, true> arrays, const Coefficients<Value>* maps,
                 const Tile& tile, const ColumnTile shape) {
  using Affine = Coefficients<Value>;
  alignas(kCacheLine) Value center[kMaxColumns], slope[kMaxColumns], offset[kMaxColumns],
      weight[kMaxColumns];
  const auto spread = [&](Value* columns, Value Affine::* member) {
    shape.spread(tile, columns, [&](int64_t channel) { return maps[channel].*member; });
  };
  spread(center, &Affine::center);
  spread(slope, &Affine::slope);
  spread(offset, &Affine::offset);
  if constexpr (kHasOther) spread(weight, &Affine::weight);

  // In the cache, two rows that share their coefficients go faster. Streaming goes slower.
  const int64_t band = arrays.out.streams ? shape.rows : ceil_div(shape.rows, 2);
  for (int64_t index = 0; index < band + (shape.rest > 0); ++index) {
    const bool is_rest = index == band, has_partner = !is_rest && index + band < shape.rows;
    const auto row = arrays.from(tile.start + (is_rest ? shape.rows : index) * shape.stride);
    const int64_t width = is_rest ? shape.rest : shape.width, partner = band * shape.stride;
    int64_t column = 0;
    for (; column + kStep <= width; column += kStep) {
      Step<Value> centers, slopes, offsets, weights = {};
      load_step<Value>(centers, center + column);
      load_step<Value>(slopes, slope + column);
      load_step<Value>(offsets, offset + column);
      if constexpr (kHasOther) load_step<Value>(weights, weight + column);
      const auto formula_for = [&](int nth) TFOPS_INLINE_LAMBDA {
        return along<kHasOther>(centers[nth], slopes[nth], offsets[nth], weights[nth]);
      };
      row.apply_to_step(column, formula_for);
      if (has_partner) row.apply_to_step(column + partner, formula_for);
    }
    for (; column < width; ++column) {
      const auto formula = along<kHasOther>(center[column], slope[column], offset[column],
                                            kHasOther ? weight[column] : 0);
      row.template apply_at<1>(column, formula);
      if (has_partner) row.template apply_at<1>(column + partner, formula);
      asm volatile("");  // vectorising this tail would only make code
    }
  }
}

// The last vector of a run overlaps the one before it, instead of leaving a scalar tail.
template <class T, bool kHasOther, class Value = Accumulator<T>>
void map_runs(const Arrays<T, kHasOther, true> arrays, const Coefficients<Value>* maps,
              const Tile tile, const ChannelLayout layout) {
  constexpr int kLanes = kMaxLanes<Value>;
  const int64_t count = tile.inner.size();
  for (int64_t row = 0; row < tile.rows.size(); ++row) {
    for (int64_t nth = 0; nth < tile.channels.size(); ++nth) {
      const auto run = arrays.from(tile.start + row * layout.width() + nth * layout.inner);
      const Coefficients<Value> affine = maps[tile.channels.begin + nth];
      const auto scalar =
          along<kHasOther>(affine.center, affine.slope, affine.offset, affine.weight);
      const auto formula =
          along<kHasOther>(splat<kLanes>(affine.center), splat<kLanes>(affine.slope),
                           splat<kLanes>(affine.offset), splat<kLanes>(affine.weight));
      int64_t index = run.apply_to_steps(count, [&](int) TFOPS_INLINE_LAMBDA { return formula; });
      for (; index < count && count < kLanes; ++index) run.template apply_at<1>(index, scalar);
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
  const Scratch<Coefficients<Value>> maps(layout.all_channels());
  run_ranges(layout.all_channels(), 2 * sizeof(maps[0]), [&](Range range) {
    for (int64_t index = range.begin; index < range.end; ++index) {
      maps[index] = coefficients_of<Value>(call, index);
    }
  });

  const Tiles tiles = Tiles::for_map(layout, (2 + kHasOther) * sizeof(T));
  const Arrays<T, kHasOther, true> arrays{
      static_cast<const T*>(call.x), static_cast<const T*>(call.other),
      output_for<T>(call.out, tiles), tiles.lookahead(sizeof(T))};
  // Whatever made or summed x went forwards, so its end is the part that is still in the cache.
  tiles.run(Order::kBackwards, [&](const Tile& tile) {
    const Coefficients<Value>* of_group = maps.get() + tile.group * layout.channels;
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
