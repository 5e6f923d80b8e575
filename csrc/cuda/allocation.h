// Allocations that fail as torch's own do.
#pragma once

#include <cstdint>

namespace tfops::cuda {

// The stable ABI reduces every error to one code, and torch 2.11 drops even the text. So after a
// failed allocation, call this: it asks for as much again, and lets torch's own exception pass,
// be it OutOfMemoryError or any other. If it returns, the allocation is worth a second try.
void raise_why_allocation_fails(int32_t device_index, double bytes);

}  // namespace tfops::cuda
