// The packs that a Plan gives to one thread.
#pragma once

#include "cuda/batch_norm/plan.h"

namespace tfops::cuda {

template <int kSize>
struct Share {
  int64_t part, group, unit;
  int slot, member;  // its team in the block, and its place in that team
  bool has_unit;
  int count;

  __device__ __forceinline__ explicit Share(const Plan& plan) {
    const int thread = threadIdx.x;
    slot = plan.by_columns ? thread % plan.teams : thread / plan.team;
    member = plan.by_columns ? thread / plan.teams : thread % plan.team;
    const unsigned unit_blocks = plan.unit_blocks;  // or the launch would have failed
    part = blockIdx.x / unit_blocks;
    const int64_t index = int64_t{blockIdx.x % unit_blocks} * plan.teams + slot;
    group = index / plan.units;
    unit = index - group * plan.units;
    has_unit = group < plan.layout.groups && member < plan.team;

    const int64_t first = part * plan.team * plan.steps + member;
    const int span = std::clamp<int64_t>(plan.packs - first, 0, plan.team * plan.steps);
    count = has_unit ? (span + plan.team - 1) / plan.team : 0;

    const int64_t run = first / plan.run_packs, runs_per_step = plan.team / plan.run_packs;
    in_run_ = first - run * plan.run_packs;
    position_ = plan.layout.start(group, 0) + unit * (plan.by_columns ? kSize : plan.layout.inner) +
                run * plan.run_stride + in_run_ * kSize;
    packs_per_step_ = plan.team - runs_per_step * plan.run_packs;
    stride_ = runs_per_step * plan.run_stride + packs_per_step_ * kSize;
  }

  // The position of the next pack.
  __device__ __forceinline__ int64_t position() const { return position_; }

  // The positions of the next packs, of which `wanted` exist. The others repeat the first, because
  // a branch would keep the loads apart.
  __device__ __forceinline__ Pack<int64_t, kBatch> take(const Plan& plan, int wanted) {
    const int64_t first = position_;
    return make_pack<int64_t, kBatch>([&](int step) {
      const int64_t position = step < wanted ? position_ : first;
      position_ += stride_;
      in_run_ += packs_per_step_;
      if (in_run_ >= plan.run_packs) {
        in_run_ -= plan.run_packs;
        position_ += plan.run_stride - plan.run_packs * kSize;
      }
      return position;
    });
  }

  // The channel, in its group, of each element of a pack.
  __device__ __forceinline__ Pack<int64_t, kSize> channels(const Plan& plan) const {
    int64_t channel = unit, in_channel = 0;
    if (plan.by_columns) {
      channel = unit * kSize / plan.layout.inner;
      in_channel = unit * kSize - channel * plan.layout.inner;
      channel %= plan.layout.channels;
    }
    return make_pack<int64_t, kSize>([&](int) {
      const int64_t current = channel;
      if (plan.by_columns && ++in_channel == plan.layout.inner) {
        in_channel = 0;
        channel = channel + 1 == plan.layout.channels ? 0 : channel + 1;
      }
      return current;
    });
  }

 private:
  int64_t position_, stride_, in_run_;
  int packs_per_step_;
};

template <class T, int kSize>
__device__ __forceinline__ Pack<Pack<T, kSize>, kBatch> load_batch(
    const void* array, const Pack<int64_t, kBatch>& positions) {
  return make_pack<Pack<T, kSize>, kBatch>(
      [&](int step) { return load<kSize>(static_cast<const T*>(array) + positions[step]); });
}

}  // namespace tfops::cuda
