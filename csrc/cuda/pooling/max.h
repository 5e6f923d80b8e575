// Max pooling, its choices, and moving values along them.
#pragma once

#include "cuda/pooling/pixels.h"

namespace tfops::cuda::pooling {

template <class T, bool kWritesTaps>
struct Largest {
  using Packed = T;
  static constexpr bool kTransposed = false;

  const T* source;
  T* target;
  uint8_t* target_taps;
  bool propagates_nans;

  template <int kSize, class Index>
  __device__ __forceinline__ void operator()(const BasicWindows<Index>& windows,
                                             const Place<Index>& place) const {
    using Value = Accumulator<T>;
    const T* plane = source + place.source_plane;
    auto best = make_pack<Value, kSize>([](int) { return lowest<Value>(); });
    auto taps = make_pack<uint32_t, kSize>([](int) { return kNoTap; });
    for_each_term<kTransposed>(
        windows, place, [&](Index index) { return load<kSize>(plane + index); },
        [&](const Pack<T, kSize>& pack, Pixel<Index>, uint32_t tap) {
#pragma unroll
          for (int lane = 0; lane < kSize; ++lane) {
            const Value value = pack[lane];
            const bool is_nan = propagates_nans & (value != value);
            bool wins = value > best[lane];
            if constexpr (kWritesTaps) {
              // The first -inf must win too, and a later NaN must not.
              wins |= ((taps[lane] == kNoTap) & (value == best[lane])) |
                      (is_nan & (best[lane] == best[lane]));
              taps[lane] = wins ? tap : taps[lane];
            } else {
              wins |= is_nan;
            }
            best[lane] = wins ? value : best[lane];
          }
        });
    store(target + place.target,
          make_pack<T, kSize>([&](int lane) { return without_negative_zero(best[lane]); }));
    if constexpr (kWritesTaps) {
      store(target_taps + place.target,
            make_pack<uint8_t, kSize>([&](int lane) { return taps[lane]; }));
    }
  }
};

template <class T>
struct Find {
  using Packed = void;
  static constexpr bool kTransposed = false;

  const T *source, *wanted;
  int64_t* target;
  bool nans_match, or_first;

  template <int kSize, class Index>
  __device__ __forceinline__ void operator()(const BasicWindows<Index>& windows,
                                             const Place<Index>& place) const {
    target[place.target] =
        find_in_window(windows, source + place.source_plane, place.pixel, place.channel,
                       wanted[place.target], nans_match, or_first);
  }
};

// Negative if the tap stands for nothing.
template <class Index>
__device__ __forceinline__ int64_t index_of(int tap, const BasicWindows<Index>& windows,
                                            const Place<Index>& place) {
  if (tap >= windows.taps()) return kNoIndex;
  return windows.origin(place.pixel) + windows.offset(tap) + place.channel;
}

struct Locate {
  using Packed = void;
  static constexpr bool kTransposed = false;

  const uint8_t* taps;
  int64_t* target;

  template <int kSize, class Index>
  __device__ __forceinline__ void operator()(const BasicWindows<Index>& windows,
                                             const Place<Index>& place) const {
    const int64_t index = index_of(taps[place.target], windows, place);
    target[place.target] = index < 0 ? windows.first_index(place.pixel) + place.channel : index;
  }
};

// Anyone may have written the choices, so each is checked against the plane.
template <class T>
struct Gather {
  using Packed = void;
  static constexpr bool kTransposed = false;

  const T* source;
  const uint8_t* taps;
  const int64_t* indices;
  T* target;

  template <int kSize, class Index>
  __device__ __forceinline__ void operator()(const BasicWindows<Index>& windows,
                                             const Place<Index>& place) const {
    const int64_t index =
        taps ? index_of(taps[place.target], windows, place) : indices[place.target];
    const bool is_inside = index >= 0 && index < windows.input_plane();
    target[place.target] = is_inside ? source[place.source_plane + index] : T{};
  }
};

// Each input asks every window that covers it whether it was the choice.
template <class T, class Choice>
struct Scatter {
  static constexpr bool kReadsTaps = std::is_same_v<Choice, uint8_t>;
  using Packed = std::conditional_t<kReadsTaps, T, void>;
  static constexpr bool kTransposed = true;

  const T* source;
  const Choice* choices;
  T* target;

  template <int kSize>
  struct Fetched {
    Pack<T, kSize> values;
    Pack<Choice, kSize> choices;
  };

  template <int kSize, class Index>
  __device__ __forceinline__ void operator()(const BasicWindows<Index>& windows,
                                             const Place<Index>& place) const {
    using Value = Accumulator<T>;
    const T* plane = source + place.source_plane;
    const Choice* plane_choices = choices + place.source_plane;
    const Index own_index = windows.input_index(place.pixel) + place.channel;
    Pack<Value, kSize> sums{};
    for_each_term<kTransposed>(
        windows, place,
        [&](Index index) {
          return Fetched<kSize>{load<kSize>(plane + index), load<kSize>(plane_choices + index)};
        },
        [&](const Fetched<kSize>& fetched, Pixel<Index>, uint32_t tap) {
          const Choice own = kReadsTaps ? Choice(tap) : Choice(own_index);
#pragma unroll
          for (int lane = 0; lane < kSize; ++lane) {
            sums[lane] += fetched.choices[lane] == own ? Value(fetched.values[lane]) : Value(0);
          }
        });
    store(target + place.target, make_pack<T, kSize>([&](int lane) { return sums[lane]; }));
  }
};

}  // namespace tfops::cuda::pooling
