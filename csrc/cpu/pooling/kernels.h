#pragma once

#include "common/pooling/call.h"
#include "cpu/isa.h"

namespace tfops::cpu {

// clang-format off
TFOPS_DECLARE_KERNELS(
    void pool_max(const PoolCall&);
    void pool_find(const PoolCall&);
    void pool_locate(const PoolCall&);
    void pool_gather(const PoolCall&);
    void pool_scatter(const PoolCall&);
    void pool_average(const PoolCall&);
    void pool_spread(const PoolCall&);)
// clang-format on

}  // namespace tfops::cpu
