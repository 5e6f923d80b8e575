#include "cpu/segment/ids.h"

namespace tfops::cpu {

void check_ids(const SegmentCall& call) {
  const SegmentIds ids = call.ids;
  for_each_id(ids, {0, ids.rows}, [&](int64_t row, int64_t id) {
    if (id >= ids.num_segments) {
      fail<std::out_of_range>(call.op, ": segment_ids has ", id, " at position ", row,
                              ", but ids must be less than num_segments = ", ids.num_segments);
    }
    if (!call.gather.is_used || id < 0) return;
    const int64_t index = call.gather.indices[row], limit = call.gather.indices.num_segments;
    if (index < 0 || index >= limit) {
      fail<std::out_of_range>(call.op, ": indices has ", index, " at position ", row,
                              ", but data has ", limit, " rows");
    }
  });
}

IdBatch IdReader::next() {
  const bool wants_all = segments_.size() == ids_.num_segments;
  const bool in_place = ids_.is_int64 && ids_.stride == 1;
  const int64_t first = remaining_.begin;
  const int64_t count =
      wants_all && in_place ? remaining_.size() : std::min(remaining_.size(), kBatch);
  remaining_.begin += count;

  const int64_t* segments = segment_buffer_;
  if (in_place) {
    segments = static_cast<const int64_t*>(ids_.data) + first;
  } else if (ids_.stride == 1) {
    std::copy_n(static_cast<const int32_t*>(ids_.data) + first, count, segment_buffer_);
  } else {
    for (int64_t index = 0; index < count; ++index) segment_buffer_[index] = ids_[first + index];
  }
  if (wants_all) return {segments, nullptr, first, count};

  // The last range also takes the ids that are too large, so that its reader sees them.
  const uint64_t lowest = segments_.begin;
  const uint64_t span =
      (segments_.end == ids_.num_segments ? INT64_MAX + 1ull : segments_.end) - lowest;
  int64_t kept = 0;
  for (int64_t index = 0; index < count; ++index) {  // without a branch, which would mispredict
    const int64_t id = segments[index];
    segment_buffer_[kept] = id;
    row_buffer_[kept] = first + index;
    kept += id - lowest < span;
  }
  return {segment_buffer_, row_buffer_, first, kept};
}

}  // namespace tfops::cpu
