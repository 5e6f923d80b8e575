#pragma once

#include "common/pooling/call.h"

namespace tfops::cuda {

void pool_max(const PoolCall& call);
void pool_find(const PoolCall& call);
void pool_locate(const PoolCall& call);
void pool_gather(const PoolCall& call);
void pool_scatter(const PoolCall& call);
void pool_average(const PoolCall& call);
void pool_spread(const PoolCall& call);

}  // namespace tfops::cuda
