// The running statistics of fused batch norm. Torch's own ops would take ten calls for them.
#include <torch/csrc/stable/library.h>

#include <optional>
#include <tuple>

#include "common/tensors.h"

namespace tfops::cpu {
namespace {

using Optional = std::optional<Tensor>;
constexpr const char* kOp = "_channel_running";

Tensor dense_like(const char* name, const Tensor& tensor, const Tensor& mean) {
  check_like(kOp, name, tensor, mean.sizes(), "mean", mean);
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

template <class T>
Tensor moved(const Tensor& mean, const Tensor& batch, Optional old, double factor, T correction) {
  const Tensor dense = dense_like("variance", batch, mean);
  if (old) old = dense_like("an old statistic", *old, mean);
  const Tensor result = allocate(mean, mean.sizes(), mean.scalar_type());
  const T* news = static_cast<const T*>(dense.const_data_ptr());
  const T* olds = old ? static_cast<const T*>(old->const_data_ptr()) : nullptr;
  T* out = static_cast<T*>(result.mutable_data_ptr());
  const T kept = 1 - factor, taken = factor;
  for (int64_t index = 0, count = result.numel(); index < count; ++index) {
    const T value = news[index] * correction;
    out[index] = olds ? kept * olds[index] + taken * value : value;
  }
  return result;
}

std::tuple<Tensor, Tensor> running(Tensor mean, Tensor variance, Optional old_mean,
                                   Optional old_variance, double factor, int64_t count) {
  const double correction = count > 1 ? double(count) / (count - 1) : count;
  const auto both = [&]<class T>(T one) {
    return std::tuple(moved<T>(mean, mean, old_mean, factor, one),
                      moved<T>(mean, variance, old_variance, factor, correction));
  };
  const ScalarType dtype = mean.scalar_type();
  if (dtype != ScalarType::Float && dtype != ScalarType::Double) {
    fail(kOp, ": mean must be float32 or float64, got ", dtype_name(dtype));
  }
  return dtype == ScalarType::Float ? both(1.0f) : both(1.0);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) { library.impl(kOp, TORCH_BOX(&running)); }

}  // namespace tfops::cpu
