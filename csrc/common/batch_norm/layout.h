// Finds the ChannelLayout in a tensor's strides, so that no ordinary memory format is copied.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "common/batch_norm/call.h"
#include "common/tensors.h"

namespace tfops {

// The axes of x that index channels. Sums run over the others.
class ChannelAxes {
 public:
  ChannelAxes(const char* op, Shape shape, Shape axes) : shape_(shape), axes_(axes) {
    int64_t previous = -1;
    for (const int64_t axis : axes) {
      if (axis <= previous || axis >= std::ssize(shape)) {
        fail(op, ": axes must be rising axes of shape ", shape_text(shape), ", got ",
             shape_text(axes));
      }
      vector_shape_.push_back(shape[axis]);
      previous = axis;
    }
  }

  Shape vector_shape() const { return vector_shape_; }

  // Nothing if the elements have gaps or repeats, or if the channel axes are out of order or form
  // more than two runs.
  std::optional<ChannelLayout> layout(Shape strides) const {
    int64_t sizes[4] = {1, 1, 1, 1};  // innermost first, so the odd ones are channels
    int64_t level = 0, stride = 1, last_axis = std::ssize(shape_);
    for (const int64_t dim : innermost_first(shape_, strides)) {
      if (contains(dim) != (level % 2 == 1)) ++level;
      if (level == 4 || strides[dim] != stride) return {};
      if (contains(dim) && std::exchange(last_axis, dim) < dim) return {};
      sizes[level] *= shape_[dim];
      stride *= shape_[dim];
    }
    return ChannelLayout{sizes[3], sizes[2], sizes[1], sizes[0]};
  }

  // Strides that always have a layout: one channel after another.
  std::vector<int64_t> strides_by_channel() const {
    std::vector<int64_t> strides(shape_.size());
    int64_t stride = 1;
    for (const bool is_channel : {false, true}) {
      for (int64_t dim = std::ssize(shape_); dim-- > 0;) {
        if (contains(dim) == is_channel) strides[dim] = std::exchange(stride, stride * shape_[dim]);
      }
    }
    return strides;
  }

 private:
  bool contains(int64_t dim) const { return std::ranges::find(axes_, dim) != axes_.end(); }

  Shape shape_, axes_;
  std::vector<int64_t> vector_shape_;
};

inline bool has_strides(const Tensor& tensor, Shape strides) {
  const Shape sizes = tensor.sizes(), own = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1 && own[dim] != strides[dim]) return false;
  }
  return true;
}

}  // namespace tfops
