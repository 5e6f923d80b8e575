// One launch finds where each output's taps start. Then each pass has a thread for each element of
// its result, which adds its taps in the CPU's order. So a gradient needs no atomics.
#include <torch/headeronly/macros/Macros.h>

#include "cuda/image/kernels.h"
#include "cuda/threads.h"

namespace tfops::cuda {
namespace {

// `starts` gets outputs + 1 entries for `down`, and then as many for `across`.
__global__ void __launch_bounds__(kBlockSize)
    starts_kernel(const Taps down, const Taps across, int64_t* starts) {
  const int64_t index = thread_index();
  const Taps taps = index <= down.outputs ? down : across;
  const int64_t output = index <= down.outputs ? index : index - down.outputs - 1;
  if (output > taps.outputs) return;
  int64_t low = 0, high = taps.count;
  while (low < high) {
    const int64_t middle = (low + high) >> 1;
    if (taps.targets[middle] < output) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  starts[index] = low;
}

// `in` is [outer, taps.inputs, inner], and `out` has `count` elements.
template <class T>
__global__ void __launch_bounds__(kBlockSize)
    mix_kernel(const T* in, float* out, const int64_t count, const int64_t inner, const Taps taps,
               const int64_t* starts) {
  const int64_t index = thread_index();
  if (index >= count) return;
  const int64_t item = index / inner, outer = item / taps.outputs;
  const int64_t output = item - outer * taps.outputs, first = starts[output];
  in += outer * taps.inputs * inner + (index - item * inner);
  float sum = 0;
  for (int64_t tap = first; tap < starts[output + 1]; ++tap) {
    const int64_t source = taps.sources[tap];
    const bool fits = source >= 0 && source < taps.inputs && taps.targets[tap] == output;
    CUDA_KERNEL_ASSERT(fits && "sources must be pixels of the images, and targets must rise");
    const float term = static_cast<float>(in[fits ? source * inner : 0]) * taps.weights[tap];
    sum = tap == first ? term : sum + term;
  }
  out[index] = sum;
}

}  // namespace

void resample(const ResampleCall& call) {
  Queue queue(call.op, call.device_index);
  const Taps &down = call.down, &across = call.across;
  const int64_t entries = down.outputs + across.outputs + 2;
  int64_t* starts = queue.scratch<int64_t>(entries);
  queue.launch(starts_kernel, entries, down, across, starts);

  // `height` and `width` are those of `out`.
  const auto pass = [&]<class T>(bool is_down, const T* in, float* out, int64_t height,
                                 int64_t width) {
    const int64_t count = call.batch * height * width * call.channels;
    queue.launch(mix_kernel<T>, count, in, out, count, call.channels * (is_down ? width : 1),
                 is_down ? down : across, is_down ? starts : starts + down.outputs + 1);
  };
  const bool is_rows_first = call.mixes_rows_first();
  const int64_t height = is_rows_first ? down.outputs : down.inputs;
  const int64_t width = is_rows_first ? across.inputs : across.outputs;
  float* between = queue.scratch<float>(call.batch * height * width * call.channels);
  visit_real_dtype(call.dtype, [&]<class T>() {
    pass(is_rows_first, static_cast<const T*>(call.images), between, height, width);
  });
  pass(!is_rows_first, static_cast<const float*>(between), call.out, down.outputs, across.outputs);
}

}  // namespace tfops::cuda
