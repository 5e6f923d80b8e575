// Two sums for each channel, in one pass: the moments of x, or what a gradient needs. A thread adds
// its few packs in the accumulator type. Teams, and then their entries, add in double and in order.
#include <bit>

#include "common/batch_norm/math.h"
#include "cuda/batch_norm/kernels.h"
#include "cuda/batch_norm/share.h"

namespace tfops::cuda {
namespace {

constexpr int kWarps = kBlockSize / kWarpSize;

// Each channel's sums so far, side by side.
struct Entries {
  Totals* data;
  int64_t per_channel;
};

// The whole warp must call this. `team` is a power of two.
__device__ __forceinline__ Totals add_across(int team, Totals totals) {
  for (int mask = team / 2; mask > 0; mask /= 2) totals += shuffle_xor(totals, mask);
  return totals;
}

template <class T, int kSize, bool kMoments>
__device__ __forceinline__ Pack<Totals, kSize> sum_share(const ChannelSumsCall& call,
                                                         const Plan& plan, Share<kSize> share) {
  using Value = Accumulator<T>;
  Pack<Value, kSize> center{}, scale{}, first{}, second{};
  if constexpr (kMoments) {
    const auto x = load<kSize>(static_cast<const T*>(call.x) + share.position());
    center = make_pack<Value, kSize>([&](int index) { return as_pivot<Value>(x[index]); });
  } else {
    const auto channels = share.channels(plan);
#pragma unroll
    for (int index = 0; index < kSize; ++index) {
      const int64_t channel = share.group * plan.layout.channels + channels[index];
      center[index] = element_or<Value>(call.center, channel, 0);
      scale[index] = element_or<Value>(call.scale, channel, 1);
    }
  }

  for (int left = share.count; left > 0; left -= kBatch) {
    const auto positions = share.take(plan, left);
    const auto x = load_batch<T, kSize>(call.x, positions);
    const auto grad = kMoments ? x : load_batch<T, kSize>(call.grad, positions);
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      // A branch around a missing pack would draw its loads away from the others.
#pragma unroll
      for (int index = 0; index < kSize; ++index) {
        Value one = first[index], two = second[index];
        add_terms<kMoments, Value>(x[step][index], grad[step][index], center[index], one, two);
        first[index] = step < left ? one : first[index];
        second[index] = step < left ? two : second[index];
      }
      if (!kMoments && call.scaled && step < left) {
        store(static_cast<T*>(call.scaled) + positions[step], make_pack<T, kSize>([&](int index) {
                return Value(grad[step][index]) * scale[index];
              }));
      }
    }
  }

  const auto channels = share.channels(plan);
  return make_pack<Totals, kSize>([&](int index) {
    const Totals totals{first[index], second[index]};
    if (!kMoments) return totals;
    const double pivot = channel_pivot<T>(call, share.group, channels[index]);
    return shifted(totals, share.count, center[index] - pivot);
  });
}

// Each warp adds up the columns of some channels. The whole block must call this.
template <int kSize>
__device__ __forceinline__ void fold_columns(const Plan& plan, int64_t part,
                                             const Totals (&of_unit)[kSize][kBlockSize],
                                             Entries entries) {
  const int channels = plan.layout.channels, inner = plan.layout.inner;
  const int columns = int(plan.run_stride) / channels, lane = threadIdx.x % kWarpSize;
  for (int channel = threadIdx.x / kWarpSize; channel < channels; channel += kWarps) {
    Totals total{};
    for (int nth = lane; nth < columns; nth += kWarpSize) {
      const int column = (nth / inner * channels + channel) * inner + nth % inner;
      total += of_unit[column % kSize][column / kSize];
    }
    total = add_across(kWarpSize, total);
    if (lane == 0) entries.data[channel * entries.per_channel + part] = total;
  }
}

// By columns, a channel has an entry for each part of each of its columns, unless they are folded.
template <int kSize>
__device__ __forceinline__ void write_columns(const Plan& plan, const Share<kSize>& share,
                                              const Pack<Totals, kSize>& totals, Entries entries) {
  __shared__ Totals of_thread[kSize][kBlockSize];
#pragma unroll
  for (int index = 0; index < kSize; ++index) of_thread[index][threadIdx.x] = totals[index];
  __syncthreads();
  const ChannelLayout& layout = plan.layout;
  for (int index = share.member; share.has_unit && index < kSize; index += plan.team) {
    Totals total{};
    for (int member = 0; member < plan.team; ++member) {
      total += of_thread[index][member * plan.teams + share.slot];
    }
    if (plan.folds_columns()) {
      of_thread[index][share.slot] = total;  // which this thread alone has read
      continue;
    }
    const int64_t column = share.unit * kSize + index, run = column / layout.inner;
    const int64_t channel = share.group * layout.channels + run % layout.channels;
    const int64_t nth = run / layout.channels * layout.inner + column % layout.inner;
    entries.data[channel * entries.per_channel + nth * plan.parts + share.part] = total;
  }
  if (!plan.folds_columns()) return;
  __syncthreads();
  fold_columns(plan, share.part, of_thread, entries);
}

template <class T, int kSize, bool kMoments>
__global__ void __launch_bounds__(kBlockSize, 2)
    sums_kernel(const ChannelSumsCall call, const Plan plan, const Entries entries) {
  const Share<kSize> share(plan);
  Pack<Totals, kSize> totals{};
  if (share.count > 0) totals = sum_share<T, kSize, kMoments>(call, plan, share);
  if (plan.by_columns) return write_columns(plan, share, totals, entries);

#pragma unroll
  for (int index = 1; index < kSize; ++index) totals[0] += totals[index];
  const Totals total = add_across(plan.team, totals[0]);
  if (share.has_unit && share.member == 0) {
    entries.data[(share.group * plan.units + share.unit) * plan.parts + share.part] = total;
  }
}

// The entries that a thread loads before it adds any.
constexpr int kEntriesPerStep = 16;

// A team of up to a block adds a channel's entries, and finishes the channel.
template <class T>
__global__ void merge_kernel(const ChannelSumsCall call, const Entries entries, int team) {
  const int64_t channel = thread_index() / team, count = entries.per_channel;
  const int member = threadIdx.x % team, warp = threadIdx.x / kWarpSize;
  const bool has_channel = channel < call.layout.all_channels();
  Totals total{};
  for (int64_t first = member; has_channel && first < count; first += team * kEntriesPerStep) {
#pragma unroll
    for (int step = 0; step < kEntriesPerStep; ++step) {
      const int64_t nth = first + step * team;
      const Totals entry = entries.data[channel * count + (nth < count ? nth : 0)];
      total += nth < count ? entry : Totals{};
    }
  }
  total = add_across(team < kWarpSize ? team : kWarpSize, total);
  __shared__ Totals of_warp[kWarps];
  if (team > kWarpSize) {
    if (threadIdx.x % kWarpSize == 0) of_warp[warp] = total;
    __syncthreads();
  }
  if (!has_channel || member != 0) return;
  for (int other = 1; other < team / kWarpSize; ++other) total += of_warp[warp + other];
  write_totals<T>(call, channel / call.layout.channels, channel % call.layout.channels, total);
}

}  // namespace

void channel_sums(const ChannelSumsCall& call) {
  Queue queue(call.op, call.device_index);
  const Plan plan = make_plan(call);
  const bool keeps_columns = plan.by_columns && !plan.folds_columns();
  const int64_t columns = keeps_columns ? plan.run_stride / call.layout.channels : 1;
  const int64_t channels = call.layout.all_channels(), per_channel = columns * plan.parts;
  const Entries entries{queue.scratch<Totals>(channels * per_channel), per_channel};
  const uint64_t threads = ceil_div(per_channel, kEntriesPerStep);
  const int team = std::min<uint64_t>(std::bit_ceil(threads), kBlockSize);
  visit_plan(call, plan, [&]<class T, int kSize>() {
    queue.launch(call.grad ? sums_kernel<T, kSize, false> : sums_kernel<T, kSize, true>,
                 plan.threads(), call, plan, entries);
    queue.launch(merge_kernel<T>, channels * team, call, entries, team);
  });
}

}  // namespace tfops::cuda
