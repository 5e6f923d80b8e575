// The gradient of a gather's weights: for each edge and head, the dot product of a row of the table
// with a row of its segment. Threads take ranges of edges, in grouped order if that pays.
#include <atomic>

#include "cpu/segment/kernels.h"
#include "cpu/segment/sum_columns.h"
#include "cpu/segment/weights.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

struct Edge {
  uint32_t edge, row, segment;
};

template <class T, bool kGated, bool kOneHead, class Value = Accumulator<T>>
[[gnu::noinline]] void dot_edges(const SegmentCall& call, Matrix segment_values, const Edge* edges,
                                 int64_t count) {
  constexpr int64_t kAhead = 12;
  const int64_t width = call.width, heads = kOneHead ? 1 : call.gather.heads;
  const int64_t head_width = kOneHead ? width : call.head_width();
  const int64_t table_rows = call.gather.indices.num_segments + call.ids.num_segments;
  const bool is_far =
      width * sizeof(T) > 32 && table_rows * double(width * sizeof(T)) > kNearCacheBytes;
  const bool is_grouped = call.grouping.order;
  const ByRow<T> left(call.values);
  const BySegment<T> right(segment_values);
  Value* const outs = static_cast<Value*>(call.out);
  for (int64_t index = -kAhead; index < count; ++index) {
    if (is_far && index + kAhead < count) {
      const Edge ahead = edges[index + kAhead];
      left.template prefetch_if<Index::kRow>(ahead.row, 0, width);
      if (kGated) ByRow<T>(call.data).template prefetch_if<Index::kRow>(ahead.row, 0, width);
      if (is_grouped) {
        __builtin_prefetch(outs + ahead.edge * heads, 1);
      } else {
        right.template prefetch_if<Index::kSegment>(ahead.segment, 0, width);
      }
    }
    if (index < 0) continue;
    const auto [edge, row, segment] = edges[index];
    const T *a = left.at(row, segment), *b = right.at(row, segment);
    Value* out = outs + edge * heads;
    if (!kGated && !kOneHead && head_width == 1) {
      transform(out, width, Product{}, a, b);
      continue;
    }
    for (int64_t head = 0; head < heads; ++head, a += head_width, b += head_width) {
      const auto product = [a, b]<int kLanes>(int64_t column) TFOPS_INLINE_LAMBDA {
        return load<Value, kLanes>(a + column) * load<Value, kLanes>(b + column);
      };
      if constexpr (kGated) {
        const auto open = Gate<T>(call, head).at(edge, row, segment);
        out[head] =
            sum_columns<Value>(head_width, [&]<int kLanes>(int64_t column) TFOPS_INLINE_LAMBDA {
              return open.template keep<kLanes>(product.template operator()<kLanes>(column),
                                                column);
            });
      } else {
        out[head] = sum_columns<Value>(head_width, product);
      }
    }
  }
}

TFOPS_INLINE void prefetch_id(const SegmentIds& ids, uint64_t row) {
  prefetch<char>(reinterpret_cast<uintptr_t>(ids.data) + row * ids.stride * (ids.is_int64 ? 8 : 4),
                 1);
}

// Looks edges up a batch at a time, so that those loads overlap, and zeroes the dropped ones.
template <class T, bool kGated, class Value = Accumulator<T>>
void dot(SegmentCall call, Matrix segment_values) {
  constexpr int64_t kBatch = 1024, kAhead = 16;
  // In grouped order, a segment's row is fetched once, but three more lines are for each edge.
  const int64_t row_bytes = call.width * sizeof(T);
  if (row_bytes < 4 * kCacheLine || call.ids.num_segments * row_bytes <= 16 * kNearCacheBytes) {
    call.grouping.order = nullptr;
  }
  std::atomic<bool> is_bad = false;
  run_ranges(call.ids.rows, (call.width + 16) * sizeof(T), [&](Range positions) {
    const SegmentIds ids = call.ids, indices = call.gather.indices;
    const int64_t *order = call.grouping.order, heads = call.gather.heads;
    Edge edges[kBatch];
    for (int64_t position = positions.begin; position < positions.end;) {
      int64_t count = 0;
      for (; count < kBatch && position < positions.end; ++position) {
        if (order && position + kAhead < ids.rows) {
          prefetch_id(ids, order[position + kAhead]);
          prefetch_id(indices, order[position + kAhead]);
        }
        const int64_t edge = order ? order[position] : position;
        if (order && uint64_t(edge) >= uint64_t(ids.rows)) return void(is_bad = true);
        const int64_t segment = ids[edge], row = indices[edge];
        if (uint64_t(segment) < uint64_t(ids.num_segments) &&
            uint64_t(row) < uint64_t(indices.num_segments)) [[likely]] {
          edges[count++] = {uint32_t(edge), uint32_t(row), uint32_t(segment)};
        } else if (segment < 0) {
          std::fill_n(static_cast<Value*>(call.out) + edge * heads, heads, 0);
        } else {
          return void(is_bad = true);
        }
      }
      (heads == 1 ? dot_edges<T, kGated, !kGated>
                  : dot_edges<T, kGated, false>)(call, segment_values, edges, count);
    }
  });
  if (!is_bad) return;
  check_ids(call);
  fail<std::out_of_range>(call.op, ": order must hold positions below ", call.ids.rows);
}

}  // namespace

void segment_dot(SegmentCall call, Matrix segment_values) {
  if (call.gather.has_gate)
    return visit_wide_float(call, [&]<class T>() { dot<T, true>(call, segment_values); });
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (std::is_floating_point_v<Accumulator<T>>) dot<T, false>(call, segment_values);
  });
}

}  // namespace tfops::cpu::TFOPS_ISA
