// The inner loop of each function and dtype. blocks.cpp deals with strides and threads.
#include "common/elementwise/math.h"
#include "cpu/elementwise/kernels.h"
#include "cpu/exp.h"
#include "cpu/steps.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

template <Function kFunction, class T>
void loop(void* out, const void* point, const void* grad, int64_t count, double alpha,
          bool streams) {
  using Value = Accumulator<T>;
  const Value slope = kFunction == Function::kLeakyRelu ? alpha : 0;
  const auto exp = [](auto x) TFOPS_INLINE_LAMBDA { return exp_of_nonpositive<Value>(x); };
  const auto function = [=](auto point, auto grad) TFOPS_INLINE_LAMBDA {
    return gradient<kFunction>(point, grad, slope, exp);
  };
  const Arrays<T, true, true> arrays{static_cast<const T*>(point),
                                     static_cast<const T*>(grad),
                                     {static_cast<T*>(out), streams},
                                     kBytesAhead / sizeof(T)};
  if constexpr (std::is_floating_point_v<Value>) {
    int64_t index = arrays.apply_to_steps(count, [&](int) TFOPS_INLINE_LAMBDA { return function; });
    arrays.out.finish();
    for (; index < count; ++index) {
      arrays.template apply_at<1>(index, function);
      asm volatile("");  // vectorising this tail would only make code
    }
  } else {
    transform(arrays.out.data, count, function, arrays.x, arrays.other);
  }
}

}  // namespace

GradLoop gradient_loop(ScalarType dtype, Function function) {
  GradLoop found = nullptr;
  visit_dtype(dtype, GradCall::op, [&]<class T>() {
    visit_function<T>(function, [&]<Function kFunction>() { found = loop<kFunction, T>; });
  });
  return found;
}

}  // namespace tfops::cpu::TFOPS_ISA
