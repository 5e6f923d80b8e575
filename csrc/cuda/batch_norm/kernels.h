#pragma once

#include "common/batch_norm/call.h"
#include "common/batch_norm/running.h"

namespace tfops::cuda {

// Arrays must start at a multiple of this many bytes.
size_t channel_alignment(const ChannelCall& call);

void channel_sums(const ChannelSumsCall& call);
void channel_map(const ChannelMapCall& call, const RunningCall& running);
void channel_move(const RunningCall& call);

}  // namespace tfops::cuda
