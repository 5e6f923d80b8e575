#pragma once

// Marks code that the CPU and CUDA kernels share.
#ifdef __CUDACC__
#define TFOPS_SHARED __host__ __device__ __forceinline__
#else
#define TFOPS_SHARED inline __attribute__((always_inline))
#endif

// Marks a plain C function that the Python loader calls.
#define TFOPS_EXPORT extern "C" __attribute__((visibility("default")))
