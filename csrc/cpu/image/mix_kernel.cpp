// The inner loop of both passes of a resize. lines.cpp deals with their order, and with threads.
#include <array>

#include "cpu/image/kernels.h"
#include "cpu/uncached.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

template <int kLanes, class T>
TFOPS_INLINE Vector<float, kLanes> load_floats(const T* source) {
  if constexpr (std::is_same_v<T, uint8_t> && kLanes > 1) {
    return __builtin_convertvector(load_bytes<int32_t, kLanes>(source), Vector<float, kLanes>);
  } else {
    return load<float, kLanes>(source);
  }
}

// As fill_row. Only the two ends of the row, which may not be aligned, go through the caches.
template <class Shape, class Compute>
TFOPS_INLINE void write_row(float* row, int64_t width, bool streams, const Compute& compute) {
  constexpr int kLanes = Shape::kLanes;
  if constexpr (Shape::kVectors == 0 && kCanStoreUncached<Vector<float, kLanes>>) {
    if (streams) {
      int64_t column = -reinterpret_cast<uintptr_t>(row) / sizeof(float) % kLanes;
      if (column > 0) store<kLanes>(row, compute(0));
      for (; column + kLanes <= width; column += kLanes) {
        store_uncached(row + column, compute(column));
      }
      if (column < width) store<kLanes>(row + width - kLanes, compute(width - kLanes));
      return finish_uncached_stores();
    }
  }
  fill_row<Shape>(row, width, compute);
}

// With kTaps above 0, that is `count`, and the taps stay in registers.
template <int kTaps, class Shape, class T>
TFOPS_INLINE void sum_taps(const T* in, int64_t stride, float* out, int64_t width,
                           const int64_t* sources, const float* weights, int64_t count,
                           bool streams) {
  std::array<const T*, kTaps> own_inputs;
  std::array<float, kTaps> own_weights;
  TFOPS_UNROLL
  for (int tap = 0; tap < kTaps; ++tap) {
    own_inputs[tap] = in + sources[tap] * stride;
    own_weights[tap] = weights[tap];
  }
  write_row<Shape>(out, width, streams, [&](int64_t column) TFOPS_INLINE_LAMBDA {
    const auto term = [&](int64_t tap) TFOPS_INLINE_LAMBDA {
      const T* input = kTaps ? own_inputs[tap] : in + sources[tap] * stride;
      return load_floats<Shape::kLanes>(input + column) * (kTaps ? own_weights[tap] : weights[tap]);
    };
    auto sum = term(0);
    if constexpr (kTaps > 0) {
      TFOPS_UNROLL
      for (int tap = 1; tap < kTaps; ++tap) sum += term(tap);
    } else {
      for (int64_t tap = 1; tap < count; ++tap) sum += term(tap);
    }
    return sum;
  });
}

template <class Shape, class T>
void mix(const void* data, int64_t stride, float* out, int64_t width, const Sums& sums) {
  const T* in = static_cast<const T*>(data);
  const auto [outputs, starts, all_sources, all_weights, streams] = sums;
  width = Shape::known(width);
  constexpr bool kIsFloat = std::is_same_v<T, float>;
  for (int64_t output = 0; output < outputs; ++output, out += width) {
    const int64_t count = starts[output + 1] - starts[output];
    const int64_t* sources = all_sources + starts[output];
    const float* weights = all_weights + starts[output];
    if (count == 1) {
      sum_taps<1, Shape>(in, stride, out, width, sources, weights, count, streams);
    } else if (kIsFloat && count == 2) {
      sum_taps<2, Shape>(in, stride, out, width, sources, weights, count, streams);
    } else if (kIsFloat && count == 4) {
      sum_taps<4, Shape>(in, stride, out, width, sources, weights, count, streams);
    } else if (count > 0) {
      sum_taps<0, Shape>(in, stride, out, width, sources, weights, count, streams);
    } else {
      fill_row<Shape>(out, width, [](int64_t) { return Vector<float, Shape::kLanes>{}; });
    }
  }
}

}  // namespace

// Other dtypes than float32 come only as whole lines, so they need no loops for narrow pixels.
Mix mix_loop(ScalarType dtype, int64_t width) {
  if (dtype == ScalarType::Float) {
    return visit_row_shape<float>(width,
                                  []<class Shape>(Shape) -> Mix { return mix<Shape, float>; });
  }
  constexpr int kLanes = kMaxLanes<float>;
  Mix found = nullptr;
  visit_real_dtype(dtype, [&]<class T>() {
    found = width < kLanes ? mix<RowShape<1, 0>, T> : mix<RowShape<kLanes, 0>, T>;
  });
  return found;
}

}  // namespace tfops::cpu::TFOPS_ISA
