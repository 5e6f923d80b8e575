// The loops that the batch norm kernels share.
#pragma once

#include "cpu/batch_norm/output.h"

namespace tfops::cpu::TFOPS_ISA {

// The arrays that a loop moves through together.
template <class T, bool kHasOther, bool kHasOutput>
struct Arrays {
  using Value = Accumulator<T>;
  static constexpr int kLanes = kMaxLanes<Value>;

  const T *x, *other;
  Output<T> out;
  int64_t ahead;  // how far to prefetch; the processor itself stops at the end of each page

  TFOPS_INLINE Arrays from(int64_t start) const {
    return {x + start, other + start * kHasOther, out.from(start * kHasOutput), ahead};
  }

  // `formula` takes the values of x and other, and returns the output's.
  template <int kCount, class Formula>
  TFOPS_INLINE auto evaluate(int64_t index, const Formula& formula) const {
    Vector<Value, kCount> second{};
    if constexpr (kHasOther) second = load<Value, kCount>(other + index);
    return formula(load<Value, kCount>(x + index), second);
  }

  template <int kCount, class Formula>
  TFOPS_INLINE void apply_at(int64_t index, const Formula& formula) const {
    const auto value = evaluate<kCount>(index, formula);
    if constexpr (kHasOutput) store<kCount>(out.data + index, value);
  }

  // Applies formula_for(nth) to the nth vector of one step.
  template <class FormulaFor>
  TFOPS_INLINE void apply_to_step(int64_t index, const FormulaFor& formula_for) const {
    prefetch_step(x + index, ahead);
    if constexpr (kHasOther) prefetch_step(other + index, ahead);
    Step<Value> step;
    TFOPS_UNROLL
    for (int nth = 0; nth < kStep / kLanes; ++nth) {
      step[nth] = evaluate<kLanes>(index + nth * kLanes, formula_for(nth));
    }
    if constexpr (kHasOutput) out.write(index, step, ahead);
  }

  // Does so for each whole step below `count`, and returns where those end.
  template <class FormulaFor>
  TFOPS_INLINE int64_t apply_to_steps(int64_t count, const FormulaFor& formula_for) const {
    int64_t index = 0;
    for (; index + kStep <= count; index += kStep) apply_to_step(index, formula_for);
    return index;
  }
};

template <class Value, class T>
TFOPS_INLINE void load_step(Step<Value>& step, const T* source) {
  constexpr int kLanes = kMaxLanes<Value>;
  TFOPS_UNROLL
  for (int nth = 0; nth < kStep / kLanes; ++nth)
    step[nth] = load<Value, kLanes>(source + nth * kLanes);
}

// A tile walked by columns: `rows` rows of `width`, then one of `rest` if joining left some over.
struct ColumnTile {
  int64_t period;  // the width before joining
  int64_t width, stride, rows, rest;

  ColumnTile(const ChannelLayout& layout, const Tile& tile, int64_t joined_rows)
      : period(tile.channels.size() * layout.inner),
        width(joined_rows * period),
        stride(joined_rows * layout.width()),
        rows(tile.rows.size() / joined_rows),
        rest(tile.rows.size() % joined_rows * period) {}

  // Gives each column the value_of its channel.
  template <class Value, class ValueOf>
  TFOPS_INLINE void spread(const Tile& tile, Value* columns, const ValueOf& value_of) const {
    const int64_t inner = tile.inner.size();
    for (int64_t index = 0; index < tile.channels.size(); ++index) {
      const Value value = value_of(tile.channels.begin + index);
      if (inner == 1) {
        columns[index] = value;
      } else {
        std::fill_n(columns + index * inner, inner, value);
      }
    }
    for (int64_t done = period; done < width; done *= 2) {
      std::copy_n(columns, std::min(done, width - done), columns + done);
    }
  }
};

}  // namespace tfops::cpu::TFOPS_ISA
