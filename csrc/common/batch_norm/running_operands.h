// Checks the tensors of a RunningCall, and keeps the dense copies that it points to.
#pragma once

#include <optional>

#include "common/batch_norm/running.h"
#include "common/tensors.h"

namespace tfops {

class RunningOperands {
 public:
  struct Statistic {
    const Tensor& batch;
    const std::optional<Tensor>& old;
    const Tensor& moved;
  };

  RunningOperands(const char* op, Statistic mean, Statistic variance, double factor, int64_t count)
      : like_(mean.batch) {
    const ScalarType dtype = like_.scalar_type();
    if (dtype != ScalarType::Float && dtype != ScalarType::Double) {
      fail(op, ": mean must be float32 or float64, got ", dtype_name(dtype));
    }
    const bool is_double = dtype == ScalarType::Double;
    call_ = {op, like_.get_device_index(), is_double, like_.numel(), factor, count};
    call_.mean = pointers(mean);
    call_.variance = pointers(variance);
  }

  const RunningCall& call() const { return call_; }

 private:
  RunningCall::Statistic pointers(Statistic statistic) {
    check("a moved statistic", statistic.moved);
    if (!statistic.moved.is_contiguous()) fail(call_.op, ": a moved statistic must be contiguous");
    return {dense("variance", statistic.batch),
            statistic.old ? dense("an old statistic", *statistic.old) : nullptr,
            statistic.moved.mutable_data_ptr()};
  }

  const void* dense(const char* name, const Tensor& tensor) {
    check(name, tensor);
    if (tensor.is_contiguous()) return tensor.const_data_ptr();
    return copies_.emplace_back(tfops::contiguous(tensor)).const_data_ptr();
  }

  void check(const char* name, const Tensor& tensor) const {
    check_like(call_.op, name, tensor, like_.sizes(), "mean", like_);
  }

  const Tensor& like_;
  RunningCall call_;
  std::vector<Tensor> copies_;
};

}  // namespace tfops
