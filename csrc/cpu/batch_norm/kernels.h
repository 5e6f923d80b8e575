#pragma once

#include "common/batch_norm/call.h"
#include "cpu/isa.h"

namespace tfops::cpu {

TFOPS_DECLARE_KERNELS(void channel_sums(const ChannelSumsCall&);
                      void channel_map(const ChannelMapCall&);)

}  // namespace tfops::cpu
