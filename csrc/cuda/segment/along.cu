// Sums along a dimension and their transposes. Each width of elements is a row, and each such cell
// of the table a segment, so the kernels of rows do all the arithmetic.
#include "cuda/segment/kernels.h"
#include "cuda/segment/reduce.h"
#include "cuda/segment/small_groups.h"

namespace tfops::cuda {
namespace {

// The row of the table for a row of the elements, or -1 if it has none.
__device__ __forceinline__ int64_t find_cell(const AlongCall& call, const SegmentIds& ids,
                                             uint64_t row) {
  const uint64_t slab_rows = call.length * call.groups, slab = row / slab_rows;
  const uint64_t within = row - slab * slab_rows;
  const int64_t segment = checked_segment(call.ids_of(slab)[within], ids);
  if (segment == call.size) return -1;
  return (slab * call.size + segment) * call.groups + within % call.groups;
}

__global__ void find_cells_kernel(const AlongCall call, const SegmentIds ids, bool is_int64,
                                  void* cells) {
  const int64_t row = thread_index();
  if (row >= call.slabs * call.length * call.groups) return;
  const int64_t cell = find_cell(call, ids, row);
  if (is_int64) {
    static_cast<int64_t*>(cells)[row] = cell;
  } else {
    static_cast<int32_t*>(cells)[row] = cell;
  }
}

// Copies between the elements and the table. The call's width counts units of Bits.
template <class Bits>
__global__ void move_kernel(const AlongCall call, const SegmentIds ids, bool takes) {
  const uint64_t element = thread_index(), row = element / call.width;
  if (row >= static_cast<uint64_t>(call.slabs * call.length * call.groups)) return;
  const int64_t cell = find_cell(call, ids, row);
  const int64_t in_table = cell * call.width + (element - row * call.width);
  const Bits* in = static_cast<const Bits*>(call.in);
  Bits* out = static_cast<Bits*>(call.out);
  if (takes) {
    out[element] = cell < 0 ? Bits{} : in[in_table];
  } else if (cell >= 0) {
    out[in_table] = in[element];
  }
}

int64_t row_bytes(const AlongCall& call) {
  int64_t bytes = call.width;
  visit_dtype(call.dtype, call.op, [&]<class T>() { bytes *= sizeof(T); });
  return bytes;
}

void move(const Queue& queue, AlongCall call, bool takes) {
  const uintptr_t bytes = row_bytes(call);
  const int size_bits =
      std::countr_zero(bytes | kAccessBytes | reinterpret_cast<uintptr_t>(call.in) |
                       reinterpret_cast<uintptr_t>(call.out));
  void (*const kernels[])(AlongCall, SegmentIds, bool) = {
      move_kernel<uint8_t>, move_kernel<uint16_t>, move_kernel<uint32_t>, move_kernel<uint2>,
      move_kernel<uint4>};
  call.width = bytes >> size_bits;
  queue.launch(kernels[size_bits], call.slabs * call.length * call.groups * call.width, call,
               listed_ids(call), takes);
}

void clear_table(const Queue& queue, const AlongCall& call) {
  queue.fill_with_zeros(call.out, call.slabs * call.size * call.groups * row_bytes(call));
}

// The ids serve as they are if there is one line of them.
SegmentCall as_rows(Queue& queue, const AlongCall& call) {
  SegmentIds ids = listed_ids(call);
  if (const int64_t lines = call.slabs * call.groups; lines > 1) {
    const int64_t rows = lines * call.length, count = lines * call.size;
    const bool is_int64 = count > TFOPS_LARGEST_32_BIT_INDEX;
    void* cells = queue.scratch<int32_t>(rows << is_int64);
    queue.launch(find_cells_kernel, rows, call, ids, is_int64, cells);
    ids = {cells, 1, is_int64, rows, count};
  }
  return {.op = call.op,
          .reduction = call.is_mean ? Reduction::kMean : Reduction::kSum,
          .dtype = call.dtype,
          .device_index = call.device_index,
          .ids = ids,
          .width = call.width,
          .whole_width = call.width,
          .values = {call.in, call.width},
          .out = call.out};
}

}  // namespace

void add_along(const AlongCall& call) {
  Queue queue(call.op, call.device_index);
  if (call.length == 0) return clear_table(queue, call);
  const SegmentCall rows = as_rows(queue, call);
  // With an index for each column, the ends of the segments could be as large as the table.
  const bool is_sparse = call.groups > 1 && call.size > 2 * call.length;
  if (!is_sparse || sorts_in_one_launch(rows.ids)) return segment_reduce(rows);
  clear_table(queue, call);
  Groups groups = sort_rows(queue, rows.ids);
  segment_reduce_by(queue, groups, rows);
}

void take_along(const AlongCall& call) {
  Queue queue(call.op, call.device_index);
  bool suits_spread = false;
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    suits_spread = !kIsInteger<T> && (call.is_mean || call.slabs * call.groups == 1);
  });
  suits_spread ? segment_spread(as_rows(queue, call)) : move(queue, call, true);
}

void place_along(const AlongCall& call) {
  const Queue queue(call.op, call.device_index);
  clear_table(queue, call);
  move(queue, call, false);
}

}  // namespace tfops::cuda
