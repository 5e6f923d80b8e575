// The min or max along a dimension, and its position, without a sort.
//
// An element bids for its cell of the table with a 64-bit word, and an atomic keeps the highest,
// whatever the order. The word's upper half is the rank of the value, and its lower half the
// distance from the end of the line, so the first of a tie wins and 0 stands for no bid. If the two
// do not fit in one word, a first pass finds the best ranks, and a second one their distances.
#include "cuda/pack.h"
#include "cuda/segment/encodings.h"
#include "cuda/segment/ids.h"
#include "cuda/segment/kernels.h"

namespace tfops::cuda {
namespace {

constexpr int kStretch = 8;  // the positions of one thread

enum class Bid { kBoth, kRank, kDistance };

struct Auction {
  Bid bid;
  bool largest;
  Word64* words;
  const Word64* best_ranks;  // for kDistance
};

// Words only rise, so even a stale read can spare the atomic, and for most elements it does.
__device__ __forceinline__ void raise_word(Word64* word, Word64 bid) {
  if (bid > *static_cast<volatile Word64*>(word)) atomicMax(word, bid);
}

// A thread takes a stretch of one column, and bids once for adjacent elements that share an id.
template <class T>
__global__ void __launch_bounds__(kBlockSize)
    bid_kernel(const AlongCall call, const SegmentIds ids, const Encoding<Max<T>> encoding,
               const Auction auction) {
  using Value = Accumulator<T>;
  const uint64_t columns = call.groups * call.width, stretches = ceil_div(call.length, kStretch);
  const uint64_t team = thread_index() / columns, column = thread_index() % columns;
  const int64_t slab = team / stretches, first = team % stretches * kStretch;
  if (slab >= call.slabs) return;

  // Past the end, the last element bids again: a branch would keep the loads apart.
  const auto position = [&](int step) { return std::min(first + step, call.length - 1); };
  const int64_t* line = call.ids_of(slab) + column / call.width;
  const T* in = static_cast<const T*>(call.in) + slab * call.length * columns + column;
  const auto own_ids =
      make_pack<int64_t, kStretch>([&](int step) { return line[position(step) * call.groups]; });
  const auto values =
      make_pack<Value, kStretch>([&](int step) { return Value(in[position(step) * columns]); });

  Word64 highest = 0;
#pragma unroll
  for (int step = 0; step < kStretch; ++step) {
    const int64_t segment = checked_segment(own_ids[step], ids);
    if (segment == call.size) continue;
    const int64_t cell = (slab * call.size + segment) * columns + column;
    if (const Value value = values[step]; value == value) {
      const auto order = encoding.encode(value == 0 ? Value(0) : value).word;  // zeros tie
      const Word64 rank = auction.largest ? order : ~order, distance = call.length - position(step);
      const Word64 word = auction.bid == Bid::kBoth          ? rank << 32 | distance
                          : auction.bid == Bid::kRank        ? rank
                          : rank == auction.best_ranks[cell] ? distance
                                                             : 0;
      highest = word > highest ? word : highest;
    }
    if (step + 1 < kStretch && own_ids[(step + 1) % kStretch] == segment) continue;
    raise_word(auction.words + cell, highest);
    highest = 0;
  }
}

// `winners` may be the auction's words.
template <class T>
__global__ void award_kernel(const AlongCall call, const Auction auction, int64_t* winners) {
  const uint64_t cell = thread_index(), columns = call.groups * call.width;
  const int64_t slab = cell / (call.size * columns);
  if (slab >= call.slabs) return;
  const Word64 word = auction.words[cell];
  const int64_t winner = call.length - (auction.bid == Bid::kBoth ? uint32_t(word) : word);
  const int64_t element = (slab * call.length + winner) * columns + cell % columns;
  static_cast<T*>(call.out)[cell] = word == 0 ? T(0) : static_cast<const T*>(call.in)[element];
  winners[cell] = winner;
}

template <class T>
void extremum(const AlongCall& call, bool largest, int64_t* winners) {
  Queue queue(call.op, call.device_index);
  const int64_t columns = call.groups * call.width, cells = call.slabs * call.size * columns;
  const auto hold = [&](const Auction& auction) {
    queue.launch(bid_kernel<T>, call.slabs * ceil_div(call.length, kStretch) * columns, call,
                 listed_ids(call), Encoding<Max<T>>(call.length), auction);
  };
  Auction auction{Bid::kBoth, largest, reinterpret_cast<Word64*>(winners)};
  if (sizeof(T) <= 4 && call.length <= TFOPS_LARGEST_32_BIT_INDEX) {
    queue.fill_with_zeros(auction.words, cells * sizeof(Word64));
  } else {
    Word64* ranks = queue.scratch<Word64>(2 * cells);
    queue.fill_with_zeros(ranks, 2 * cells * sizeof(Word64));
    hold({Bid::kRank, largest, ranks});
    auction = {Bid::kDistance, largest, ranks + cells, ranks};
  }
  hold(auction);
  queue.launch(award_kernel<T>, cells, call, auction, winners);
}

}  // namespace

void extremum_along(const AlongCall& call, bool largest, int64_t* winners) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (kIsComplex<T>) {
      fail(call.op, ": src must be real, got ", dtype_name(call.dtype));
    } else {
      extremum<T>(call, largest, winners);
    }
  });
}

}  // namespace tfops::cuda
