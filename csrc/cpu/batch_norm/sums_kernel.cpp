// Two sums for each channel, in one pass: the moments of x, or what a gradient needs. A lane adds
// at most kBlock terms in the accumulator type. Blocks, and then tiles, add in double and in order.
#include "common/batch_norm_math.h"
#include "cpu/batch_norm/kernels.h"
#include "cpu/batch_norm/steps.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

constexpr int64_t kBlock = 64;

enum class Kind { kMoments, kSums, kScaleAndSums };

template <class T, Kind kKind>
struct Arrays {
  using Value = Accumulator<T>;
  static constexpr bool kMoments = kKind == Kind::kMoments, kScales = kKind == Kind::kScaleAndSums;
  const T *x, *grad;
  Output<T> scaled;

  TFOPS_INLINE Arrays from(int64_t start) const {
    return {x + start, kMoments ? nullptr : grad + start, scaled.from(kScales ? start : 0)};
  }

  TFOPS_INLINE void prefetch(int64_t index) const {
    prefetch_step(x + index);
    if constexpr (!kMoments) prefetch_step(grad + index);
    if constexpr (kScales) scaled.prefetch(index);
  }

  template <int kLanes, class Lanes = Vector<Value, kLanes>>
  TFOPS_INLINE void add(int64_t index, Lanes center, Lanes scale, Lanes& first,
                        Lanes& second) const {
    Lanes weight{};
    if constexpr (!kMoments) weight = load<Value, kLanes>(grad + index);
    add_terms<kMoments>(load<Value, kLanes>(x + index), weight, center, first, second);
    if constexpr (kScales) scaled.template write<kLanes>(index, weight * scale);
  }
};

template <class T, Kind kKind>
class ColumnSums {
 public:
  using Value = Accumulator<T>;
  using Row = Arrays<T, kKind>;

  ColumnSums(const ChannelSumsCall& call, const Row& arrays, const Tile& tile,
             const ColumnTile& shape)
      : arrays_(arrays), tile_(tile), shape_(shape) {
    const auto spread = [&](Value* columns, const void* vector) {
      const Value* values = static_cast<const Value*>(vector) + tile.group * call.layout.channels;
      shape.spread(tile, columns, [&](int64_t channel) { return values[channel]; });
    };
    if constexpr (Row::kMoments) {
      shape.spread(tile, channel_pivot_,
                   [&](int64_t channel) { return channel_pivot<T>(call, tile.group, channel); });
    } else {
      spread(center_, call.center);
    }
    if constexpr (Row::kScales) spread(scale_, call.scale);
    std::fill_n(totals_, shape.width, Totals{});
  }

  // Adds to `totals`, which has an element for each channel of the tile.
  void add_to(Totals* totals) {
    for (int64_t row = 0; row < shape_.rows; row += kBlock) {
      add_block(row, std::min(kBlock, shape_.rows - row), shape_.width);
    }
    if (shape_.rest > 0) add_block(shape_.rows, 1, shape_.rest);

    for (int64_t column = shape_.width; column-- > shape_.period;) {
      totals_[column - shape_.period] += totals_[column];
    }
    const Totals* column = totals_;
    for (int64_t nth = 0; nth < tile_.channels.size(); ++nth) {
      Totals total{};
      for (int64_t index = 0; index < tile_.inner.size(); ++index) total += *column++;
      totals[nth] += total;
    }
  }

 private:
  [[gnu::noinline]] void add_block(int64_t first_row, int64_t rows, int64_t width) {
    const int64_t start = tile_.start + first_row * shape_.stride;
    if constexpr (Row::kMoments) {
      transform(center_, width, [](auto x) { return as_pivot(x); }, arrays_.x + start);
    }
    std::fill_n(first_, width, 0);
    std::fill_n(second_, width, 0);
    for (int64_t index = 0; index < rows; ++index) {
      const Row row = arrays_.from(start + index * shape_.stride);
      for_each_vector<Value>(width, row, [&]<int kLanes>(int64_t column) TFOPS_INLINE_LAMBDA {
        auto first = load<Value, kLanes>(first_ + column);
        auto second = load<Value, kLanes>(second_ + column);
        Vector<Value, kLanes> scale{};
        if constexpr (Row::kScales) scale = load<Value, kLanes>(scale_ + column);
        row.template add<kLanes>(column, load<Value, kLanes>(center_ + column), scale, first,
                                 second);
        store<kLanes>(first_ + column, first);
        store<kLanes>(second_ + column, second);
      });
    }
    for (int64_t column = 0; column < width; ++column) {
      Totals block{first_[column], second_[column]};
      if constexpr (Row::kMoments) {
        block = shifted(block, rows, double{center_[column]} - channel_pivot_[column]);
      }
      totals_[column] += block;
    }
  }

  // The padding keeps the arrays from sharing cache sets.
  static constexpr int64_t kSize = kMaxColumns + 3 * kStep;
  alignas(kCacheLine) Value first_[kSize], second_[kSize], center_[kSize], scale_[kSize],
      channel_pivot_[kSize];
  Totals totals_[kMaxColumns];
  const Row arrays_;
  const Tile& tile_;
  const ColumnTile shape_;
};

// Adds kStep lanes by halves, which is the same order for any size of vector.
template <class Value, int kLanes, int kCount>
TFOPS_INLINE Value sum_of_lanes(const Vector<Value, kLanes> (&vectors)[kCount]) {
  if constexpr (kCount > 1) {
    Vector<Value, kLanes> halved[kCount / 2];
    TFOPS_UNROLL
    for (int nth = 0; nth < kCount / 2; ++nth)
      halved[nth] = vectors[nth] + vectors[nth + kCount / 2];
    return sum_of_lanes<Value, kLanes>(halved);
  } else if constexpr (kLanes > 1) {
    Vector<Value, kLanes / 2> halves[2];
    std::memcpy(halves, vectors, sizeof(halves));
    return sum_of_lanes<Value, kLanes / 2>(halves);
  } else {
    return vectors[0];
  }
}

// The mean of a step, since a single outlier would be too poor a pivot for so long a block.
template <class T, class Value = Accumulator<T>>
TFOPS_INLINE Value run_pivot(const T* x, int64_t count) {
  constexpr int kLanes = kMaxLanes<Value>;
  if (count < kStep) return as_pivot<Value>(*x);
  Vector<Value, kLanes> step[kStep / kLanes];
  TFOPS_UNROLL
  for (int nth = 0; nth < kStep / kLanes; ++nth) {
    step[nth] = load<Value, kLanes>(x + nth * kLanes) / kStep;
  }
  return as_pivot(sum_of_lanes<Value, kLanes>(step));
}

template <class T, Kind kKind, class Value = Accumulator<T>>
TFOPS_INLINE Totals sum_block(const Arrays<T, kKind> run, int64_t count, Value center,
                              Value scale) {
  constexpr int kLanes = kMaxLanes<Value>;
  Vector<Value, kLanes> firsts[kStep / kLanes] = {}, seconds[kStep / kLanes] = {};
  int64_t index = for_whole_steps<kLanes>(count, run, [&](int64_t at, int nth) TFOPS_INLINE_LAMBDA {
    run.template add<kLanes>(at, splat<kLanes>(center), splat<kLanes>(scale), firsts[nth],
                             seconds[nth]);
  });
  Value first = 0, second = 0;
  for (; index < count; ++index) run.template add<1>(index, center, scale, first, second);
  return {first + sum_of_lanes<Value, kLanes>(firsts),
          second + sum_of_lanes<Value, kLanes>(seconds)};
}

template <class T, Kind kKind>
void sum_runs(const ChannelSumsCall call, const Arrays<T, kKind> arrays, const Tile tile,
              Totals* totals) {
  using Value = Accumulator<T>;
  using Run = Arrays<T, kKind>;
  const ChannelLayout& layout = call.layout;
  for (int64_t row = 0; row < tile.rows.size(); ++row) {
    for (int64_t nth = 0; nth < tile.channels.size(); ++nth) {
      const int64_t channel = tile.channels.begin + nth;
      const int64_t start = tile.start + row * layout.width() + nth * layout.inner;
      for (int64_t done = 0; done < tile.inner.size(); done += kBlock * kStep) {
        const int64_t count = std::min(kBlock * kStep, tile.inner.size() - done);
        const Run run = arrays.from(start + done);
        if constexpr (Run::kMoments) {
          const Value pivot = run_pivot(run.x, count);
          totals[nth] += shifted(sum_block(run, count, pivot, Value{}), count,
                                 pivot - channel_pivot<T>(call, tile.group, channel));
        } else {
          const int64_t index = tile.group * layout.channels + channel;
          totals[nth] += sum_block(run, count, static_cast<const Value*>(call.center)[index],
                                   element_or<Value>(call.scale, index, 1));
        }
      }
    }
  }
}

template <class T, Kind kKind>
void sum_tile(const ChannelSumsCall& call, const Tiles& tiles, Walk walk, const Tile& tile,
              Totals* totals) {
  const Arrays<T, kKind> arrays{static_cast<const T*>(call.x), static_cast<const T*>(call.grad),
                                call.scaled ? output_for<T>(call.scaled, tiles) : Output<T>{}};
  if (walk == Walk::kByRuns) {
    sum_runs(call, arrays, tile, totals);
  } else {
    const ColumnTile shape(call.layout, tile, tiles.joined_rows());
    ColumnSums<T, kKind>(call, arrays, tile, shape).add_to(totals);
  }
  arrays.scaled.finish();
}

template <class T>
void sums(const ChannelSumsCall& call) {
  const ChannelLayout& layout = call.layout;
  // A run ends in a sum across lanes, which costs more than the columns of a short one do.
  const bool has_short_runs = layout.inner == 1 || (layout.inner < 8 * kStep && layout.outer >= 8);
  const Walk walk = has_short_runs ? Walk::kByColumns : Walk::kByRuns;
  const Tiles tiles(layout, walk, (1 + !!call.grad + !!call.scaled) * sizeof(T));
  const auto add_tile = call.scaled ? sum_tile<T, Kind::kScaleAndSums>
                        : call.grad ? sum_tile<T, Kind::kSums>
                                    : sum_tile<T, Kind::kMoments>;
  const int64_t channels = layout.all_channels();
  const Scratch<Totals> parts(tiles.parts() * channels);
  tiles.run(Order::kForwards, [&](const Tile& tile) {
    Totals* totals =
        &parts[tile.part * channels + tile.group * layout.channels + tile.channels.begin];
    std::fill_n(totals, tile.channels.size(), Totals{});
    add_tile(call, tiles, walk, tile, totals);
  });

  run_ranges(channels, tiles.parts() * sizeof(Totals), [&](Range range) {
    for (int64_t part = 1; part < tiles.parts(); ++part) {
      for (int64_t index = range.begin; index < range.end; ++index) {
        parts[index] += parts[part * channels + index];
      }
    }
    for (int64_t index = range.begin; index < range.end; ++index) {
      write_totals<T>(call, index / layout.channels, index % layout.channels, parts[index]);
    }
  });
}

}  // namespace

void channel_sums(const ChannelSumsCall& call) {
  visit_float_dtype(call, [&]<class T>() { sums<T>(call); });
}

}  // namespace tfops::cpu::TFOPS_ISA
