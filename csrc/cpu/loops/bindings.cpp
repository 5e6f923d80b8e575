#include <torch/csrc/stable/library.h>

#include "cpu/loops/kernels.h"
#include "cpu/tensors.h"

namespace tfops::cpu {
namespace {

constexpr const char* op = "_step_product";

Matrix as_matrix(const char* name, const Tensor& tensor) {
  if (tensor.dim() != 2 || tensor.scalar_type() != ScalarType::Float) {
    fail(op, ": ", name, " must be a float32 matrix, got ", dtype_name(tensor.scalar_type()),
         " of shape ", shape_text(tensor.sizes()));
  }
  return {static_cast<const float*>(tensor.const_data_ptr()), tensor.stride(0), tensor.stride(1)};
}

// The shares are fixed, unlike those of run_tasks, so that each thread finds its data in its own
// cache at the next step.
void share_out(const ProductCall& call) {
  constexpr int64_t kTermsPerThread = 1 << 17, kCachedElements = 1 << 16, kWidestPanel = 32;
  const auto multiply = TFOPS_ACTIVE_KERNEL(multiply);
  const int64_t terms_per_row = call.depth * call.columns;
  // Inductor's kernels before and after share out rows too.
  if (terms_per_row <= kCachedElements || call.columns <= kWidestPanel) {
    const int64_t grain = std::max<int64_t>(kTermsPerThread / terms_per_row, 4);
    return torch::stable::parallel_for(0, call.rows, grain, [&](int64_t begin, int64_t end) {
      multiply(call, {begin, end}, {0, call.columns});
    });
  }
  const int64_t panels = ceil_div(call.columns, kWidestPanel);
  torch::stable::parallel_for(0, panels, 1, [&](int64_t begin, int64_t end) {
    multiply(call, {0, call.rows},
             {begin * kWidestPanel, std::min(end * kWidestPanel, call.columns)});
  });
}

Tensor step_product(Tensor x, Tensor y) {
  ProductCall call{as_matrix("x", x), as_matrix("y", y), nullptr, x.size(0), x.size(1), y.size(1)};
  if (y.size(0) != call.depth) {
    fail(op, ": cannot multiply shapes ", shape_text(x.sizes()), " and ", shape_text(y.sizes()));
  }
  const Tensor out = allocate(x, {call.rows, call.columns}, ScalarType::Float);
  call.out = static_cast<float*>(out.mutable_data_ptr());
  if (call.depth == 0 || call.columns == 0) {
    std::fill_n(call.out, out.numel(), 0.0f);
  } else {
    share_out(call);
  }
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) { library.impl(op, TORCH_BOX(&step_product)); }

}  // namespace tfops::cpu
