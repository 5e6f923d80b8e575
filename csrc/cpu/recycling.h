// malloc maps a block of 32 MB or more afresh each time, and the system's zeroing of those pages
// takes as long as an elementwise kernel. Outputs that large take turns with two kept blocks.
//
// The stable ABI can only give such a tensor a storage that does not grow, as one from NumPy has.
#pragma once

#include "common/tensors.h"

namespace tfops::cpu {

// Returns a dense, unfilled tensor that is ready to fill: `fresh`, or its like on a kept block.
Tensor recycled(const Tensor& fresh);

}  // namespace tfops::cpu
