// What a pooling kernel is given, and the geometry of windows, on any device.
//
// A tensor is contiguous, with the shape [planes, depth, height, width, inner]. Channels are part
// of `inner` if they come last, and of `planes` if they come first. A pixel is `inner` elements.
//
// Max pooling records its choices in one of two forms, with an entry for each output:
// - a tap (uint8) counts through the unclipped window in row-major order;
// - an index (int64) counts the elements of the plane.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "common/dtypes.h"
#include "common/macros.h"

namespace tfops {

constexpr int kNoTap = 255;  // so a window has taps only if it has at most this many elements
constexpr int64_t kNoIndex = -1;

// `count` positions along an axis, a dilation apart. `tap` belongs to the first of them.
template <class Index>
struct Span {
  Index first, count, tap;
};

// No window is empty. A dilated axis has a stride of 1, and no window that leaves the input.
template <class Index>
struct BasicAxis {
  Index input = 1, output = 1, window = 1, stride = 1, dilation = 1, before = 0;

  TFOPS_SHARED Index start(Index out) const { return out * stride - before; }
  TFOPS_SHARED Index extent() const { return (window - 1) * dilation + 1; }

  // The inputs that an output reads. The tap rises by 1 from each to the next.
  TFOPS_SHARED Span<Index> inputs_of(Index out) const {
    const Index begin = start(out), end = begin + window, first = begin > 0 ? begin : 0;
    return {first, (end < input ? end : input) - first, first - begin};
  }

  // The outputs that read an input. The tap falls by the stride from each to the next.
  TFOPS_SHARED Span<Index> outputs_of(Index in) const {
    if (dilation > 1) {
      const Index tap = std::min(in / dilation, window - 1), first = in - tap * dilation;
      return {first, std::min(tap + 1, (output - first + dilation - 1) / dilation), tap};
    }
    const Index padded = in + before, first = padded < window ? 0 : strides_in(padded - window) + 1;
    const Index end = strides_in(padded) + 1, count = (end < output ? end : output) - first;
    return {first, count > 0 ? count : 0, padded - first * stride};
  }

  TFOPS_SHARED Index strides_in(Index length) const {
    return stride <= 2 ? length >> (stride - 1) : length / stride;
  }
};
using Axis = BasicAxis<int64_t>;

template <class Index>
struct Pixel {
  Index depth, height, width;
};

template <class Index>
struct BasicWindows {
  BasicAxis<Index> depth, height, width;
  Index inner;

  TFOPS_SHARED Index input_plane() const { return input_index({depth.input, 0, 0}); }
  TFOPS_SHARED Index output_plane() const { return output_index({depth.output, 0, 0}); }
  TFOPS_SHARED Index input_index(Pixel<Index> at) const {
    return ((at.depth * height.input + at.height) * width.input + at.width) * inner;
  }
  TFOPS_SHARED Index output_index(Pixel<Index> at) const {
    return ((at.depth * height.output + at.height) * width.output + at.width) * inner;
  }
  // Of the first real element of a window.
  TFOPS_SHARED Index first_index(Pixel<Index> out) const {
    return input_index({depth.inputs_of(out.depth).first, height.inputs_of(out.height).first,
                        width.inputs_of(out.width).first});
  }

  // The rest serve only windows that have taps.
  TFOPS_SHARED int taps() const { return depth.window * height.window * width.window; }
  TFOPS_SHARED int tap(Pixel<Index> within) const {
    return (within.depth * height.window + within.height) * width.window + within.width;
  }
  // The index that a tap stands for is origin + offset. The origin may lie in the padding.
  TFOPS_SHARED Index origin(Pixel<Index> out) const {
    return input_index({depth.start(out.depth), height.start(out.height), width.start(out.width)});
  }
  TFOPS_SHARED Index offset(int tap) const {
    const int columns = width.window, rows = height.window, row = tap / columns;
    return input_index({row / rows * depth.dilation, row % rows * height.dilation,
                        tap % columns * width.dilation});
  }
};
using Windows = BasicWindows<int64_t>;

// Neither side is empty. Every pointer is to a contiguous tensor.
struct PoolCall {
  const char* op;  // the public name, for errors
  ScalarType dtype;
  int32_t device_index;
  int64_t planes;
  Windows windows;
  bool propagates_nans;
  const void* source;
  void* target;
  uint8_t* target_taps;  // max: null, or where the choices go
  const uint8_t* taps;   // the choices to read, unless they are indices
  const int64_t* indices;
  const void* wanted;  // find: a value for each window
  bool or_first;       // find: what a window without that value gives, its first index or none
};

template <class Value>
TFOPS_SHARED Value lowest() {
  using Limits = std::numeric_limits<Value>;
  return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
}

// A max of zero is always 0.0. Which of 0.0 and -0.0 wins a tie depends on the walk, and settling
// that term by term would cost the CPU's loops a third of their speed. Takes SIMD vectors too.
template <class V>
TFOPS_SHARED V without_negative_zero(V largest) {
  return largest + V{};
}

// Takes scalars or SIMD vectors.
template <class V>
TFOPS_SHARED auto is_wanted(V value, V wanted, bool nans_match) {
  return nans_match ? (value == wanted) | ((value != value) & (wanted != wanted))
                    : +(value == wanted);
}

// The index of the first element of a window that is wanted.
template <class T, class Index>
TFOPS_SHARED int64_t find_in_window(const BasicWindows<Index>& windows, const T* plane,
                                    Pixel<Index> out, Index channel, Accumulator<T> wanted,
                                    bool nans_match, bool or_first) {
  const auto depth = windows.depth.inputs_of(out.depth);
  const auto height = windows.height.inputs_of(out.height);
  const auto width = windows.width.inputs_of(out.width);
  for (Index d = 0; d < depth.count; ++d) {
    for (Index h = 0; h < height.count; ++h) {
      const Index row = windows.input_index({depth.first + d * windows.depth.dilation,
                                             height.first + h * windows.height.dilation, 0});
      for (Index w = 0; w < width.count; ++w) {
        const Index index = row + (width.first + w * windows.width.dilation) * windows.inner;
        if (is_wanted<Accumulator<T>>(plane[index + channel], wanted, nans_match)) {
          return index + channel;
        }
      }
    }
  }
  return or_first ? windows.first_index(out) + channel : kNoIndex;
}

// The bindings have refused every other dtype.
template <class Visit>
void visit_real(const PoolCall& call, const Visit& visit) {
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    if constexpr (!kIsComplex<T>) visit.template operator()<T>();
  });
}

template <class Visit>
void visit_float(const PoolCall& call, const Visit& visit) {
  visit_real(call, [&]<class T>() {
    if constexpr (!kIsInteger<T>) visit.template operator()<T>();
  });
}

// Equality does not depend on the sign, so one kernel serves both kinds of integer.
template <class T>
using Comparable =
    typename std::conditional_t<kIsInteger<T>, std::make_unsigned<T>, std::type_identity<T>>::type;

}  // namespace tfops
