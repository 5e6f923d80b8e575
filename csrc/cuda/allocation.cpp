#include "cuda/allocation.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/util/shim_utils.h>

#include <algorithm>
#include <memory>

namespace tfops::cuda {

// The library's one use of torch beyond the stable ABI: `Tensor.new_empty`, as C++ calls it. The
// symbol spells out the signature and is weak, so a torch that changes it still loads the library.
namespace unstable {

struct Tensor {
  void* implementation;
  ~Tensor() {}  // so that it is returned as torch's is; torch deletes it
};

struct Sizes {
  const int64_t* data;
  size_t count;
};

using Nullopt = uint64_t;  // any small, empty std::optional is a register of zeros

[[gnu::weak, gnu::visibility("default")]] Tensor
    new_empty(AtenTensorHandle, Sizes, Nullopt, Nullopt, Nullopt, Nullopt) asm(
        "_ZN2at4_ops9new_empty4callERKNS_6TensorEN3c108ArrayRefINS5_6SymIntEEESt8optionalINS5_"
        "10ScalarTypeEES9_INS5_6LayoutEES9_INS5_6DeviceEES9_IbE");

}  // namespace unstable

void raise_why_allocation_fails(int32_t device_index, double bytes) {
  if (!unstable::new_empty) return;
  using Owner = std::unique_ptr<AtenTensorOpaque, decltype(&aoti_torch_delete_tensor_object)>;
  const int64_t none = 0, stride = 1, size = std::min(bytes, 0x1p61);
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(1, &none, &stride, aoti_torch_dtype_uint8(),
                                                  aoti_torch_device_type_cuda(), device_index,
                                                  &handle));
  const Owner like(handle, aoti_torch_delete_tensor_object);
  aoti_torch_delete_tensor_object(reinterpret_cast<AtenTensorHandle>(
      new unstable::Tensor(unstable::new_empty(like.get(), {&size, 1}, 0, 0, 0, 0))));
}

}  // namespace tfops::cuda
