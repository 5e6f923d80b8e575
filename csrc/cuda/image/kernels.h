#pragma once

#include "common/image/call.h"

namespace tfops::cuda {

void resample(const ResampleCall& call);

}  // namespace tfops::cuda
