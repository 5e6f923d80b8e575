#pragma once

#include "common/pooling/call.h"
#include "cpu/isa.h"

namespace tfops::cpu {

// Between 16 or more planes of `size` elements, and a block of shape [size, lanes].
struct Transposition {
  const void* source;
  void* target;
  int element_bytes;
  int64_t planes, size, lanes;
  bool is_into_block;
};

// clang-format off
TFOPS_DECLARE_KERNELS(
    void pool_max(const PoolCall&);
    void pool_find(const PoolCall&);
    void pool_locate(const PoolCall&);
    void pool_gather(const PoolCall&);
    void pool_scatter(const PoolCall&);
    void pool_average(const PoolCall&);
    void pool_spread(const PoolCall&);
    void pool_transpose(const Transposition&);)
// clang-format on

}  // namespace tfops::cpu
