// Reduces narrow rows without a sort, which would cost several times as much as reading them.
// Integer atomics combine the encoded terms in a table, and a second kernel decodes it.
#pragma once

#include "cuda/segment/encodings.h"
#include "cuda/segment/ids.h"
#include "cuda/segment/terms.h"

namespace tfops::cuda {

// All the elements' first bins, then their second ones and so on, so that the few bins which most
// data use lie together in the cache. Then, if wanted, a word for each segment that counts its
// rows.
template <class Reducer>
struct WordTable {
  Encoding<Reducer> encoding;
  typename Encoding<Reducer>::Word* words;
  int width, elements;
  bool has_counts;

  __host__ __device__ int counts_start() const { return encoding.bins() * elements; }
};

constexpr int kScatterBatch = 4;

template <class Reducer, class RowTerms>
__global__ void __launch_bounds__(kBlockSize)
    scatter_rows_kernel(const SegmentIds ids, const WordTable<Reducer> table, int batches,
                        const RowTerms terms) {
  __shared__ Combiner<typename Encoding<Reducer>::Word, Encoding<Reducer>::kAdds> combiner;
  combiner.clear();
  const int rows_at_once = kBlockSize / table.width, own_row = threadIdx.x / table.width;
  const int column = threadIdx.x % table.width, batch_rows = kScatterBatch * rows_at_once;
  int64_t first = int64_t{blockIdx.x} * batches * batch_rows + own_row;
  if (own_row == rows_at_once) batches = 0;  // too few threads are left for a whole row
#pragma unroll 1
  for (; batches > 0 && first < ids.rows; --batches, first += batch_rows) {
    // Loads that are not wanted go to a valid place: a branch would keep the loads apart.
    const auto row = [&](int step) { return std::min(first + step * rows_at_once, ids.rows - 1); };
    const auto batch = make_pack<int64_t, kScatterBatch>([&](int step) { return ids[row(step)]; });
    typename RowTerms::template Fetched<1> fetched[kScatterBatch];
#pragma unroll
    for (int step = 0; step < kScatterBatch; ++step) {
      const int64_t segment = is_segment(batch[step], ids.num_segments) ? batch[step] : 0;
      fetched[step] = terms.template fetch<1>({row(step), segment, column});
    }
#pragma unroll
    for (int step = 0; step < kScatterBatch; ++step) {
      const int segment = checked_segment(batch[step], ids);
      if (segment == ids.num_segments || first + step * rows_at_once >= ids.rows) continue;
      const auto term = table.encoding.encode(RowTerms::template evaluate<1>(fetched[step], 0));
      const unsigned element = segment * table.width + column;
      combiner.put(table.words, term.bin * table.elements + element, term.word);
      if (table.has_counts && column == 0) {
        combiner.put(table.words, table.counts_start() + segment, 1);
      }
    }
  }
  combiner.flush(table.words);
}

template <class Reducer, class Sink>
__global__ void decode_kernel(const WordTable<Reducer> table, const Sink sink) {
  const int element = thread_index(), segment = element / table.width;
  if (element >= table.elements) return;
  const Pack<typename Reducer::Value, 1> total{
      table.encoding.decode(table.words + element, table.elements)};
  const int64_t row_count =
      table.has_counts ? table.words[table.counts_start() + segment] : table.words[element] != 0;
  sink(total, Place{0, segment, element % table.width}, element, row_count);
}

// The words in use must stay in a GPU's cache, and clearing and reading them all must cost less
// than a sort. This sets how a sum rounds, so it must not depend on alignment, strides or the GPU.
template <HasEncoding Reducer>
bool suits_atomics(const SegmentCall& call) {
  constexpr int64_t kMostWidth = 8, kCachedBytes = 32 << 20, kCheapBytes = 8 << 20;
  const int64_t rows = call.ids.rows, bins = Encoding<Reducer>(rows).bins();
  if (call.whole_width > kMostWidth || rows < TFOPS_FEWEST_ATOMIC_ROWS || rows > INT32_MAX) {
    return false;
  }
  const int64_t bin_bytes =
      call.ids.num_segments * call.whole_width * sizeof(typename Encoding<Reducer>::Word);
  return std::min<int64_t>(bins, 2) * bin_bytes <= kCachedBytes &&
         bins * bin_bytes <= std::max(32 * rows, kCheapBytes);
}

template <class Reducer>
bool suits_atomics(const SegmentCall&) {
  return false;
}

// As reduce_rows, for a call that suits_atomics. The sink's row_count is right for an average, and
// for a min or max with an empty_value it is right about being 0.
template <class Reducer, class RowTerms, class Sink>
void scatter_rows(Queue& queue, const SegmentCall& call, const RowTerms& terms, const Sink& sink) {
  using Word = typename Encoding<Reducer>::Word;
  const int64_t rows = call.ids.rows, num_segments = call.ids.num_segments;
  WordTable<Reducer> table{
      Encoding<Reducer>(rows), nullptr, int(call.width), int(num_segments * call.width),
      is_average(call.reduction) || (call.empty_value && kIsInteger<typename Reducer::Value>)};
  const int64_t words = table.counts_start() + table.has_counts * num_segments;
  table.words = queue.scratch<Word>(words);
  queue.fill_with_zeros(table.words, words * sizeof(Word));

  // The more rows a block has, the more it combines by itself.
  const int64_t all_batches = ceil_div(rows, kBlockSize / call.width * kScatterBatch);
  const int batches =
      std::clamp<int64_t>(all_batches * kBlockSize / TFOPS_THREADS_TO_FILL_A_GPU, 1, 8);
  queue.launch(scatter_rows_kernel<Reducer, RowTerms>, ceil_div(all_batches, batches) * kBlockSize,
               call.ids, table, batches, terms);
  queue.launch(decode_kernel<Reducer, Sink>, table.elements, table, sink);
}

}  // namespace tfops::cuda
