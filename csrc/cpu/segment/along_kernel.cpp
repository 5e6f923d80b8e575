// Sums and means along a dimension, their transposes, and what their ids need.
#include <mutex>

#include "common/segment/math.h"
#include "cpu/memory.h"
#include "cpu/segment/along_walk.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

constexpr auto kPlus = [](auto first, auto second) TFOPS_INLINE_LAMBDA { return first + second; };

template <class T>
struct Adder : Visitor {
  const T* in;
  Accumulator<T>* totals;

  TFOPS_INLINE void operator()(int64_t element, int64_t cell, int64_t width, int64_t) const {
    transform(totals + cell, width, kPlus, totals + cell, in + element);
  }
  TFOPS_INLINE void operator()(int64_t element, int64_t cell, One, int64_t) const {
    totals[cell] += static_cast<Accumulator<T>>(in[element]);
  }
};

struct Counter : Visitor {
  uint32_t* counts;

  TFOPS_INLINE void operator()(int64_t, int64_t cell, int64_t, int64_t) const { ++counts[cell]; }
};

template <class Bits>
struct Taker : Visitor {
  static constexpr bool kWritesTable = false;
  const Bits* table;
  Bits* out;

  TFOPS_INLINE void operator()(int64_t element, int64_t cell, int64_t width, int64_t) const {
    transform(out + element, width, Unchanged{}, table + cell);
  }
  TFOPS_INLINE void operator()(int64_t element, int64_t cell, One, int64_t) const {
    out[element] = table[cell];
  }
  TFOPS_INLINE void skip(int64_t element, int64_t width) const {
    std::fill_n(out + element, width, 0);
  }
};

int64_t table_elements(const AlongCall& call) {
  return call.slabs * call.size * call.groups * call.width;
}

template <class T>
void clear(T* values, int64_t count) {
  run_ranges(count, kStreamingCost * sizeof(T),
             [&](Range mine) { std::fill_n(values + mine.begin, mine.size(), T{}); });
}

// Fills `totals` by the walk of `visitor(table)`, which starts afresh every `stretch` positions.
template <class Value, class Make>
bool sum_stretches(const AlongCall& call, int64_t stretch, Value* totals, const Make& visitor) {
  const int64_t count = table_elements(call);
  const Scratch<Value> spare(call.length > stretch ? count : 0);
  bool in_range = true;
  int64_t start = 0;
  do {
    Value* table = start == 0 ? totals : spare.get();
    clear(table, count);
    in_range &= walk(call, {start, std::min(start + stretch, call.length)}, visitor(table));
    if (start > 0) transform(totals, count, kPlus, totals, table);
  } while ((start += stretch) < call.length);
  return in_range;
}

// Threads cannot share one slab of narrow rows, so a long one is cut into several, with a table
// for each. The cut depends on the sizes alone.
template <class Value, class Make>
bool accumulate(const AlongCall& call, int64_t stretch, Value* totals, const Make& visitor) {
  constexpr int64_t kMostPieces = 8, kRowsPerSegment = 4, kLeastElements = 1 << 17, kWideRow = 256;
  const int64_t row = call.groups * call.width, count = table_elements(call);
  const int64_t pieces =
      std::min({kMostPieces, call.length * row / kLeastElements,
                call.length / std::max<int64_t>(call.size, 1) / kRowsPerSegment});
  if (call.slabs > 1 || row >= kWideRow || pieces < 2) {
    return sum_stretches(call, stretch, totals, visitor);
  }
  AlongCall cut = call;
  cut.slabs = pieces, cut.length /= pieces, cut.shares_ids = false;
  const Scratch<Value> tables(pieces * count);
  bool in_range = sum_stretches(cut, stretch, tables.get(), visitor);
  in_range &= walk(call, {pieces * cut.length, call.length}, visitor(tables.get()));
  run_ranges(count, kStreamingCost * pieces * sizeof(Value), [&](Range mine) {
    const Value* own = tables.get() + mine.begin;
    Value* sums = totals + mine.begin;
    for (int64_t piece = 1; piece < pieces; ++piece) {
      transform(sums, mine.size(), kPlus, piece == 1 ? own : sums, own + piece * count);
    }
  });
  return in_range;
}

// Divides each segment of a table by its number of elements. `out` may be `table`.
template <class Out, class In>
void divide_by_counts(const AlongCall& call, const In* table, Out* out) {
  AlongCall of_ids = call;
  of_ids.width = 1;
  if (call.shares_ids) of_ids.slabs = 1;
  const int64_t cells = table_elements(of_ids), width = call.width;
  if (call.length > UINT32_MAX) {
    fail(call.op, ": this mean takes at most ", UINT32_MAX, " elements along dim");
  }
  const Scratch<uint32_t> counts(cells);
  accumulate(of_ids, call.length, counts.get(), [](uint32_t* own) { return Counter{{}, own}; });
  run_ranges(table_elements(call) / width, 16 * (width + 1), [&](Range mine) {
    for (int64_t cell = mine.begin, own = cell % std::max<int64_t>(cells, 1); cell < mine.end;
         ++cell) {
      const Accumulator<Out> by = std::max<int64_t>(counts[own], 1);
      const auto divide = [by](auto total) TFOPS_INLINE_LAMBDA { return total / by; };
      if (width == 1) {
        store<1>(out + cell, divide(load<Accumulator<Out>, 1>(table + cell)));
      } else {
        transform(out + cell * width, width, divide, table + cell * width);
      }
      if (++own == cells) own = 0;
    }
  });
}

template <class T>
bool add(const AlongCall& call) {
  using Value = Accumulator<T>;
  const int64_t count = table_elements(call);
  // A long running sum of floats would stall, so it starts afresh after this many positions.
  const int64_t stretch =
      kIsInteger<T> ? call.length : std::clamp<int64_t>(64 * call.size, 1 << 16, 1 << 22);
  const Scratch<Value> wide(kIsHalf<T> ? count : 0);
  Value* totals = kIsHalf<T> ? wide.get() : static_cast<Value*>(call.out);
  const bool in_range = accumulate(call, stretch, totals, [&](Value* table) {
    return Adder<T>{{}, static_cast<const T*>(call.in), table};
  });

  if constexpr (!kIsInteger<T>) {
    T* out = static_cast<T*>(call.out);
    if (call.is_mean) {
      divide_by_counts(call, totals, out);
    } else if (kIsHalf<T>) {
      transform(out, count, Unchanged{}, totals);
    }
  }
  return in_range;
}

template <class T>
bool take(const AlongCall& call) {
  using Bits = std::make_unsigned_t<LaneIndex<T>>;
  const void* table = call.in;
  const Scratch<T> divided(call.is_mean ? table_elements(call) : 0);
  if constexpr (!kIsInteger<T>) {
    if (call.is_mean) {
      divide_by_counts(call, static_cast<const T*>(table), divided.get());
      table = divided.get();
    }
  }
  return walk(call, {0, call.length},
              Taker<Bits>{{}, static_cast<const Bits*>(table), static_cast<Bits*>(call.out)});
}

// A complex number is two more columns.
template <class Run>
bool with_real_type(AlongCall call, const Run& run) {
  bool in_range = true;
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (kIsComplex<T>) {
      call.width *= 2;
      in_range = run.template operator()<typename T::value_type>(call);
    } else {
      in_range = run.template operator()<Wrapping<T>>(call);
    }
  });
  return in_range;
}

}  // namespace

bool add_along(AlongCall call) {
  return with_real_type(call, []<class T>(const AlongCall& real) { return add<T>(real); });
}

bool take_along(AlongCall call) {
  return with_real_type(call, []<class T>(const AlongCall& real) { return take<T>(real); });
}

IdBounds id_bounds(const int64_t* ids, int64_t count) {
  constexpr int kLanes = kMaxLanes<int64_t>, kChains = 4;
  IdBounds bounds{false, -1};
  std::mutex mutex;
  run_ranges(count, kStreamingCost * sizeof(int64_t), [&](Range mine) {
    Vector<int64_t, kLanes> signs{}, highest[kChains];
    std::ranges::fill(highest, splat<kLanes>(int64_t{-1}));
    int64_t at = mine.begin;
    for (; at + kChains * kLanes <= mine.end; at += kChains * kLanes) {
      TFOPS_UNROLL for (int chain = 0; chain < kChains; ++chain) {
        const auto next = load<int64_t, kLanes>(ids + at + chain * kLanes);
        signs |= next;
        highest[chain] = next > highest[chain] ? next : highest[chain];
      }
    }
    const std::lock_guard lock(mutex);
    for (; at < mine.end; ++at) {
      bounds = {bounds.has_negative || ids[at] < 0, std::max(bounds.highest, ids[at])};
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      bounds.has_negative |= signs[lane] < 0;
      for (const auto& chain : highest) bounds.highest = std::max(bounds.highest, +chain[lane]);
    }
  });
  return bounds;
}

// The offsets have been checked. Positions before the first, and from the last on, get -1.
void write_run_ids(const int64_t* offsets, int64_t size, int64_t* ids, int64_t length) {
  constexpr int kLanes = kMaxLanes<int64_t>, kBurst = 16;
  std::fill(ids, ids + offsets[0], -1);
  std::fill(ids + offsets[size], ids + length, -1);
  const int64_t run_bytes = sizeof(int64_t) * (1 + length / std::max<int64_t>(size, 1));
  run_ranges(size, kStreamingCost * run_bytes, [=](Range mine) {
    const int64_t limit = offsets[mine.end];
    for (int64_t segment = mine.begin; segment < mine.end; ++segment) {
      int64_t at = offsets[segment];
      // Writing past a short run spares a mispredicted branch. The next runs write over it.
      if (at + kBurst <= limit) {
        TFOPS_UNROLL for (int step = 0; step < kBurst; step += kLanes) {
          store<kLanes>(ids + at + step, splat<kLanes>(segment));
        }
        at += kBurst;
      }
      for (const int64_t end = offsets[segment + 1]; at < end; ++at) ids[at] = segment;
    }
  });
}

}  // namespace tfops::cpu::TFOPS_ISA
