// A thread writes one pack. All threads take the same function and the same way to read, so those
// branches cost next to nothing, and there is one kernel to compile for each dtype.
#include <cmath>

#include "common/elementwise/math.h"
#include "cuda/elementwise/kernels.h"
#include "cuda/pack.h"
#include "cuda/threads.h"

namespace tfops::cuda {
namespace {

template <class T>
constexpr int kPackSize = std::min<int>(kAccessBytes / sizeof(T), 8);

// Whether the elements of every whole pack are adjacent and aligned.
template <class T>
bool has_packs(const Operand& operand) {
  constexpr int kSize = kPackSize<T>;
  const auto is_aligned = [](Operand::Dim dim) { return dim.stride % kSize == 0; };
  return reinterpret_cast<uintptr_t>(operand.data) % (kSize * sizeof(T)) == 0 &&
         operand.dims[0].stride == 1 && (operand.rank == 1 || operand.dims[0].size % kSize == 0) &&
         std::all_of(operand.dims + 1, operand.dims + operand.rank, is_aligned);
}

// The last element stands in for any past the end.
template <class T, int kSize>
__device__ __forceinline__ Pack<T, kSize> read(const Operand& operand, bool is_pack, int64_t start,
                                               int64_t last) {
  const T* data = static_cast<const T*>(operand.data);
  if (is_pack) return load<kSize>(data + operand.offset(start));
  return make_pack<T, kSize>(
      [&](int index) { return data[operand.offset(std::min(start + index, last))]; });
}

template <class T>
__global__ void __launch_bounds__(kBlockSize)
    gradient_kernel(const GradCall call, const bool point_has_packs, const bool grad_has_packs) {
  using Value = Accumulator<T>;
  constexpr int kSize = kPackSize<T>;
  const int64_t start = thread_index() * kSize, last = call.count - 1;
  if (start > last) return;
  const bool is_whole = start + kSize <= call.count;
  const auto point = read<T, kSize>(call.point, is_whole && point_has_packs, start, last);
  const auto grad = read<T, kSize>(call.grad, is_whole && grad_has_packs, start, last);

  Pack<T, kSize> out{};
  visit_function<T>(call.function, [&]<Function kFunction>() {
    const Value alpha = kFunction == Function::kLeakyRelu ? call.alpha : 0;
    const auto exp = [](auto x) { return std::exp(x); };
    out = make_pack<T, kSize>([&](int index) {
      return gradient<kFunction, Value, Value>(point[index], grad[index], alpha, exp);
    });
  });

  T* target = static_cast<T*>(call.out) + start;
  if (is_whole) return store(target, out);
#pragma unroll
  for (int index = 0; index < kSize; ++index) {
    if (start + index <= last) target[index] = out[index];
  }
}

}  // namespace

void elementwise_gradient(const GradCall& call) {
  const Queue queue(call.op, call.device_index);
  visit_dtype(call.dtype, call.op, [&]<class T>() {
    queue.launch(gradient_kernel<T>, ceil_div(call.count, kPackSize<T>), call,
                 has_packs<T>(call.point), has_packs<T>(call.grad));
  });
}

}  // namespace tfops::cuda
