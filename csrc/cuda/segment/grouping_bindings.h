// The primitives that check and group ids, as torch sees them.
#pragma once

#include "common/segment/checks.h"
#include "common/text.h"
#include "cuda/segment/kernels.h"

namespace tfops::cuda {

inline int64_t* positions_of(const Tensor& tensor) {
  return static_cast<int64_t*>(tensor.mutable_data_ptr());
}

// Waits for the device. `remedy` is the argument that would spare that.
inline int64_t read_on_host(const char* op, const Tensor& element, const char* name,
                            const char* remedy) {
  int64_t value;
  if (aoti_torch_item_int64(element.get(), &value) != TORCH_SUCCESS) {
    fail<std::runtime_error>(op, ": cannot read ", name, "; earlier work on the GPU has failed, ",
                             "or a graph is being captured, which needs ", remedy);
  }
  return value;
}

// Ids whose leading dimensions are vmap's batch.
class GroupingJob {
 public:
  GroupingJob(const char* op, const Tensor& ids) : ids_(ids), call_{.op = op} {
    const bool is_wide = segment::is_int64(op, "segment_ids", ids);
    if (ids.dim() == 0) fail(op, ": segment_ids must have rows, got a scalar");
    if (ids.dim() > 1) ids_ = tfops::contiguous(ids);
    call_.device_index = ids.get_device_index();
    call_.ids = {ids_.const_data_ptr(), ids.dim() > 1 ? 1 : ids.stride(0), is_wide,
                 ids.size(ids.dim() - 1), 0};
  }

  Tensor sorted_ends(std::optional<int64_t> count) {
    const Tensor ends = allocate_ends(count ? *count : count_sorted_segments());
    if (members_ > 0) find_sorted_ends(call_, members_, positions_of(ends));
    return ends;
  }

  std::tuple<Tensor, Tensor> group(int64_t count) {
    const Tensor ends = allocate_ends(count);
    const Tensor order = allocate(ids_, ids_.sizes(), ScalarType::Long);
    if (members_ > 0) group_ids(call_, members_, positions_of(order), positions_of(ends));
    return {order, ends};
  }

 private:
  // The kernel refuses a negative id.
  int64_t count_sorted_segments() {
    if (ids_.dim() != 1) fail(call_.op, ": a batch of segment_ids needs num_segments");
    if (call_.ids.rows == 0) return 0;
    const Tensor element = torch::stable::narrow(ids_, 0, call_.ids.rows - 1, 1);
    const int64_t last = read_on_host(call_.op, element, "segment_ids", "an integer num_segments");
    if (last == INT64_MAX) fail(call_.op, ": segment_ids ends with ", last, ", which is too large");
    return std::max<int64_t>(last + 1, 0);
  }

  Tensor allocate_ends(int64_t count) {
    segment::set_num_segments(call_, count);
    std::vector<int64_t> shape = ids_.sizes().vec();
    shape.back() = count;
    Tensor ends = allocate(ids_, shape, ScalarType::Long);
    members_ =
        count > 0 ? ends.numel() / count : ids_.numel() / std::max<int64_t>(call_.ids.rows, 1);
    return ends;
  }

  Tensor ids_;
  SegmentCall call_;
  int64_t members_ = 0;  // or none if they are all empty
};

inline Tensor sorted_ends(Tensor ids, std::optional<int64_t> count, Text op) {
  return GroupingJob(op.c_str(), ids).sorted_ends(count);
}

inline std::tuple<Tensor, Tensor> group(Tensor ids, int64_t count, Text op) {
  return GroupingJob(op.c_str(), ids).group(count);
}

// Waits for the device, since the sizes of the results depend on the data.
inline std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> distinct(Tensor indices, Tensor ids,
                                                                   int64_t rows, Text op) {
  const SegmentCall call = segment::describe_distinct(op.c_str(), indices, ids, rows);
  const int64_t edges = call.ids.rows;
  // Older releases of CUB's scan count in an int.
  if (edges > INT32_MAX) fail(op, ": at most ", INT32_MAX, " indices are supported on a GPU");
  const auto vector = [&](int64_t size) { return allocate(indices, {size}, ScalarType::Long); };
  Tensor counts = vector(edges + 1), used, ends, places, sources, order;
  const auto allocate_results = [&] {
    const auto read = [&](int64_t at) -> int64_t {
      if (edges == 0) return 0;
      const Tensor element = torch::stable::narrow(counts, 0, at, 1);
      return read_on_host(call.op, element, "indices", "a dense gradient");
    };
    const int64_t used_count = read(edges - 1), kept = read(edges);
    used = allocate(indices, {1, used_count}, ScalarType::Long), ends = vector(used_count);
    places = vector(kept), sources = vector(kept), order = vector(kept);
    return DistinctResults{positions_of(used), positions_of(ends), positions_of(places),
                           positions_of(sources), positions_of(order)};
  };
  edges > 0 ? find_distinct(call, positions_of(counts), allocate_results)
            : void(allocate_results());
  return {used, ends, places, sources, order};
}

}  // namespace tfops::cuda
