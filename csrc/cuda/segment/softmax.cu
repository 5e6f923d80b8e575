// Softmax and logsumexp. Taking an exponential twice costs less than storing it.
#include "cuda/segment/kernels.h"
#include "cuda/segment/map_rows.h"
#include "cuda/segment/reduce.h"

namespace tfops::cuda {
namespace {

struct Exponential {
  template <class V>
  __device__ __forceinline__ V operator()(V x, V largest) const {
    return std::exp(BelowLargest{}(x, largest));
  }
};

struct Probability {
  template <class V>
  __device__ __forceinline__ V operator()(V x, V largest, V total) const {
    return ShareOfTotal{}(Exponential{}(x, largest), total);
  }
};

// Writes the totals, or with `largest` the logarithms of the sums that they stand for.
template <class T>
struct IntoTotals {
  T* out;
  const T* largest;
  const T* poison;  // if given, a total is NaN wherever this is +inf

  template <int kSize>
  __device__ __forceinline__ void operator()(const Pack<T, kSize>& totals, Place, int64_t offset,
                                             int64_t) const {
    store(out + offset, make_pack<T, kSize>([&](int index) {
            if (poison && poison[offset + index] == INFINITY) return T(NAN);
            return largest ? largest[offset + index] + std::log(totals[index]) : totals[index];
          }));
  }
};

template <class T>
class Softmax {
 public:
  explicit Softmax(const SegmentCall& call, bool is_torchs = false)
      : call_(call), queue_(call.op, call.device_index) {
    call_.clamps = !is_torchs;  // a fully masked segment then has terms of 0
    if (call.grouping.ends) groups_ = groups_of(queue_, call_);
  }

  void logsumexp() {
    const T* largest = reduce_to_table<T>(queue_, groups_, call_);
    add_exponentials(largest, {static_cast<T*>(call_.out), largest});
  }

  void softmax() {
    const T* largest = reduce_to_table<T>(queue_, groups_, call_);
    T* totals = new_table();
    add_exponentials(largest, {totals, nullptr, call_.clamps ? nullptr : largest});
    map(make_terms(Probability{}, ByRow<T>{call_.values}, by_segment(largest), by_segment(totals)));
  }

  void vjp() {
    const ByRow<T> grad{call_.values}, softmax{call_.data};
    T* expected = new_table();
    reduce_unsorted<Sum<T>>(queue_, call_, groups_, make_terms(Product{}, grad, softmax),
                            Into<T>{expected});
    map(make_terms(TimesSoftmaxJacobian{}, grad, softmax, by_segment(expected)));
  }

 private:
  BySegment<T> by_segment(const T* table) const { return {{table, call_.width}}; }
  T* new_table() { return queue_.scratch<T>(call_.ids.num_segments * call_.width); }

  void add_exponentials(const T* largest, IntoTotals<T> sink) {
    reduce_unsorted<Sum<T>>(queue_, call_, groups_,
                            make_terms(Exponential{}, ByRow<T>{call_.values}, by_segment(largest)),
                            sink);
  }

  template <class RowTerms>
  void map(const RowTerms& terms) {
    map_rows<T>(queue_, call_, if_worth_following<T>(call_, groups_), terms);
  }

  SegmentCall call_;
  Queue queue_;
  Groups groups_{};
};

}  // namespace

void segment_logsumexp(SegmentCall call) {
  visit_wide_float(call, [&]<class T>() { Softmax<T>(call).logsumexp(); });
}

void segment_softmax(SegmentCall call) {
  visit_wide_float(call, [&]<class T>() { Softmax<T>(call).softmax(); });
}

void segment_index_softmax(SegmentCall call) {
  visit_wide_float(call, [&]<class T>() { Softmax<T>(call, true).softmax(); });
}

void segment_softmax_vjp(SegmentCall call) {
  visit_wide_float(call, [&]<class T>() { Softmax<T>(call).vjp(); });
}

}  // namespace tfops::cuda
