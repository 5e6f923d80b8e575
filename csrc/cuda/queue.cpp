#include "cuda/queue.h"

#include <algorithm>
#include <utility>

#include "common/errors.h"
#include "cuda/allocation.h"

// The emulator guards the gaps between arrays that share an allocation.
#ifndef TFOPS_FORBID_MEMORY
#define TFOPS_FORBID_MEMORY(memory, bytes)
#define TFOPS_ALLOW_MEMORY(memory, bytes)
#endif

namespace tfops::cuda {

constexpr size_t kScratchAlignment = 256;

Queue::Queue(const char* op, int32_t device_index)
    : op_(op), device_index_(device_index), guard_(device_index) {
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index, &stream));
  stream_ = static_cast<cudaStream_t>(stream);
}

int64_t Queue::cache_bytes() const {
  int bytes;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrL2CacheSize, device_index_));
  return bytes;
}

static const char* advice(cudaError_t status) {
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
      return "; reinstall torch_tfops with this GPU in TORCH_CUDA_ARCH_LIST";
    case cudaErrorUnsupportedPtxVersion:
      return "; this build has only PTX for this GPU, and the driver is older than the nvcc that "
             "wrote it. Update the driver, or reinstall torch_tfops with this GPU in "
             "TORCH_CUDA_ARCH_LIST";
    case cudaErrorInsufficientDriver:
      return "; the driver is older than the nvcc that built torch_tfops. Update the driver, or "
             "reinstall with the nvcc of torch.version.cuda";
    default:
      return "";
  }
}

void Queue::check(cudaError_t status) const {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or CUB would report it again in the next call
  fail<std::runtime_error>(op_, ": CUDA error: ", cudaGetErrorString(status), advice(status));
}

void Queue::fill_with_zeros(void* memory, int64_t bytes) const {
  check(cudaMemsetAsync(memory, 0, bytes, stream_));
}

void Queue::expect_scratch(int64_t bytes) { expected_bytes_ = bytes + 8 * kScratchAlignment; }

void* Queue::allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  if (bytes > spare_.size()) {
    const size_t size = std::max(bytes, std::exchange(expected_bytes_, 0));
    spare_ = {borrow_from_torch(size), size};
    TFOPS_FORBID_MEMORY(spare_.data(), size);
  }
  void* memory = spare_.data();
  const size_t with_gap = (bytes / kScratchAlignment + 1) * kScratchAlignment;
  spare_ = spare_.subspan(std::min(with_gap, spare_.size()));
  TFOPS_ALLOW_MEMORY(memory, bytes);
  return memory;
}

char* Queue::borrow_from_torch(size_t bytes) {
  void* memory;
  if (aoti_torch_cuda_caching_allocator_raw_alloc(bytes, &memory) != AOTI_TORCH_SUCCESS) {
    raise_why_allocation_fails(device_index_, bytes);
    TORCH_ERROR_CODE_CHECK(aoti_torch_cuda_caching_allocator_raw_alloc(bytes, &memory));
  }
  return static_cast<char*>(scratch_.emplace_back(memory).get());
}

void Queue::Release::operator()(void* memory) const {
  aoti_torch_cuda_caching_allocator_raw_delete(memory);
}

cudaLaunchConfig_t Queue::configure(int64_t blocks, int block_size) const {
  if (blocks > INT32_MAX)
    fail<std::runtime_error>(op_, ": ", blocks, " blocks exceed CUDA's limit");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(block_size);
  config.stream = stream_;
  return config;
}

}  // namespace tfops::cuda
