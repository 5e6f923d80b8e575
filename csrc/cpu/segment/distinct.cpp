// Groups indices by the rows that they use, in a time that does not grow with the table.
#include <torch/csrc/stable/library.h>

#include <array>
#include <numeric>
#include <tuple>

#include "common/segment/checks.h"
#include "common/text.h"

namespace tfops::cpu {
namespace {

struct Entry {
  uint32_t index, position;
};

// A stable radix sort, by the bytes that an index below `rows` can have.
void sort_by_index(std::vector<Entry>& entries, int64_t rows) {
  std::vector<Entry> sorted(entries.size());
  for (int shift = 0; (rows - 1) >> shift > 0; shift += 8) {
    std::array<uint32_t, 256> next{};
    for (const Entry& entry : entries) ++next[entry.index >> shift & 255];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0u);
    for (const Entry& entry : entries) sorted[next[entry.index >> shift & 255]++] = entry;
    entries.swap(sorted);
  }
}

int64_t* positions_of(const Tensor& tensor) {
  return static_cast<int64_t*>(tensor.mutable_data_ptr());
}

std::tuple<Tensor, Tensor, Tensor, Tensor> distinct(Tensor indices, int64_t rows, Text op) {
  const SegmentIds given = segment::describe_ids(op.c_str(), "indices", indices);
  if (std::max(given.rows, rows) > UINT32_MAX) {
    fail(op, ": at most ", UINT32_MAX, " indices and rows of data are supported");
  }
  std::vector<Entry> entries(given.rows);
  for (uint32_t position = 0; position < entries.size(); ++position) {
    const int64_t index = given[position];
    if (index < 0 || index >= rows) {
      fail<std::out_of_range>(op, ": indices has ", index, " at position ", position,
                              ", but data has ", rows, " rows");
    }
    entries[position] = {uint32_t(index), position};
  }
  sort_by_index(entries, rows);

  const auto is_new = [&](int64_t at) {
    return at == 0 || entries[at].index != entries[at - 1].index;
  };
  int64_t count = 0;
  for (int64_t at = 0; at < given.rows; ++at) count += is_new(at);
  const Tensor used = allocate(indices, {1, count}, ScalarType::Long),
               ids = allocate(indices, {given.rows}, ScalarType::Long),
               order = allocate(indices, {given.rows}, ScalarType::Long),
               ends = allocate(indices, {count}, ScalarType::Long);
  int64_t *used_at = positions_of(used), *id_at = positions_of(ids),
          *order_at = positions_of(order), *end_at = positions_of(ends);
  for (int64_t at = 0, id = -1; at < given.rows; ++at) {
    id += is_new(at);
    used_at[id] = entries[at].index;
    id_at[order_at[at] = entries[at].position] = id;
    end_at[id] = at + 1;
  }
  return {used, ids, order, ends};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) {
  library.impl("_segment_distinct", TORCH_BOX(&distinct));
}

}  // namespace tfops::cpu
