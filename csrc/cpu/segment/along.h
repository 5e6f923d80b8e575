// The kernels of common/segment/along.h.
//
// Threads take slabs, and parts of their groups, so each segment is reduced in the order of its
// elements. With one group a slab is rows and 1-D ids, and the walks of plan.h serve a large one.
#pragma once

#include "common/segment/along.h"
#include "cpu/isa.h"

namespace tfops::cpu {

struct IdBounds {
  bool has_negative;
  int64_t highest;  // at least -1
};

// The first three skip an id that is outside the table, and return whether there was none. They
// are given at least one element to write.
// clang-format off
TFOPS_DECLARE_KERNELS(
  bool add_along(AlongCall);
  bool take_along(AlongCall);
  bool extremum_along(AlongCall, bool largest, int64_t* winners);
  IdBounds id_bounds(const int64_t* ids, int64_t count);
  void write_run_ids(const int64_t* offsets, int64_t size, int64_t* ids, int64_t length);
)
// clang-format on

}  // namespace tfops::cpu
