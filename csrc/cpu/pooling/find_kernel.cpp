// Finds a given value in each window. This serves what taps cannot: large windows, integers, and
// values that come from the caller.
#include "cpu/pooling/kernels.h"
#include "cpu/pooling/runs.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

constexpr int64_t kBlock = 256;

// As find_in_window, for up to kBlock channels. The plane's indices must fit in a lane.
template <class T>
void find_channels(const PoolCall& call, const T* plane, Pixel<int64_t> out, Range channels,
                   const T* wanted, int64_t* target) {
  using Value = Accumulator<T>;
  using Index = LaneIndex<Value>;
  constexpr int kLanes = kMaxLanes<Value>;
  const Windows windows = call.windows;
  const bool nans_match = call.propagates_nans;
  const int64_t size = channels.size(), first = windows.first_index(out) + channels.begin;
  const Pixel counts{windows.depth.inputs_of(out.depth).count,
                     windows.height.inputs_of(out.height).count,
                     windows.width.inputs_of(out.width).count};
  Index found[kBlock];  // less the channel's place in the block
  std::fill_n(found, size, call.or_first ? first : kNoIndex);
  for (int64_t d = counts.depth; d-- > 0;) {  // backwards, so that the first has the last word
    for (int64_t h = counts.height; h-- > 0;) {
      for (int64_t w = counts.width; w-- > 0;) {
        const int64_t index =
            first + windows.input_index({d * windows.depth.dilation, h * windows.height.dilation,
                                         w * windows.width.dilation});
        for (int64_t next = 0; next < size; next += kLanes) {
          const int64_t at = std::min(next, size - kLanes);
          const auto matches = is_wanted(load<Value, kLanes>(plane + index + at),
                                         load<Value, kLanes>(wanted + at), nans_match);
          store<kLanes>(found + at,
                        matches ? splat<kLanes, Index>(index) : load<Index, kLanes>(found + at));
        }
      }
    }
  }
  for (int64_t at = 0; at < size; ++at) target[at] = found[at] < 0 ? kNoIndex : found[at] + at;
}

template <class T>
void find_in_runs(const PoolCall& call, int64_t length) {
  constexpr int64_t kPiece = kNoTap / kStep * kStep;
  const int64_t per_plane = call.windows.output_plane();
  run_ranges(call.planes * per_plane, kScalarCost + length * sizeof(T), [&](Range runs) {
    for (int64_t index = runs.begin; index < runs.end; ++index) {
      const T* run = static_cast<const T*>(call.source) + index * length;
      const Accumulator<T> wanted = static_cast<const T*>(call.wanted)[index];
      const int64_t first = index % per_plane * length;
      int64_t found = call.or_first ? first : kNoIndex;
      for (int64_t next = 0; next < length; next += kPiece) {
        const int64_t at = std::min(next, length - kStep);
        const int place =
            find_in_run(run + at, std::min(length - at, kPiece), wanted, call.propagates_nans);
        if (place == kNoTap) continue;
        found = first + at + place;
        break;
      }
      static_cast<int64_t*>(call.target)[index] = found;
    }
  });
}

template <class T>
void find(const PoolCall& call) {
  if constexpr (!kIsInteger<T>) {
    const int64_t length = run_length(call.windows);
    if (length >= kStep) return find_in_runs<T>(call, length);
  }
  const int64_t ratio = call.windows.input_plane() / call.windows.output_plane();
  for_each_run(call, kScalarCost + 4 * ratio, [&](const Run& run) {
    const Windows windows = call.windows;
    const T* plane = static_cast<const T*>(call.source) + run.plane * windows.input_plane();
    const T* wanted = static_cast<const T*>(call.wanted) + run.offset;
    int64_t* target = static_cast<int64_t*>(call.target) + run.offset;
    const int64_t blocks = ceil_div(windows.inner, kBlock);
    for (Pixel out = run.first; out.width < run.first.width + run.pixels;
         ++out.width, wanted += windows.inner, target += windows.inner) {
      if constexpr (!kIsInteger<T>) {
        if (windows.inner >= kMaxLanes<Accumulator<T>> && windows.input_plane() <= INT32_MAX) {
          for (int64_t block = 0; block < blocks; ++block) {
            const Range channels = part_of(windows.inner, block, blocks);
            find_channels(call, plane, out, channels, wanted + channels.begin,
                          target + channels.begin);
          }
          continue;
        }
      }
      for (int64_t channel = 0; channel < windows.inner; ++channel) {
        target[channel] = find_in_window(windows, plane, out, channel, wanted[channel],
                                         call.propagates_nans, call.or_first);
      }
    }
  });
}

}  // namespace

void pool_find(const PoolCall& call) {
  visit_real(call, [&]<class T>() { find<Comparable<T>>(call); });
}

}  // namespace tfops::cpu::TFOPS_ISA
