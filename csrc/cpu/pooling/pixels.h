// The walk by pixels that passes.h describes. Most rows are alike but for a shift, and so are most
// pixels of a row, so the terms are listed once for each kind.
#pragma once

#include <vector>

#include "cpu/pooling/passes.h"

namespace tfops::cpu {

class PixelPlan {
 public:
  PixelPlan(const Windows& windows, const Passes& passes, bool prefetches, bool streams);

  // Computes some of the target's pixels, which are counted through all planes.
  void fill(const Sides& sides, Range pixels) const;

 private:
  void add_stencil(Span<int64_t> slices, Span<int64_t> rows, int64_t column, int64_t repeats);
  void fill_part(PixelRow row, Range pixels) const;

  const Windows windows_;
  const Passes& passes_;
  const TargetAxis depth_, height_, width_;
  const Pixel<int64_t> source_;  // the sizes of a plane
  const bool prefetches_, streams_;
  std::vector<Term> terms_;
  std::vector<Stencil> stencils_;  // for each series of the depth, of the height and of the width
};

}  // namespace tfops::cpu
