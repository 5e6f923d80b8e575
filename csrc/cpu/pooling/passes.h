// Pooling and its transposes compute each target pixel from a few source pixels, called its terms.
// There are two ways to walk them:
//
// - By pixels (pixels.cpp), for many channels and few terms: a sweep reads the terms where they
// are.
// - By lines (lines.cpp), for the rest. A sweep combines whole rows into a line, which fills
// vectors
//   for any number of channels. A second pass goes across the line, which is still in the cache. A
//   k x k window then costs about 2k operations.
//
// The walks are compiled once. All that depends on the dtype or the instruction set is in the
// functions of a Passes. Neither the instruction set nor the threads affect the order of a sum.
#pragma once

#include <span>

#include "common/pooling/call.h"
#include "cpu/parallel.h"

namespace tfops::cpu {

enum class Fold { kMax, kMaxWithTaps, kAverage, kSpread, kScatter };

constexpr bool is_transposed(Fold fold) { return fold >= Fold::kSpread; }

constexpr int kWidePixel = 16;       // the fewest channels for a walk by pixels
constexpr int64_t kSumBlock = 4096;  // long sums are added in blocks, or they would stop growing

// A number in each form that a loop may want, since converting it there would be slow.
struct Number {
  int32_t as_tap;
  float as_float;
  double as_double;

  Number() = default;
  template <class Any>
  Number(Any value) : as_tap(value), as_float(value), as_double(value) {}
  template <class Value>
  Value as() const {
    return sizeof(Value) == sizeof(float) ? Value(as_float) : Value(as_double);
  }
};

// All sizes and distances in this file are in elements.
struct Term {
  int64_t offset;
  Number label;  // its weight for kSpread, and otherwise its tap
};

// Combines `count` stretches of `size` elements into one, and does so again at regular steps.
struct Sweep {
  const Term* terms;  // from last to first
  int count;
  int64_t size, repeats, source_step, target_step;
  const void* source;
  const uint8_t* source_taps;
  void* target;
  void* target_taps;
  // For pixels. Fresh terms are those that no earlier target has brought into the cache.
  std::span<const int64_t> fresh_offsets;
  Number divisor;
  bool continues;  // for lines: whether they hold the result of later terms
};

// One vector of the pass across.
struct Step {
  int32_t source, target;  // where it starts in the tile's lines, and in the tile
  int32_t factor;          // where it starts in the factors
  int32_t row;
};
constexpr int kStepsAtOnce = 4;

struct Across {
  const Step* steps;  // a few more follow, to fill a group; their targets are beyond `size`
  int64_t step_count;
  // For each step, a vector of integers: the lane to take, plus the number of lanes if that element
  // takes the optional term.
  const void* picks;
  const void *lines, *line_taps;
  int64_t terms, term_step;
  bool has_optional;
  // For each output element, the real columns in its window or, for kSpread, their reciprocal.
  const void* factors;
  const Number* row_counts;
  void* target;
  uint8_t* target_taps;
  int64_t size;
};

struct Passes {
  Fold fold;
  int lanes, element_bytes, value_bytes;
  void (*into_pixels)(const Sweep&);
  void (*into_lines)(const Sweep&);
  void (*pad)(void* line, void* taps, int64_t size);
  void (*across)(const Across&);
};

// The same work, with the dimensions regrouped to make sweeps long. The taps keep their numbers.
PoolCall simplified(PoolCall call);

bool suits_pixels(const Windows& windows, Fold fold);
void walk_pixels(const PoolCall& call, const Passes& passes);
void walk_lines(const PoolCall& call, const Passes& passes);

// The sizes of one side of a plane.
inline Pixel<int64_t> sizes_of(const Windows& windows, bool is_input) {
  const auto side = is_input ? &Axis::input : &Axis::output;
  return {windows.depth.*side, windows.height.*side, windows.width.*side};
}

// The outputs whose windows hold no padding.
inline Range interior_of(const Axis& axis) {
  const int64_t room = axis.input + axis.before - axis.extent();
  return {ceil_div(axis.before, axis.stride),
          room < 0 ? 0 : std::min(room / axis.stride + 1, axis.output)};
}

// An axis as a walk sees it, from the target to the source.
class TargetAxis {
 public:
  TargetAxis(const Axis& axis, bool is_transposed)
      : period(is_transposed ? axis.stride : 1),
        advance(is_transposed ? 1 : axis.stride),
        axis_(axis),
        is_transposed_(is_transposed),
        regular_(interior_of(axis)) {
    if (is_transposed) {
      regular_ = {axis.start(regular_.begin - 1) + axis.extent(), axis.start(regular_.end)};
    }
  }

  Span<int64_t> terms_of(int64_t target) const {
    return is_transposed_ ? axis_.outputs_of(target) : axis_.inputs_of(target);
  }
  int64_t source(const Span<int64_t>& span, int64_t term) const {
    return span.first + term * axis_.dilation;
  }
  int64_t tap(const Span<int64_t>& span, int64_t term) const {
    return span.tap + term * (is_transposed_ ? -axis_.stride : 1);
  }
  bool is_fresh(const Span<int64_t>& span, int64_t term) const {
    return span.count - term <= advance;
  }
  int64_t window_size(int64_t output) const { return axis_.inputs_of(output).count; }

  // Calls visit(first, repeats) for series of targets, `period` apart, whose terms are alike but
  // for a shift of `advance`.
  template <class Visit>
  void for_each_series(Range targets, const Visit& visit) const {
    const int64_t end = std::min(regular_.end, targets.end);
    for (int64_t target = targets.begin; target < targets.end;) {
      const bool is_regular = target >= regular_.begin && target < end;
      const int64_t size = is_regular ? end - target : 1;
      for (int64_t phase = 0; phase < std::min(period, size); ++phase) {
        visit(target + phase, period == 1 ? size : axis_.strides_in(size - phase - 1) + 1);
      }
      target += size;
    }
  }

  const int64_t period, advance;

 private:
  const Axis axis_;
  const bool is_transposed_;
  Range regular_;
};

// Some adjacent pixels of one row.
struct Run {
  int64_t plane;
  Pixel<int64_t> first;
  int64_t pixels;
  int64_t offset;  // of the first element, in the whole tensor
};

constexpr int64_t kScalarCost = 32;  // of one element, in bytes that could be moved meanwhile

// Shares the pixels of one side among threads. Each element costs about `element_bytes`.
void for_each_run(const PoolCall& call, bool is_input, int64_t element_bytes,
                  const std::function<void(const Run&)>& work);

}  // namespace tfops::cpu
