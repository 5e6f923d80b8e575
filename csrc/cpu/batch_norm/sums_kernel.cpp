// Two sums for each channel, in one pass: the moments of x, or what a gradient needs. A lane adds
// at most kBlock terms in the accumulator type. Blocks, and then tiles, add in double and in order.
#include "common/batch_norm/math.h"
#include "cpu/batch_norm/kernels.h"
#include "cpu/batch_norm/steps.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

constexpr int64_t kBlock = 64;
// By columns, sums stay in registers for a row from each of a block's bands. Adjacent rows would
// share pages, and reading those out of order defeats the prefetcher.
constexpr int64_t kBands = 4;

enum class Kind { kMoments, kSums, kScaleAndSums };

// The other array is the gradient.
template <class T, Kind kKind>
using ArraysFor = Arrays<T, kKind != Kind::kMoments, kKind == Kind::kScaleAndSums>;

// A formula that adds to `first` and `second`, which are scalars or vectors.
template <Kind kKind, class Lanes>
TFOPS_INLINE auto adding_to(Lanes& first, Lanes& second, Lanes center, Lanes scale) {
  return [=, &first, &second](Lanes x, Lanes grad) TFOPS_INLINE_LAMBDA {
    add_terms<kKind == Kind::kMoments>(x, grad, center, first, second);
    return grad * scale;
  };
}

template <class T, Kind kKind>
class ColumnSums {
 public:
  using Value = Accumulator<T>;
  using Row = ArraysFor<T, kKind>;
  static constexpr bool kMoments = kKind == Kind::kMoments, kScales = kKind == Kind::kScaleAndSums;

  ColumnSums(const ChannelSumsCall& call, const Row& arrays, const Tile& tile,
             const ColumnTile& shape)
      : arrays_(arrays), tile_(tile), shape_(shape) {
    const auto spread = [&](Value* columns, const void* vector) {
      const Value* values = static_cast<const Value*>(vector) + tile.group * call.layout.channels;
      shape.spread(tile, columns, [&](int64_t channel) { return values[channel]; });
    };
    if constexpr (kMoments) {
      shape.spread(tile, channel_pivot_,
                   [&](int64_t channel) { return channel_pivot<T>(call, tile.group, channel); });
    } else {
      spread(center_, call.center);
    }
    if constexpr (kScales) spread(scale_, call.scale);
    std::fill_n(first_total_, shape.width, 0);
    std::fill_n(second_total_, shape.width, 0);
  }

  // Adds to `totals`, which has an element for each channel of the tile.
  void add_to(Totals* totals) {
    for (int64_t row = 0; row < shape_.rows; row += kBlock) {
      add_block(row, std::min(kBlock, shape_.rows - row), shape_.width);
    }
    if (shape_.rest > 0) add_block(shape_.rows, 1, shape_.rest);

    const int64_t inner = tile_.inner.size();
    for (int64_t start = 0; start < shape_.width; start += shape_.period) {
      for (int64_t nth = 0, column = start; nth < tile_.channels.size(); ++nth) {
        Totals total{first_total_[column], second_total_[column]};
        for (const int64_t end = column++ + inner; column < end; ++column) {
          total += {first_total_[column], second_total_[column]};
        }
        totals[nth] += total;
      }
    }
  }

 private:
  [[gnu::noinline]] void add_block(int64_t first_row, int64_t rows, int64_t width) {
    const int64_t start = tile_.start + first_row * shape_.stride;
    if constexpr (kMoments) {
      transform(center_, width, [](auto x) { return as_pivot(x); }, arrays_.x + start);
    }
    std::fill_n(first_, width, 0);
    std::fill_n(second_, width, 0);
    const int64_t band = ceil_div(rows, kBands);
    for (int64_t row = 0; row < band; ++row) {
      add_rows(arrays_.from(start + row * shape_.stride), ceil_div(rows - row, band),
               band * shape_.stride, width);
    }
    constexpr int kLanes = kMaxLanes<double>;
    int64_t column = 0;
    for (; column + kLanes <= width; column += kLanes) keep_block<kLanes>(column, rows);
    for (; column < width; ++column) keep_block<1>(column, rows);
  }

  TFOPS_INLINE void add_rows(const Row arrays, int64_t rows, int64_t stride, int64_t width) {
    int64_t column = 0;
    for (; column + kStep <= width; column += kStep) {
      Step<Value> first, second, center, scale = {};
      load_step<Value>(first, first_ + column);
      load_step<Value>(second, second_ + column);
      load_step<Value>(center, center_ + column);
      if constexpr (kScales) load_step<Value>(scale, scale_ + column);
      for (int64_t row = 0; row < rows; ++row) {
        arrays.apply_to_step(row * stride + column, [&](int nth) TFOPS_INLINE_LAMBDA {
          return adding_to<kKind>(first[nth], second[nth], center[nth], scale[nth]);
        });
      }
      store_step(first_ + column, first);
      store_step(second_ + column, second);
    }
    for (; column < width; ++column) {
      const auto formula = adding_to<kKind>(first_[column], second_[column], center_[column],
                                            kScales ? scale_[column] : 0);
      for (int64_t row = 0; row < rows; ++row)
        arrays.template apply_at<1>(row * stride + column, formula);
    }
  }

  template <int kLanes>
  TFOPS_INLINE void keep_block(int64_t column, int64_t rows) {
    const auto at = [column](const auto* array)
                        TFOPS_INLINE_LAMBDA { return load<double, kLanes>(array + column); };
    TotalsOf<Vector<double, kLanes>> block{at(first_), at(second_)};
    if constexpr (kMoments) block = shifted(block, rows, at(center_) - at(channel_pivot_));
    store<kLanes>(first_total_ + column, at(first_total_) + block.first);
    store<kLanes>(second_total_ + column, at(second_total_) + block.second);
  }

  // The padding keeps the arrays from sharing cache sets.
  static constexpr int64_t kSize = kMaxColumns + 3 * kStep;
  alignas(kCacheLine) Value first_[kSize], second_[kSize], center_[kSize], scale_[kSize],
      channel_pivot_[kSize];
  alignas(kCacheLine) double first_total_[kSize], second_total_[kSize];
  const Row arrays_;
  const Tile& tile_;
  const ColumnTile shape_;
};

// The first sum alone, as for the gradient of a bias. That is bound by the caches, and twice as
// fast without the second. The tile is at least a step wide.
template <class T, class Value = Accumulator<T>>
void total_columns(const T* x, const ColumnTile& shape, int64_t inner, Totals* totals) {
  constexpr int kLanes = kMaxLanes<Value>;
  constexpr int64_t kRowsAtOnce = 8;
  alignas(kCacheLine) Value block[kMaxColumns];
  alignas(kCacheLine) double sums[kMaxColumns];
  const int64_t width = shape.width, stride = shape.stride;
  std::fill_n(sums, width, 0);
  for (int64_t column = 0; column < shape.rest; ++column) {
    sums[column] = Value(x[shape.rows * stride + column]);
  }
  for (int64_t first = 0; first < shape.rows; first += kBlock) {
    std::fill_n(block, width, 0);
    const int64_t end = std::min(first + kBlock, shape.rows);
    const auto add = [&]<int kRows>(const T* rows) TFOPS_INLINE_LAMBDA {
      fill_row<RowShape<kLanes, 0>>(block, width, [&](int64_t column) TFOPS_INLINE_LAMBDA {
        auto sum = load<Value, kLanes>(block + column);
        TFOPS_UNROLL
        for (int row = 0; row < kRows; ++row) {
          __builtin_prefetch(rows + (row + kRowsAtOnce) * stride + column);
          sum += load<Value, kLanes>(rows + row * stride + column);
        }
        return sum;
      });
    };
    int64_t row = first;
    for (; row + kRowsAtOnce <= end; row += kRowsAtOnce) {
      add.template operator()<kRowsAtOnce>(x + row * stride);
    }
    for (; row < end; ++row) add.template operator()<1>(x + row * stride);
    transform(sums, width, std::plus{}, sums, block);
  }
  for (int64_t start = 0; start < width; start += shape.period) {
    if (inner == 1) {
      for (int64_t nth = 0; nth < shape.period; ++nth) totals[nth].first += sums[start + nth];
      continue;
    }
    for (int64_t nth = 0, column = start; column < start + shape.period; ++nth) {
      for (const int64_t end = column + inner; column < end; ++column) {
        totals[nth].first += sums[column];
      }
    }
  }
}

// The mean of a step, since a single outlier would be too poor a pivot for so long a block.
template <class T, class Value = Accumulator<T>>
TFOPS_INLINE Value run_pivot(const T* x, int64_t count) {
  constexpr int kLanes = kMaxLanes<Value>;
  if (count < kStep) return as_pivot<Value>(*x);
  Step<Value> step;
  load_step<Value>(step, x);
  TFOPS_UNROLL
  for (auto& vector : step) vector /= kStep;
  return as_pivot(fold_lanes<Value, kLanes>(step, std::plus{}));
}

template <class T, Kind kKind, class Value = Accumulator<T>>
TFOPS_INLINE Totals sum_block(const ArraysFor<T, kKind> run, int64_t count, Value center,
                              Value scale) {
  constexpr int kLanes = kMaxLanes<Value>;
  Step<Value> firsts = {}, seconds = {};
  int64_t index = run.apply_to_steps(count, [&](int nth) TFOPS_INLINE_LAMBDA {
    return adding_to<kKind>(firsts[nth], seconds[nth], splat<kLanes>(center), splat<kLanes>(scale));
  });
  Value first = 0, second = 0;
  for (; index < count; ++index)
    run.template apply_at<1>(index, adding_to<kKind>(first, second, center, scale));
  return {first + fold_lanes<Value, kLanes>(firsts, std::plus{}),
          second + fold_lanes<Value, kLanes>(seconds, std::plus{})};
}

template <class T, Kind kKind>
void sum_runs(const ChannelSumsCall call, const ArraysFor<T, kKind> arrays, const Tile tile,
              Totals* totals) {
  using Value = Accumulator<T>;
  const ChannelLayout& layout = call.layout;
  for (int64_t row = 0; row < tile.rows.size(); ++row) {
    for (int64_t nth = 0; nth < tile.channels.size(); ++nth) {
      const int64_t channel = tile.channels.begin + nth;
      const int64_t start = tile.start + row * layout.width() + nth * layout.inner;
      for (int64_t done = 0; done < tile.inner.size(); done += kBlock * kStep) {
        const int64_t count = std::min(kBlock * kStep, tile.inner.size() - done);
        const auto run = arrays.from(start + done);
        if constexpr (kKind == Kind::kMoments) {
          const Value pivot = run_pivot(run.x, count);
          totals[nth] += shifted(sum_block<T, kKind>(run, count, pivot, Value{}), count,
                                 pivot - channel_pivot<T>(call, tile.group, channel));
        } else if (kKind == Kind::kSums && call.is_total) {  // so the compiler drops the second
          totals[nth].first += sum_block<T, kKind>(run, count, Value{}, Value{}).first;
        } else {
          const int64_t index = tile.group * layout.channels + channel;
          totals[nth] +=
              sum_block<T, kKind>(run, count, static_cast<const Value*>(call.center)[index],
                                  element_or<Value>(call.scale, index, 1));
        }
      }
    }
  }
}

template <class T, Kind kKind>
void sum_tile(const ChannelSumsCall& call, const Tiles& tiles, const Tile& tile, Totals* totals) {
  const ArraysFor<T, kKind> arrays{static_cast<const T*>(call.x), static_cast<const T*>(call.grad),
                                   call.scaled ? output_for<T>(call.scaled, tiles) : Output<T>{},
                                   tiles.lookahead(sizeof(T))};
  if (tiles.walk() == Walk::kByRuns) {
    sum_runs<T, kKind>(call, arrays, tile, totals);
  } else {
    const ColumnTile shape(call.layout, tile, tiles.joined_rows());
    if (kKind == Kind::kSums && call.is_total && shape.width >= kStep) {
      return total_columns(arrays.x + tile.start, shape, tile.inner.size(), totals);
    }
    ColumnSums<T, kKind>(call, arrays, tile, shape).add_to(totals);
  }
  arrays.out.finish();
}

template <class T>
void sums(const ChannelSumsCall& call) {
  const ChannelLayout& layout = call.layout;
  const Tiles tiles = Tiles::for_sums(layout, (1 + !!call.grad + !!call.scaled) * sizeof(T));
  const auto add_tile = call.scaled ? sum_tile<T, Kind::kScaleAndSums>
                        : call.grad ? sum_tile<T, Kind::kSums>
                                    : sum_tile<T, Kind::kMoments>;
  const int64_t channels = layout.all_channels();
  const Scratch<Totals> parts(tiles.parts() * channels);
  tiles.run(Order::kForwards, [&](const Tile& tile) {
    Totals* totals =
        &parts[tile.part * channels + tile.group * layout.channels + tile.channels.begin];
    std::fill_n(totals, tile.channels.size(), Totals{});
    add_tile(call, tiles, tile, totals);
  });

  run_ranges(channels, tiles.parts() * sizeof(Totals), [&](Range range) {
    for (int64_t part = 1; part < tiles.parts(); ++part) {
      for (int64_t index = range.begin; index < range.end; ++index) {
        parts[index] += parts[part * channels + index];
      }
    }
    for (int64_t index = range.begin; index < range.end; ++index) {
      if (call.is_total) {
        static_cast<Accumulator<T>*>(call.first)[index] = parts[index].first;
      } else {
        write_totals<T>(call, index / layout.channels, index % layout.channels, parts[index]);
      }
    }
  });
}

}  // namespace

void channel_sums(const ChannelSumsCall& call) {
  visit_float_dtype(call, [&]<class T>() { sums<T>(call); });
}

}  // namespace tfops::cpu::TFOPS_ISA
