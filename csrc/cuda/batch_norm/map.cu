// A per-channel affine map: normalisation, and every gradient that has the shape of x.
#include "common/batch_norm/math.h"
#include "cuda/batch_norm/kernels.h"
#include "cuda/batch_norm/share.h"

namespace tfops::cuda {
namespace {

// Blocks beyond the plan's move the running statistics. Nothing else in the launch reads what they
// write, so their order does not matter.
template <class T, int kSize, bool kHasOther>
__global__ void __launch_bounds__(kBlockSize, 2)
    map_kernel(const ChannelMapCall call, const Plan plan, const RunningCall running) {
  using Value = Accumulator<T>;
  if (const int64_t channel = thread_index() - plan.threads(); channel >= 0) {
    if (channel < running.channels) move_statistics<Value>(running, channel);
    return;
  }
  Share<kSize> share(plan);
  if (share.count == 0) return;
  const auto channels = share.channels(plan);
  const auto maps = make_pack<Coefficients<Value>, kSize>([&](int index) {
    return coefficients_of<Value>(call, share.group * plan.layout.channels + channels[index]);
  });

  for (int left = share.count; left > 0; left -= kBatch) {
    const auto positions = share.take(plan, left);
    const auto x = load_batch<T, kSize>(call.x, positions);
    const auto other = kHasOther ? load_batch<T, kSize>(call.other, positions) : x;
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      const auto out = make_pack<T, kSize>([&](int index) {
        return maps[index].template apply<kHasOther>(x[step][index], other[step][index]);
      });
      if (step < left) store(static_cast<T*>(call.out) + positions[step], out);
    }
  }
}

template <class Value>
__global__ void move_kernel(const RunningCall call) {
  if (thread_index() < call.channels) move_statistics<Value>(call, thread_index());
}

}  // namespace

size_t channel_alignment(const ChannelCall& call) {
  return make_plan(call).pack_size * element_bytes(call);
}

void channel_map(const ChannelMapCall& call, const RunningCall& running) {
  const Queue queue(call.op, call.device_index);
  const Plan plan = make_plan(call);
  visit_plan(call, plan, [&]<class T, int kSize>() {
    queue.launch(call.other ? map_kernel<T, kSize, true> : map_kernel<T, kSize, false>,
                 plan.threads() + running.channels, call, plan, running);
  });
}

void channel_move(const RunningCall& call) {
  const Queue queue(call.op, call.device_index);
  queue.launch(call.is_double ? move_kernel<double> : move_kernel<float>, call.channels, call);
}

}  // namespace tfops::cuda
