#include "cpu/tensors.h"

#include "common/macros.h"

namespace tfops::cpu {
namespace {

constexpr size_t kLeastRecycledBytes = 1 << 20;
// The accelerator's, if it is loaded. The stable ABI cannot replace a storage's memory.
void (*recycle)(AtenTensorHandle) = nullptr;

}  // namespace

void will_fill(const Tensor& tensor) {
  const size_t bytes = tensor.numel() * tensor.element_size();
  if (bytes < kLeastRecycledBytes) return;
  if (recycle) recycle(tensor.get());
  prefer_huge_pages(tensor.mutable_data_ptr(), bytes);
}

}  // namespace tfops::cpu

TFOPS_EXPORT void tfops_set_recycler(void (*recycle)(AtenTensorHandle)) {
  tfops::cpu::recycle = recycle;
}
