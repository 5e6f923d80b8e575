// The sizes at which the kernels change their method. They are constants, so that no result depends
// on the GPU. The emulator lowers them, to reach each method with small inputs.
#pragma once

#include <cstdint>

#ifndef TFOPS_LIMIT
#define TFOPS_LIMIT(name, value) \
  int64_t { value }
#endif

#define TFOPS_LARGEST_32_BIT_INDEX TFOPS_LIMIT(largest_32_bit_index, INT32_MAX)
// Up to here, launches cost more than the work. Positions must fit in 16 bits.
#define TFOPS_MOST_SMALL_ROWS TFOPS_LIMIT(most_small_rows, UINT16_MAX)
// Fewer rows are grouped and reduced in two launches, and atomics take three.
#define TFOPS_FEWEST_ATOMIC_ROWS TFOPS_LIMIT(fewest_atomic_rows, 2048)
// From here on, the bins of an exact sum need more room for carries.
#define TFOPS_FEWEST_ROWS_FOR_NARROW_BINS TFOPS_LIMIT(fewest_rows_for_narrow_bins, 1 << 23)
