// Segments along any one dimension, where the index may differ in the other dimensions too.
//
// Elements are [slabs, length, groups, width], the table of segments is [slabs, size, groups,
// width], and the ids are [slabs, length, groups], or one slab that all share. All are contiguous.
#pragma once

#include "common/segment/call.h"

namespace tfops {

struct AlongCall {
  const char* op;  // the public name, for errors
  ScalarType dtype;
  int64_t slabs, length, size, groups, width;
  const int64_t* ids;  // unchecked
  bool shares_ids;
  bool is_mean;
  bool may_drop;  // an element whose id is outside the table; otherwise that is an error
  int32_t device_index;
  const void* in;
  void* out;

  TFOPS_SHARED const int64_t* ids_of(int64_t slab) const {
    return ids + !shares_ids * slab * length * groups;
  }
  int64_t id_count() const { return (shares_ids ? 1 : slabs) * length * groups; }
};

}  // namespace tfops
