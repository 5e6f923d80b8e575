// The min or max along a dimension, and its position, in one pass. Positions are visited from the
// last to the first, and an equal element replaces the best so far. So the first wins a tie, an
// infinity wins where it is alone, and a NaN never does.
#include "common/reducers.h"
#include "cpu/segment/along_walk.h"
#include "cpu/segment/groups.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

template <class T, bool kLargest>
struct Challenger : Visitor {
  using Value = Accumulator<T>;
  static constexpr bool kRunsBackwards = true;
  static constexpr int kRowLanes = kMaxLanes<int64_t>;
  const T* in;
  T* best;
  int64_t* winners;
  int64_t nobody;

  template <class V>
  static TFOPS_INLINE auto wins(V value, V other) {
    if constexpr (kLargest) {
      return value >= other;
    } else {
      return value <= other;
    }
  }

  TFOPS_INLINE void operator()(int64_t element, int64_t cell, One, int64_t position) const {
    const Value value = in[element], other = best[cell];
    const int64_t keeps = int64_t{wins(value, other)} - 1;  // a branch would mispredict
    int64_t unread;  // where a loser writes, which spares it a miss in the table of winners
    const uintptr_t own = reinterpret_cast<uintptr_t>(winners + cell);
    *reinterpret_cast<int64_t*>((reinterpret_cast<uintptr_t>(&unread) & keeps) | (own & ~keeps)) =
        position;
    using Bits = LaneIndex<T>;
    best[cell] = std::bit_cast<T>(static_cast<Bits>((std::bit_cast<Bits>(best[cell]) & keeps) |
                                                    (std::bit_cast<Bits>(in[element]) & ~keeps)));
  }

  TFOPS_INLINE void operator()(int64_t element, int64_t cell, int64_t width,
                               int64_t position) const {
    int64_t column = 0;
    for (; column + kRowLanes <= width; column += kRowLanes) {
      const auto value = load<Value, kRowLanes>(in + element + column);
      const auto other = load<Value, kRowLanes>(best + cell + column);
      const auto won = wins(value, other);
      store<kRowLanes>(best + cell + column, won ? value : other);
      store<kRowLanes>(winners + cell + column,
                       __builtin_convertvector(won, Vector<int64_t, kRowLanes>)
                           ? splat<kRowLanes>(position)
                           : load<int64_t, kRowLanes>(winners + cell + column));
    }
    for (; column < width; ++column) (*this)(element + column, cell + column, One{}, position);
  }

  void start(Range cells) const {
    std::fill_n(best + cells.begin, cells.size(), T(Extremum<T, kLargest>::identity()));
    std::fill_n(winners + cells.begin, cells.size(), nobody);
  }

  void finish(Range cells) const {
    for (int64_t cell = cells.begin; cell < cells.end; ++cell) {
      if (winners[cell] == nobody) best[cell] = T(0);
    }
  }
};

// A whole segment at a time, which stays in the nearest cache, and which threads can share out.
template <class Challenge>
void by_segments(const AlongCall& call, const Groups& groups, const Challenge& shared_challenge) {
  using T = std::remove_pointer_t<decltype(shared_challenge.best)>;
  constexpr int64_t kRowsAhead = 8;
  const int64_t rows_each = 2 + call.length / call.size;
  run_ranges(call.size, kStreamingCost * rows_each * call.width * sizeof(T), [&](Range mine) {
    const Challenge challenge = shared_challenge;
    const int64_t width = call.width, *offsets = groups.offsets.get();
    const uint32_t* order = groups.order.get();
    const auto row_at = [order](int64_t at) { return order ? order[at] : at; };
    for (int64_t segment = mine.end; segment-- > mine.begin;) {
      const Range cells{segment * width, (segment + 1) * width};
      challenge.start(cells);
      for (int64_t at = offsets[segment + 1]; at-- > offsets[segment];) {
        const int64_t ahead = row_at(std::max(at - kRowsAhead, offsets[0]));
        prefetch<T>(reinterpret_cast<uintptr_t>(challenge.in + ahead * width), width);
        challenge(row_at(at) * width, cells.begin, width, row_at(at));
      }
      challenge.finish(cells);
    }
  });
}

// The rows of each segment, where a walk would have one thread, and rows are worth a sort.
std::optional<Groups> groups_if_quicker(const AlongCall& call) {
  constexpr int64_t kWideRow = 16, kLargeSlab = 1 << 18;
  const SegmentIds ids{call.ids, 1, true, call.length, call.size};
  if (call.slabs * call.groups > 1 || call.length * call.width < kLargeSlab) return {};
  if (call.size == 0 || id_bounds(call.ids, call.length).highest >= call.size) return {};
  if (auto groups = group_if_sorted(ids)) return groups;
  if (call.width < kWideRow || !can_sort(ids)) return {};
  return group_by_sorting(SegmentCall{.op = call.op, .ids = ids});
}

template <class T, bool kLargest>
bool extremum(const AlongCall& call, int64_t* winners) {
  const Challenger<T, kLargest> challenge{
      {}, static_cast<const T*>(call.in), static_cast<T*>(call.out), winners, call.length};
  if (const std::optional<Groups> groups = groups_if_quicker(call)) {
    by_segments(call, *groups, challenge);
    return groups->offsets[call.size] - groups->offsets[0] == call.length;
  }
  const int64_t cells = call.slabs * call.size * call.groups * call.width;
  const int64_t cell_bytes = kStreamingCost * (sizeof(T) + sizeof(int64_t));
  run_ranges(cells, cell_bytes, [&](Range mine) { challenge.start(mine); });
  const bool in_range = walk(call, {0, call.length}, challenge);
  run_ranges(cells, cell_bytes, [&](Range mine) { challenge.finish(mine); });
  return in_range;
}

}  // namespace

bool extremum_along(AlongCall call, bool largest, int64_t* winners) {
  bool in_range = true;
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (kIsComplex<T>) {
      fail(call.op, ": src must be real, got ", dtype_name(call.dtype));
    } else {
      in_range = largest ? extremum<T, true>(call, winners) : extremum<T, false>(call, winners);
    }
  });
  return in_range;
}

}  // namespace tfops::cpu::TFOPS_ISA
