// The two passes that plan.h describes.
#pragma once

#include "cpu/memory.h"
#include "cpu/pooling/folds.h"

namespace tfops::cpu::TFOPS_ISA {

template <class T, Fold kFold, bool kPropagatesNans = false>
class LinePasses {
 public:
  static void run(const PoolCall& call) {
    const LinePasses passes(call);
    passes.plan_.run([&](Range rows, int64_t tile, int64_t worker) {
      passes.run_tile(rows, tile, passes.workers_[worker]);
    });
  }

 private:
  using Value = Accumulator<T>;
  static constexpr int kLanes = kMaxLanes<Value>;
  using V = Vector<Value, kLanes>;
  using Pick = LaneIndex<Value>;

  static constexpr bool kHasTaps = kFold == Fold::kMaxWithTaps, kSpreads = kFold == Fold::kSpread;
  static constexpr bool kSums = kFold == Fold::kAverage || kSpreads;
  // Unrolling for the usual counts costs compile time, so only the usual types get it.
  static constexpr bool kUnrolls = std::is_same_v<Value, float> && !kPropagatesNans;
  static constexpr int kRowsAtOnce = 9;  // many more streams would defeat the prefetcher

  struct Row {
    const T* data;
    Value label;
  };

  struct alignas(kCacheLine) Worker {
    Value* lines;  // a line for each row of a tile, and then as many lines of taps
    Tile tile;
    int64_t tile_index;
    Value row_counts[kMaxRowsPerTile];
  };

  explicit LinePasses(const PoolCall& call)
      : call_(call),
        plan_(call, kSpreads, kLanes, sizeof(Value)),
        to_taps_(plan_.rows_per_tile * plan_.line_elements),
        lines_(plan_.workers * to_taps_ * (1 + kHasTaps)),
        workers_(plan_.workers),
        picks_(plan_.picks.size()) {
    if constexpr (kSums) factors_ = ColumnFactors<Value>(plan_);
    std::copy(plan_.picks.begin(), plan_.picks.end(), picks_.get());
    for (int64_t index = 0; index < plan_.workers; ++index) {
      workers_[index].lines = lines_.get() + index * to_taps_ * (1 + kHasTaps);
      workers_[index].tile_index = -1;
    }
  }

  template <int kWidth, int kCount, class Term>
  static TFOPS_INLINE auto combine(int64_t count, const Term& term) {
    return fold<kFold, kPropagatesNans, Value, kWidth, kCount>(count, term);
  }

  template <class Visit>
  static TFOPS_INLINE void visit_count(int64_t count, const Visit& visit) {
    if constexpr (kUnrolls) {
      if (count == 1) return visit.template operator()<1>();
      if (count == 2) return visit.template operator()<2>();
      if (count == 3) return visit.template operator()<3>();
    }
    visit.template operator()<kAnyCount>();
  }

  void run_tile(Range rows, int64_t tile_index, Worker& worker) const {
    if (worker.tile_index != tile_index) start_tile(tile_index, worker);
    const auto [depths, heights, widths] = plan_.target;
    const int64_t slice = rows.begin / heights;
    int64_t plane = slice / depths, depth = slice % depths, height = rows.begin % heights;
    for (int64_t row = 0; row < rows.size(); ++row) {
      worker.row_counts[row] =
          pass_down(plane, depth, height, worker.tile, worker.lines + row * plan_.line_elements);
      if (++height < heights) continue;
      height = 0;
      if (++depth == depths) depth = 0, ++plane;
    }
    visit_count(worker.tile.terms, [&]<int kCount>() {
      plan_.is_wide ? pass_across<true, kCount>(rows, worker)
                    : pass_across<false, kCount>(rows, worker);
    });
  }

  // Pads the lines.
  void start_tile(int64_t index, Worker& worker) const {
    worker.tile_index = index;
    const Tile& tile = worker.tile = plan_.tile(index);
    const int64_t inner = plan_.windows.inner;
    const int64_t begin = (tile.source.begin - tile.origin) * inner;
    const int64_t end = (tile.source.end - tile.origin) * inner;
    for (int64_t row = 0; row < plan_.rows_per_tile * (1 + kHasTaps); ++row) {
      Value* line = worker.lines + row * plan_.line_elements;
      const Value padding = row < plan_.rows_per_tile ? identity<kFold, Value>() : Value(kNoTap);
      std::fill(line, line + begin, padding);
      std::fill(line + end, line + tile.line_size * inner + kLanes, padding);
    }
  }

  // Fills one line, and returns the number of rows that went into it.
  TFOPS_INLINE int64_t pass_down(int64_t plane, int64_t target_depth, int64_t target_height,
                                 const Tile& tile, Value* line) const {
    const auto& [depth, height, width, inner] = plan_.windows;
    const auto slices = kSpreads ? depth.outputs_of(target_depth) : depth.inputs_of(target_depth);
    const auto span = kSpreads ? height.outputs_of(target_height) : height.inputs_of(target_height);
    const int64_t size = tile.source.size() * inner, row_size = plan_.source.width * inner;
    const T* source = static_cast<const T*>(call_.source) + tile.source.begin * inner;
    line += (tile.source.begin - tile.origin) * inner;

    Row rows[kRowsAtOnce];
    int count = 0;
    bool continues = false;
    for (int64_t d = 0; d < slices.count; ++d) {
      const int64_t slice = slices.first + d * depth.dilation;
      const int64_t first_row = (plane * plan_.source.depth + slice) * plan_.source.height;
      for (int64_t h = 0; h < span.count; ++h) {
        if (count == kRowsAtOnce) {
          combine_rows(rows, count, continues, size, line);
          count = 0, continues = true;
        }
        const int64_t row = span.first + h * height.dilation;
        Value label = 0;
        if constexpr (kHasTaps) {
          label = plan_.windows.tap({slices.tap + d, span.tap + h, tile.first_term});
        } else if constexpr (kSpreads) {
          label = 1 / Value(depth.inputs_of(slice).count * height.inputs_of(row).count);
        }
        rows[count++] = {source + (first_row + row) * row_size, label};
      }
    }
    combine_rows(rows, count, continues, size, line);
    return slices.count * span.count;
  }

  // If it `continues`, the line holds the result of earlier rows.
  [[gnu::noinline]] void combine_rows(const Row* rows, int count, bool continues, int64_t size,
                                      Value* line) const {
    if (size >= kLanes) {
      return visit_count(continues ? kAnyCount : count, [&]<int kCount>() TFOPS_INLINE_LAMBDA {
        combine_rows_by<kLanes, kCount>(rows, count, continues, size, line);
      });
    }
    if constexpr (kUnrolls && kLanes > 4) {
      if (size >= 4) return combine_rows_by<4, kAnyCount>(rows, count, continues, size, line);
    }
    if (size > 0) combine_rows_by<1, kAnyCount>(rows, count, continues, size, line);
  }

  template <int kWidth, int kCount>
  TFOPS_INLINE void combine_rows_by(const Row* rows, int count, bool continues, int64_t size,
                                    Value* line) const {
    using Term = Labelled<Vector<Value, kWidth>>;
    Row copies[kCount + 1];  // which stay in registers, since no store can alias them
    repeat<kCount>(0, 0, [&](int index) TFOPS_INLINE_LAMBDA { copies[index] = rows[index]; });
    Value* const taps = line + to_taps_;
    const auto compute = [&](int64_t at) TFOPS_INLINE_LAMBDA {
      const Term result = combine<kWidth, kCount>(count, [&](int64_t index) TFOPS_INLINE_LAMBDA {
        const Row& row = kCount == kAnyCount ? rows[index] : copies[index];
        return Term{load<Value, kWidth>(row.data + at), splat<kWidth>(row.label)};
      });
      if (kCount != kAnyCount || !continues) return result;
      const Term earlier{load<Value, kWidth>(line + at),
                         kHasTaps ? load<Value, kWidth>(taps + at) : result.label};
      return combine<kWidth, 2>(
          2, [&](int64_t index) TFOPS_INLINE_LAMBDA { return index == 0 ? earlier : result; });
    };
    const auto write = [&](int64_t at, Term term) TFOPS_INLINE_LAMBDA {
      store<kWidth>(line + at, term.value);
      if constexpr (kHasTaps) store<kWidth>(taps + at, term.label);
    };
    // The last vector overlaps the one before it, so it must read the line first.
    const int64_t last = size - kWidth;
    const Term tail = compute(last);
    for (int64_t at = 0; at < last; at += kWidth) write(at, compute(at));
    write(last, tail);
  }

  template <bool kWide, int kCount>
  [[gnu::noinline]] void pass_across(Range rows, const Worker& worker) const {
    const Tile tile = worker.tile;
    const int64_t inner = plan_.windows.inner, to_taps = to_taps_;
    const int64_t dilation = plan_.windows.width.dilation, term_step = dilation * inner;
    const int64_t size = tile.target.size() * inner;
    const int64_t offset = (rows.begin * plan_.target.width + tile.target.begin) * inner;
    T* target = static_cast<T*>(call_.target) + offset;
    uint8_t* taps = kHasTaps ? call_.target_taps + offset : nullptr;
    const Value* factors = nullptr;
    if constexpr (kSums) factors = factors_.from(kSpreads ? tile.origin : tile.target.begin);
    const auto factor = [&](int64_t entry) TFOPS_INLINE_LAMBDA {
      return kWide ? splat<kLanes>(factors[entry]) : load<Value, kLanes>(factors + entry);
    };
    // `entry` is the factor that belongs to `first`.
    const auto term = [&](const Value* first, int64_t entry, int64_t index) TFOPS_INLINE_LAMBDA {
      const Value* at = first + index * term_step;
      Labelled<V> found{load<Value, kLanes>(at), {}};
      if constexpr (kHasTaps) found.label = load<Value, kLanes>(at + to_taps) + Value(int(index));
      if constexpr (kSpreads) found.label = factor(entry + index * (kWide ? dilation : term_step));
      return found;
    };
    const int64_t skipped = kSpreads && tile.has_optional;
    const auto all_terms = [&](const Value* first, int64_t entry) TFOPS_INLINE_LAMBDA {
      const auto block = [&](int64_t begin, int64_t count) TFOPS_INLINE_LAMBDA {
        return combine<kLanes, kCount>(count, [&](int64_t index) TFOPS_INLINE_LAMBDA {
          return term(first, entry, begin + index);
        });
      };
      if constexpr (kSums && kCount == kAnyCount) {
        if (tile.terms > kSumBlock) [[unlikely]] {
          Labelled<V> total{};
          for (int64_t done = 0; done < tile.terms; done += kSumBlock) {
            total.value += block(skipped + done, std::min(kSumBlock, tile.terms - done)).value;
          }
          return total;
        }
      }
      return block(skipped, tile.terms);
    };
    const auto optional_term = [&](const Value* first, int64_t entry) TFOPS_INLINE_LAMBDA {
      const auto [value, weight] = term(first, entry, 0);
      return value * weight;
    };

    for (int64_t row = 0; row < rows.size(); ++row) {
      const Value* line = worker.lines + row * plan_.line_elements;
      const Value row_count = worker.row_counts[row];
      if constexpr (kWide) {
        TermCursor cursor(plan_.windows.width, kSpreads);
        for (int64_t pixel = 0; pixel < tile.target.size(); ++pixel, cursor.next()) {
          const Value* first = line + cursor.pixel() * inner;
          const bool adds = skipped && cursor.takes_optional();
          V divisor{};
          if constexpr (kFold == Fold::kAverage) divisor = factor(pixel) * row_count;
          const auto emit = [&](int64_t at) TFOPS_INLINE_LAMBDA {
            auto [value, tap] = all_terms(first + at, cursor.pixel());
            if constexpr (kFold == Fold::kAverage) value /= divisor;
            if constexpr (kSpreads) {
              if (adds) value += optional_term(first + at, cursor.pixel());
            }
            store<kLanes>(target + at, value);
            if constexpr (kHasTaps) store_bytes<kLanes, Value>(taps + at, tap);
          };
          const int64_t last = inner - kLanes;
          for (int64_t at = 0; at < last; at += kLanes) emit(at);
          emit(last);
          target += inner;
          if constexpr (kHasTaps) taps += inner;
        }
      } else {
        // A step writes a whole vector, and later ones overwrite what it had no values for.
        const int64_t room = (rows.size() - row) * size;
        const Pick* picks = picks_.get();
        for (const auto [from, at] : plan_.steps) {
          if (at >= size) break;
          const auto lanes = load<Pick, kLanes>(picks);
          picks += kLanes;
          auto [value, tap] = all_terms(line + from, from);
          value = permute(value, lanes);
          if constexpr (kFold == Fold::kAverage) value /= factor(at) * row_count;
          if constexpr (kSpreads) {
            if (skipped) {
              value += lanes >= kLanes ? permute(optional_term(line + from, from), lanes) : V{};
            }
          }
          if constexpr (kHasTaps) tap = permute(tap, lanes);
          if (at + kLanes <= room) [[likely]] {
            store<kLanes>(target + at, value);
            if constexpr (kHasTaps) store_bytes<kLanes, Value>(taps + at, tap);
          } else {
            store_part(target + at, kHasTaps ? taps + at : nullptr, room - at, value, tap);
          }
        }
        target += size;
        if constexpr (kHasTaps) taps += size;
      }
    }
  }

  [[gnu::noinline]] static void store_part(T* target, uint8_t* taps, int64_t count, V value,
                                           V tap) {
    T values[kLanes];
    store<kLanes>(values, value);
    std::copy_n(values, count, target);
    if constexpr (kHasTaps) {
      for (int lane = 0; lane < count; ++lane) taps[lane] = tap[lane];
    }
  }

  const PoolCall& call_;
  const LinePlan plan_;
  const int64_t to_taps_;  // from a line to its taps
  const Scratch<Value> lines_;
  const Scratch<Worker> workers_;
  const Scratch<Pick> picks_;
  ColumnFactors<Value> factors_;
};

}  // namespace tfops::cpu::TFOPS_ISA
