#pragma once

#include "common/elementwise/call.h"

namespace tfops::cuda {

void elementwise_gradient(const GradCall& call);

}  // namespace tfops::cuda
