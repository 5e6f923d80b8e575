// Reads ids of any dtype and stride in batches of int64, so that kernels need one instantiation.
#pragma once

#include "common/segment/call.h"
#include "cpu/parallel.h"

namespace tfops::cpu {

// Raises for the first id that is too large, or index outside the table. Kernels only note that
// they saw one, and call this after their parallel region.
void check_ids(const SegmentCall& call);

struct IdBatch {
  const int64_t* segments;  // unchecked
  const int64_t* rows;      // null if the rows are consecutive
  int64_t first_row;
  int64_t count;
};

class IdReader {
 public:
  IdReader(const SegmentIds& ids, Range rows) : IdReader(ids, rows, {0, ids.num_segments}) {}
  // May leave out rows that lie outside `segments`, and leaves out all that another range owns.
  IdReader(const SegmentIds& ids, Range rows, Range segments)
      : ids_(ids), remaining_(rows), segments_(segments) {}

  bool done() const { return remaining_.size() == 0; }
  IdBatch next();

 private:
  static constexpr int64_t kBatch = 2048;

  const SegmentIds ids_;
  Range remaining_;
  const Range segments_;
  int64_t segment_buffer_[kBatch];
  int64_t row_buffer_[kBatch];
};

// Calls visit(row, id) for each of `rows`, in order.
template <class Visit>
void for_each_id(const SegmentIds& ids, Range rows, const Visit visit) {
  for (IdReader reader(ids, rows); !reader.done();) {
    const IdBatch batch = reader.next();
    for (int64_t index = 0; index < batch.count; ++index) {
      visit(batch.first_row + index, batch.segments[index]);
    }
  }
}

}  // namespace tfops::cpu
