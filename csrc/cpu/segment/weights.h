// The weights and the gate of a gather, as one head sees them. An edge is a position in the ids.
#pragma once

#include "cpu/segment/terms.h"

namespace tfops::cpu::TFOPS_ISA {

template <class T>
Matrix head_of(const SegmentCall& call, Matrix matrix, int64_t head) {
  return {static_cast<const T*>(matrix.data) + head * call.head_width(), matrix.stride};
}

template <class Value>
class HeadWeights {
 public:
  HeadWeights(const SegmentCall& call, Weights weights, int64_t head)
      : data_(weights ? static_cast<const Value*>(weights) + head : &kOne),
        stride_(weights ? call.gather.heads : 0) {}

  TFOPS_INLINE const Value* at(int64_t edge) const { return data_ + edge * stride_; }

 private:
  static constexpr Value kOne = 1;
  const Value* data_;
  int64_t stride_;
};

template <class T>
struct Gate {
  struct OfEdge {
    const T *by_index, *by_id;
    T index_weight, id_weight;

    template <int kLanes>
    TFOPS_INLINE auto keep(Vector<T, kLanes> value, int64_t column) const {
      return ValueIfEqual{}(value, index_weight * load<T, kLanes>(by_index + column),
                            id_weight * load<T, kLanes>(by_id + column));
    }
  };

  ByRow<T> by_index;
  BySegment<T> by_id;
  HeadWeights<T> index_weights, id_weights;

  Gate(const SegmentCall& call, int64_t head)
      : by_index(head_of<T>(call, call.data, head)),
        by_id(head_of<T>(call, call.result, head)),
        index_weights(call, call.gather.index_weights, head),
        id_weights(call, call.gather.id_weights, head) {}

  TFOPS_INLINE OfEdge at(int64_t edge, int64_t row, int64_t segment) const {
    return {by_index.at(row, segment), by_id.at(row, segment), *index_weights.at(edge),
            *id_weights.at(edge)};
  }
};

}  // namespace tfops::cpu::TFOPS_ISA
