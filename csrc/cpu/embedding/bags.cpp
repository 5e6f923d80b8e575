// Turns the offsets of bags into the ids and the grouping that the segment kernels take.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "common/segment/checks.h"
#include "common/text.h"
#include "cpu/parallel.h"
#include "cpu/tensors.h"

namespace tfops::cpu {
namespace {

// The last dimension of an integer tensor. Any others are vmap's batch.
class Vectors {
 public:
  Vectors(const char* op, const char* name, const Tensor& tensor)
      : tensor_(tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor)),
        is_int64_(segment::is_int64(op, name, tensor)) {
    if (tensor.dim() == 0) fail(op, ": ", name, " must be 1-D, got a scalar");
  }

  int64_t length() const { return tensor_.sizes().back(); }
  Shape batch() const { return tensor_.sizes().slice(0, tensor_.dim() - 1); }

  SegmentIds operator[](int64_t member) const {
    const char* data = static_cast<const char*>(tensor_.const_data_ptr());
    return {data + member * length() * (is_int64_ ? 8 : 4), 1, is_int64_, length(), 0};
  }

 private:
  Tensor tensor_;
  bool is_int64_;
};

void check_offsets(const char* op, const SegmentIds offsets, int64_t length, bool has_last) {
  if (offsets.rows == 0) {
    if (has_last || length > 0) fail(op, ": offsets must start at 0, but has no elements");
    return;
  }
  const auto refuse = [&](int64_t at, const auto&... rule) {
    fail(op, ": offsets has ", offsets[at], " at position ", at, rule...);
  };
  if (offsets[0] != 0) refuse(0, ", but offsets must start at 0");
  for (int64_t at = 1; at < offsets.rows; ++at) {
    if (offsets[at] < offsets[at - 1]) {
      refuse(at, ", after ", offsets[at - 1], ", but offsets must not decrease");
    }
    if (offsets[at] > length) refuse(at, ", but input has length ", length);
  }
  if (has_last && offsets[offsets.rows - 1] != length) {
    refuse(offsets.rows - 1, ", but the last offset must be the length of input, ", length);
  }
}

// Each bag marks its start, and a running maximum does the rest: a loop for each would mispredict.
void write_ids(const SegmentIds offsets, int64_t count, int64_t length, int32_t* ids,
               int64_t* ends) {
  if (count == 0) return;
  const auto start = [=](int64_t bag) { return bag < count ? offsets[bag] : length; };
  run_ranges(count, 16 * (length / count + 1), [=](Range bags) {
    const int64_t begin = start(bags.begin), end = start(bags.end);
    std::fill(ids + begin, ids + end, 0);
    for (int64_t bag = bags.begin; bag < bags.end; ++bag) {
      if (offsets[bag] < end) ids[offsets[bag]] = bag;
      ends[bag] = start(bag + 1);
    }
    int32_t id = 0;
    for (int64_t at = begin; at < end; ++at) ids[at] = id = std::max(id, ids[at]);
  });
}

void drop_padding(const SegmentIds input, int64_t padding, int64_t count, int32_t* ids,
                  int64_t* order, int64_t* ends) {
  int64_t kept = 0, at = 0;
  for (int64_t bag = 0; bag < count; ++bag) {
    for (const int64_t end = ends[bag]; at < end; ++at) {
      if (input[at] == padding) {
        ids[at] = -1;
      } else {
        order[kept++] = at;
      }
    }
    ends[bag] = kept;
  }
  for (at = 0; kept < input.rows; ++at) {
    if (ids[at] < 0) order[kept++] = at;
  }
}

std::tuple<Tensor, Tensor, Tensor> bags(Tensor input, Tensor given_offsets, bool has_last,
                                        std::optional<int64_t> padding, Text caller) {
  const char* op = caller.c_str();
  check_same_device(op, "offsets", given_offsets, "input", input);
  const Vectors inputs(op, "input", input), offsets(op, "offsets", given_offsets);
  if (!inputs.batch().equals(offsets.batch())) {
    fail(op, ": offsets must be 1-D, got shape ", shape_text(given_offsets.sizes()));
  }
  const int64_t length = inputs.length(), count = std::max<int64_t>(offsets.length() - has_last, 0);
  if (count > INT32_MAX) fail(op, ": at most ", INT32_MAX, " bags are supported, got ", count);

  std::vector<int64_t> shape = input.sizes().vec();
  const auto vectors = [&](int64_t size, ScalarType dtype) {
    shape.back() = size;
    return allocate(input, shape, dtype);
  };
  const Tensor ids = vectors(length, ScalarType::Int), ends = vectors(count, ScalarType::Long),
               order = vectors(padding ? length : 0, ScalarType::Long);
  if (offsets.length() == 0) check_offsets(op, offsets[0], length, has_last);
  for (int64_t member = 0; member * offsets.length() < given_offsets.numel(); ++member) {
    int32_t* own_ids = static_cast<int32_t*>(ids.mutable_data_ptr()) + member * length;
    int64_t* own_ends = static_cast<int64_t*>(ends.mutable_data_ptr()) + member * count;
    check_offsets(op, offsets[member], length, has_last);
    write_ids(offsets[member], count, length, own_ids, own_ends);
    if (!padding) continue;
    drop_padding(inputs[member], *padding, count, own_ids,
                 static_cast<int64_t*>(order.mutable_data_ptr()) + member * length, own_ends);
  }
  return {ids, order, ends};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) {
  library.impl("_embedding_bags", TORCH_BOX(&bags));
}

}  // namespace tfops::cpu
