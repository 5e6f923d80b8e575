// Terms describe what each row contributes, as a formula of matrices that are indexed either by
// the row or by its segment. reduce_rows.h and map_rows.h take any Terms.
#pragma once

#include "common/segment/math.h"
#include "cuda/pack.h"

namespace tfops::cuda {

struct Place {
  int64_t row, segment, column;
};

template <class T, bool kByRow>
struct Operand {
  using Element = T;
  Matrix matrix;

  template <int kSize>
  __device__ __forceinline__ Pack<T, kSize> fetch(Place place) const {
    const T* column = static_cast<const T*>(matrix.data) + place.column;
    return load<kSize>(column + (kByRow ? place.row : place.segment) * matrix.stride);
  }
};

template <class T>
using ByRow = Operand<T, true>;
template <class T>
using BySegment = Operand<T, false>;

// Fetching is apart from evaluating, so that a thread can start several loads before it uses one.
template <class Formula, class... Operands>
struct Terms {
  template <int kSize>
  struct Fetched {};

  template <int kSize>
  __device__ __forceinline__ Fetched<kSize> fetch(Place) const {
    return {};
  }

  template <int kSize, class... Values>
  static __device__ __forceinline__ auto evaluate(const Fetched<kSize>&, int, Values... values) {
    return Formula{}(values...);
  }
};

template <class Formula, class First, class... Others>
struct Terms<Formula, First, Others...> {
  using Element = typename First::Element;
  using Rest = Terms<Formula, Others...>;
  static constexpr int kOperands = 1 + sizeof...(Others);

  template <int kSize>
  struct Fetched {
    Pack<Element, kSize> first;
    typename Rest::template Fetched<kSize> rest;
  };

  First first;
  Rest rest;

  __host__ __device__ explicit Terms(First first, Others... others)
      : first(first), rest(others...) {}

  template <int kSize>
  __device__ __forceinline__ Fetched<kSize> fetch(Place place) const {
    return {first.template fetch<kSize>(place), rest.template fetch<kSize>(place)};
  }

  template <int kSize, class... Values>
  static __device__ __forceinline__ auto evaluate(const Fetched<kSize>& fetched, int index,
                                                  Values... values) {
    return Rest::template evaluate<kSize>(fetched.rest, index, values...,
                                          Accumulator<Element>(fetched.first[index]));
  }
};

template <class Formula, class... Operands>
Terms<Formula, Operands...> make_terms(Formula, Operands... operands) {
  return Terms<Formula, Operands...>(operands...);
}

template <class T>
bool is_aligned(Matrix matrix, int size) {
  return matrix.stride % size == 0 &&
         reinterpret_cast<uintptr_t>(matrix.data) % (size * sizeof(T)) == 0;
}

// Whether the inputs of `call` can be read in packs of `size`, each within one head.
template <class T>
bool columns_fit(const SegmentCall& call, int size) {
  return call.head_width() % size == 0 && is_aligned<T>(call.values, size) &&
         is_aligned<T>(call.data, size) && is_aligned<T>(call.result, size);
}

// Calls visit.template operator()<kSize>() with a size of pack that every matrix of `call` is
// aligned for. Scratch tables of the call's width are then aligned too.
template <class T, class Value, class Visit>
void visit_column_pack(const SegmentCall& call, const Visit& visit) {
  const bool out_is_aligned = reinterpret_cast<uintptr_t>(call.out) % kAccessBytes == 0;
  visit_pack_size<T, Value>([&](int size) { return out_is_aligned && columns_fit<T>(call, size); },
                            visit);
}

}  // namespace tfops::cuda
