// Average pooling and its transpose.
#pragma once

#include "cuda/pooling/pixels.h"

namespace tfops::cuda::pooling {

template <class T, bool kSpreads>
struct Average {
  using Packed = T;
  static constexpr bool kTransposed = kSpreads;

  const T* source;
  T* target;

  template <int kSize, class Index>
  __device__ __forceinline__ void operator()(const BasicWindows<Index>& windows,
                                             const Place<Index>& place) const {
    // Long sums come to the 64-bit kernel, where they do not stall.
    using Sum = std::conditional_t<sizeof(Index) == 8, double, Accumulator<T>>;
    const auto count = [&](Pixel<Index> out) {
      return Sum(windows.depth.inputs_of(out.depth).count *
                 windows.height.inputs_of(out.height).count *
                 windows.width.inputs_of(out.width).count);
    };
    const T* plane = source + place.source_plane;
    Pack<Sum, kSize> sums{};
    for_each_term<kTransposed>(
        windows, place, [&](Index index) { return load<kSize>(plane + index); },
        [&](const Pack<T, kSize>& pack, Pixel<Index> pixel, uint32_t) {
          const Sum weight = kSpreads ? 1 / count(pixel) : 1;
#pragma unroll
          for (int lane = 0; lane < kSize; ++lane)
            sums[lane] += Accumulator<T>(pack[lane]) * weight;
        });
    const Sum divisor = kSpreads ? 1 : count(place.pixel);
    store(target + place.target,
          make_pack<T, kSize>([&](int lane) { return Accumulator<T>(sums[lane] / divisor); }));
  }
};

}  // namespace tfops::cuda::pooling
