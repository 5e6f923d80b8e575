// Terms describe what each row contributes, as a formula of matrices that are indexed either by
// the row or by its segment. The walks in scatter.h, grouped.h and map_rows.h take any Terms.
#pragma once

#include <tuple>

#include "common/segment/math.h"
#include "cpu/memory.h"
#include "cpu/segment/ids.h"
#include "cpu/simd.h"

namespace tfops::cpu::TFOPS_ISA {

enum class Index { kRow, kSegment };

template <class T, Index kIndex>
struct Operand {
  const T* data;
  int64_t stride;

  Operand(const T* data, int64_t stride) : data(data), stride(stride) {}
  explicit Operand(Matrix matrix) : Operand(static_cast<const T*>(matrix.data), matrix.stride) {}

  TFOPS_INLINE const T* at(int64_t row, int64_t segment) const {
    return data + (kIndex == Index::kRow ? row : segment) * stride;
  }

  template <Index kWanted>
  TFOPS_INLINE void prefetch_if(uint64_t index, int64_t column, auto count) const {
    if constexpr (kWanted == kIndex) {
      const uint64_t offset = (index * stride + column) * sizeof(T);
      prefetch<T>(reinterpret_cast<uintptr_t>(data) + offset, count);
    }
  }
};

template <class T>
using ByRow = Operand<T, Index::kRow>;
template <class T>
using BySegment = Operand<T, Index::kSegment>;

// Inner loops work on a local copy, which no store can alias, so that it stays in registers.
template <class Formula, class... Operands>
class Terms {
 public:
  static constexpr bool kGathers = false;  // whether adjacent rows lie far apart
  static constexpr int kTables = sizeof...(Operands);

  Terms(Formula, Operands... operands) : operands_(operands...) {}

  // Returns a function from a column to the kLanes terms that start there.
  template <class Value, int kLanes>
  TFOPS_INLINE auto of_row(int64_t row, int64_t segment) const {
    return of_row<Value, kLanes>(row, segment, std::index_sequence_for<Operands...>{});
  }

  template <Index kIndex>
  TFOPS_INLINE void prefetch(uint64_t index, int64_t column, auto count) const {
    prefetch<kIndex>(index, column, count, std::index_sequence_for<Operands...>{});
  }

 private:
  template <class Value, int kLanes, size_t... kEach>
  TFOPS_INLINE auto of_row(int64_t row, int64_t segment, std::index_sequence<kEach...>) const {
    return [... rows = std::get<kEach>(operands_).at(row, segment)](int64_t column)
               TFOPS_INLINE_LAMBDA { return Formula{}(load<Value, kLanes>(rows + column)...); };
  }

  template <Index kIndex, size_t... kEach>
  TFOPS_INLINE void prefetch(uint64_t index, int64_t column, auto count,
                             std::index_sequence<kEach...>) const {
    (std::get<kEach>(operands_).template prefetch_if<kIndex>(index, column, count), ...);
  }

  std::tuple<Operands...> operands_;
};

// As visit_row_shape. Each shape is a loop to compile, so the rarely used integers get few.
template <class Value, class Visit>
TFOPS_INLINE auto visit_tuned_shape(int64_t width, const Visit& visit) {
  if constexpr (kIsInteger<Value>) {
    constexpr int kLanes = kMaxLanes<Value>;
    if (width == 1) return visit(RowShape<1, 1>{});
    if (width < kLanes) return visit(RowShape<1, 0>{});
    return width <= 2 * kLanes ? visit(RowShape<kLanes, 2>{}) : visit(RowShape<kLanes, 0>{});
  } else {
    return visit_row_shape<Value>(width, visit);
  }
}

// Where the totals of a reduction go.
template <class Value>
struct Sink {
  // If not null, totals are left here, a row per segment.
  Value* table;
  // If not empty, is given every segment's final totals once, while they are still in cache.
  std::function<void(Range segments, Value* totals)> finish;
};

template <class Reducer, class Value = typename Reducer::Value>
void merge_into(Value* totals, const Value* more, int64_t count) {
  transform(totals, count, [](auto a, auto b) { return Reducer::combine(a, b); }, totals, more);
}

// How many rows ahead to prefetch, to cover the latency of memory.
template <class Shape>
constexpr int64_t kRowsAhead = Shape::kVectors == 0 ? 16
                               : Shape::kLanes > 2  ? 32
                                                    : 64;

// For an array that is read in order, and has reached `index`.
template <class T>
TFOPS_INLINE void prefetch_ahead(const T* array, int64_t index) {
  prefetch<T>(reinterpret_cast<uintptr_t>(array + index) + 8 * kCacheLine, 1);
}

}  // namespace tfops::cpu::TFOPS_ISA
