#include "cuda/queue.h"
#include "common/errors.h"

namespace tfops::cuda {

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

void Queue::check(cudaError_t status) const {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or CUB would report it again in the next call
  fail<std::runtime_error>(op_, ": CUDA error: ", cudaGetErrorString(status),
                           status == cudaErrorNoKernelImageForDevice
                               ? "; reinstall torch_tfops with this GPU in TORCH_CUDA_ARCH_LIST"
                               : "");
}

void Queue::fill_with_zeros(void* memory, int64_t bytes) const {
  check(cudaMemsetAsync(memory, 0, bytes, stream_));
}

void* Queue::allocate(int64_t bytes) {
  if (bytes == 0) return nullptr;
  void* memory;
  if (aoti_torch_cuda_caching_allocator_raw_alloc(bytes, &memory) != AOTI_TORCH_SUCCESS) {
    throw std::bad_alloc();
  }
  return scratch_.emplace_back(memory).get();
}

void Queue::Release::operator()(void* memory) const {
  aoti_torch_cuda_caching_allocator_raw_delete(memory);
}

cudaLaunchConfig_t Queue::configure(int64_t threads) const {
  const int64_t blocks = ceil_div(threads, kBlockSize);
  if (blocks > INT32_MAX)
    fail<std::runtime_error>(op_, ": ", blocks, " blocks exceed CUDA's limit");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kBlockSize);
  config.stream = stream_;
  return config;
}

}  // namespace tfops::cuda
