// Every pooling kernel gives a thread one pack of channels of one target pixel, and lets the caches
// serve the overlap of windows. Transposes gather too, so nothing is atomic and sums repeat.
#pragma once

#include <bit>
#include <vector>

#include "common/pooling/call.h"
#include "cuda/pack.h"
#include "cuda/threads.h"

// The emulator lowers this, to reach the 64-bit kernels with small tensors.
#ifndef TFOPS_LARGEST_32_BIT_INDEX
#define TFOPS_LARGEST_32_BIT_INDEX INT32_MAX
#endif

namespace tfops::cuda::pooling {

template <class Index>
struct Divisor {
  Index value;

  explicit Divisor(int64_t value) : value(value) {}
  __device__ __forceinline__ Index quotient(Index number) const { return number / value; }
};

// Multiplies by a rounded-up reciprocal, which is exact for numbers from 0 to 2^31 - 1.
template <>
struct Divisor<int32_t> {
  int32_t value;
  uint32_t shift, multiplier;

  explicit Divisor(int64_t value)
      : value(value),
        shift(31 + std::bit_width(uint64_t(value - 1))),
        multiplier((uint64_t{1} << shift) / value + 1) {}
  __device__ __forceinline__ int32_t quotient(int32_t number) const {
    return uint64_t(uint32_t(number)) * multiplier >> shift;
  }
};

// What one thread computes.
template <class Index>
struct Place {
  int64_t source_plane;  // where the plane starts, in the whole source
  int64_t target;        // where the pack starts, in the whole target
  Pixel<Index> pixel;
  Index channel;
};

template <class Index>
struct Grid {
  BasicWindows<Index> windows;
  Divisor<Index> packs, width, height, depth;
  int64_t source_plane, first_plane, first_target, threads;
};

template <int kSize, class Index, class Compute>
__global__ void __launch_bounds__(kBlockSize, 3)
    pixel_kernel(const Grid<Index> grid, const Compute compute) {
  if (thread_index() >= grid.threads) return;
  Index rest = thread_index();
  const auto take = [&](const Divisor<Index>& size) {
    const Index whole = rest;
    rest = size.quotient(whole);
    return whole - rest * size.value;
  };
  const Index pack = take(grid.packs), w = take(grid.width), h = take(grid.height);
  const Index d = take(grid.depth);
  const Place<Index> place{(grid.first_plane + rest) * grid.source_plane,
                           grid.first_target + thread_index() * kSize,
                           {d, h, w},
                           pack * kSize};
  compute.template operator()<kSize>(grid.windows, place);
}

// Each launch takes as many whole planes as 32 bits can number.
template <class Index>
std::vector<Grid<Index>> plan_grids(const PoolCall& call, bool is_transposed, int pack_size) {
  const auto narrow = [](const Axis& axis) {
    return BasicAxis<Index>{Index(axis.input),  Index(axis.output),   Index(axis.window),
                            Index(axis.stride), Index(axis.dilation), Index(axis.before)};
  };
  const auto size = [&](const Axis& axis) {
    return Divisor<Index>(is_transposed ? axis.input : axis.output);
  };
  const auto& [depth, height, width, inner] = call.windows;
  const BasicWindows<Index> windows{narrow(depth), narrow(height), narrow(width), Index(inner)};
  int64_t source = call.windows.input_plane(), target = call.windows.output_plane();
  if (is_transposed) std::swap(source, target);
  std::vector<Grid<Index>> grids;
  const int64_t at_once = std::max<int64_t>(TFOPS_LARGEST_32_BIT_INDEX / target, 1);
  for (int64_t first = 0; first < call.planes; first += at_once) {
    const int64_t threads = std::min(at_once, call.planes - first) * (target / pack_size);
    grids.push_back({windows, Divisor<Index>(inner / pack_size), size(width), size(height),
                     size(depth), source, first, first * target, threads});
  }
  return grids;
}

template <int kSize, class Index, class Compute>
void launch(const PoolCall& call, const Compute& compute) {
  for (const Grid<Index>& grid : plan_grids<Index>(call, Compute::kTransposed, kSize)) {
    Queue(call.op, call.device_index)
        .launch(pixel_kernel<kSize, Index, Compute>, grid.threads, grid, compute);
  }
}

// With room for the sum of a few positions.
inline bool fits_32_bits(const Windows& windows) {
  int64_t largest = std::max(windows.input_plane(), windows.output_plane());
  for (const Axis& axis : {windows.depth, windows.height, windows.width}) {
    largest = std::max({largest, axis.window, axis.stride});
  }
  return largest <= TFOPS_LARGEST_32_BIT_INDEX / 4;
}

// Runs compute.template operator()<kSize>(windows, place) on the whole target. Compute::Packed is
// the type that it moves in packs, or void if it takes single elements.
template <class Compute>
void for_each_pack(const PoolCall& call, const Compute& compute, bool needs_64_bits = false) {
  using T = typename Compute::Packed;
  if (needs_64_bits || !fits_32_bits(call.windows)) return launch<1, int64_t>(call, compute);
  if constexpr (std::is_void_v<T>) {
    launch<1, int32_t>(call, compute);
  } else {
    const auto fits = [&](int size) {  // what we allocate ourselves is aligned
      return call.windows.inner % size == 0 &&
             reinterpret_cast<uintptr_t>(call.source) % (size * sizeof(T)) == 0 &&
             reinterpret_cast<uintptr_t>(call.taps) % size == 0;
    };
    visit_pack_size<T, Accumulator<T>>(fits,
                                       [&]<int kSize>() { launch<kSize, int32_t>(call, compute); });
  }
}

// Calls use(fetch(index), source pixel, tap) in row-major order, for each source pixel that the
// target depends on. `index` is that of the place's channel in the source plane.
template <bool kTransposed, class Index, class Fetch, class Use>
__device__ __forceinline__ void for_each_term(const BasicWindows<Index>& windows,
                                              const Place<Index>& place, const Fetch& fetch,
                                              const Use& use) {
  constexpr int kBatch = 3;  // loads in flight for each thread
  const auto span = [](const BasicAxis<Index>& axis, Index at) {
    return kTransposed ? axis.outputs_of(at) : axis.inputs_of(at);
  };
  // Unsigned, since it may wrap for a window that has no taps.
  const auto tap = [](const BasicAxis<Index>& axis, Span<Index> span, Index step) {
    return uint32_t(span.tap + step * (kTransposed ? -axis.stride : 1));
  };
  const Span<Index> depth = span(windows.depth, place.pixel.depth);
  const Span<Index> height = span(windows.height, place.pixel.height);
  const Span<Index> width = span(windows.width, place.pixel.width);
  const Index width_step = windows.width.dilation * windows.inner;
#pragma unroll 1
  for (Index d = 0; d < depth.count; ++d) {
#pragma unroll 1
    for (Index h = 0; h < height.count; ++h) {
      Pixel<Index> pixel{depth.first + d * windows.depth.dilation,
                         height.first + h * windows.height.dilation, width.first};
      const Index row =
          (kTransposed ? windows.output_index(pixel) : windows.input_index(pixel)) + place.channel;
      const uint32_t row_tap = (tap(windows.depth, depth, d) * uint32_t(windows.height.window) +
                                tap(windows.height, height, h)) *
                               uint32_t(windows.width.window);
#pragma unroll 1
      for (Index first = 0; first < width.count; first += kBatch) {
        // Loads that are not wanted repeat the last: a branch would keep the loads apart.
        decltype(fetch(row)) fetched[kBatch];
#pragma unroll
        for (int step = 0; step < kBatch; ++step) {
          fetched[step] = fetch(row + std::min<Index>(first + step, width.count - 1) * width_step);
        }
#pragma unroll
        for (int step = 0; step < kBatch; ++step) {
          if (first + step >= width.count) break;
          pixel.width = width.first + (first + step) * windows.width.dilation;
          use(fetched[step], pixel, row_tap + tap(windows.width, width, first + step));
        }
      }
    }
  }
}

}  // namespace tfops::cuda::pooling
