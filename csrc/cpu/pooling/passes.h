// Pooling and its transposes compute each target pixel from a few source pixels, called its terms.
// There are four ways to walk them, which walks.cpp chooses from:
//
// - By pixels (pixels.h), for few terms, which are read where they are. Lanes span many channels,
//   or else the pixels of a long row.
// - By planes (planes.cpp), for small planes with few channels. Several planes are transposed into
//   the cache, where they serve as channels for a walk by pixels.
// - By runs (runs.h), if each window is one stretch of memory. Lanes span the window.
// - By lines (lines.cpp), for the rest. A sweep combines whole rows into a line, which fills
//   vectors for any number of channels. A second pass goes across the line, which is still in the
//   cache. A k x k window then costs about 2k operations.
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

constexpr bool has_taps(Fold fold) { return fold == Fold::kMaxWithTaps || fold == Fold::kScatter; }

constexpr int kWidePixel = 16;       // the fewest channels for lanes to span
constexpr int kMaxLaneStride = 4;    // the longest stride for lanes to span pixels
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

using Terms = std::span<const Term>;  // from last to first

// A place on each side. Only one side has taps.
struct Sides {
  const void* source;
  const uint8_t* source_taps;
  void* target;
  uint8_t* target_taps;
};

// The terms of some pixels of a row, which are alike but for a shift.
struct Stencil {
  Terms terms;
  int64_t first, repeats;  // in pixels
  Number divisor;
  // The offsets to prefetch: terms that no earlier pixel has brought into the cache.
  int fresh_count;
  int64_t fresh[4];  // more would cost more instructions than they save
};

struct PixelRow {
  std::span<const Stencil> stencils;  // none after the last row, for other threads to see streams
  int64_t inner, source_step, target_step;  // from one pixel of a stencil to the next
  Sides sides;
  bool prefetches, streams;
};

// Combines stretches of `size` elements into a line, and does so again at regular steps.
struct Sweep {
  Terms terms;
  int64_t size, repeats, source_step, target_step;
  const void* source;
  void* target;
  void* target_taps;
  bool continues;  // whether the lines hold the result of later terms
};

// One vector of the pass across.
struct AcrossStep {
  int32_t source, target;  // where it starts in the tile's lines, and in the tile
  int32_t factor;          // where it starts in the factors
  int32_t row;
};
constexpr int kStepsAtOnce = 4;

struct Across {
  const AcrossStep* steps;  // a few more follow, to fill a group; their targets are beyond `size`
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
  bool is_float;
  int lanes, element_bytes, value_bytes;
  void (*into_pixels)(const PixelRow&);
  // A scatter has none of the rest.
  void (*along_runs)(const Sides&, int64_t runs, int64_t length);
  void (*into_lines)(const Sweep&);
  void (*pad)(void* line, void* taps, int64_t size);
  void (*across)(const Across&);

  Sides advanced(const Sides& sides, int64_t source, int64_t target) const {
    return {static_cast<const char*>(sides.source) + source * element_bytes,
            sides.source_taps ? sides.source_taps + source : nullptr,
            static_cast<char*>(sides.target) + target * element_bytes,
            sides.target_taps ? sides.target_taps + target : nullptr};
  }
};

inline Sides sides_of(const PoolCall& call) {
  return {call.source, call.taps, call.target, call.target_taps};
}

// The same work, with the dimensions regrouped to make rows long. The taps keep their numbers.
PoolCall simplified(PoolCall call);

// Takes the best walk. Only a scatter can have none, and then the result is false.
bool walk(const PoolCall& call, const Passes& passes);

void walk_pixels(const PoolCall& call, const Passes& passes);
void walk_planes(const PoolCall& call, const Passes& passes);
void walk_lines(const PoolCall& call, const Passes& passes);

// The length of the runs, if the input is nothing but windows that lie end to end, and otherwise 0.
int64_t run_length(const Windows& windows);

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
  TargetAxis(const Axis& axis, Fold fold)
      : axis_(axis), is_transposed_(is_transposed(fold)), regular_(interior_of(axis)) {
    if (!is_transposed_) {
      size = axis.output, advance = axis.stride;
    } else if (fold == Fold::kSpread && axis.output == 1 && axis.dilation == 1) {
      size = axis.input, advance = 0;
      regular_ = {0, axis.inputs_of(0).count};
    } else {
      size = axis.input, period = axis.stride;
      regular_ = {axis.start(regular_.begin - 1) + axis.extent(), axis.start(regular_.end)};
    }
    regular_.begin = std::clamp<int64_t>(regular_.begin, 0, size);
    regular_.end = std::clamp(regular_.end, regular_.begin, size);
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

  // Among the series of the whole axis: how many there are, and the place of a target.
  int64_t series_count() const { return size - repeated(); }
  struct Place {
    int64_t series, shift;
  };
  Place place_of(int64_t target) const {
    if (target < regular_.begin) return {target, 0};
    if (target >= regular_.end) return {target - repeated(), 0};
    const int64_t offset = target - regular_.begin;
    const int64_t repeat = period == 1 ? offset : axis_.strides_in(offset);
    return {target - repeat * period, repeat * advance};
  }

  int64_t size, period = 1, advance = 1;

 private:
  int64_t repeated() const { return std::max<int64_t>(regular_.size() - period, 0); }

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

// Cuts some pixels of one side, which are counted through all planes, into runs.
template <class Visit>
void split_into_runs(Range pixels, Pixel<int64_t> sizes, int64_t inner, const Visit& visit) {
  const int64_t row = pixels.begin / sizes.width, slice = row / sizes.height;
  Run run{slice / sizes.depth,
          {slice % sizes.depth, row % sizes.height, pixels.begin % sizes.width}};
  for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += run.pixels) {
    run.pixels = std::min(sizes.width - run.first.width, pixels.end - pixel);
    run.offset = pixel * inner;
    visit(run);
    run.first.width = 0;
    if (++run.first.height < sizes.height) continue;
    run.first.height = 0;
    if (++run.first.depth == sizes.depth) run.first.depth = 0, ++run.plane;
  }
}

constexpr int64_t kScalarCost = 32;  // of one element, in bytes that could be moved meanwhile

// Shares the output's pixels among threads. Each element costs about `element_bytes`.
void for_each_run(const PoolCall& call, int64_t element_bytes,
                  const std::function<void(const Run&)>& work);

// What a walk in vectors costs, in bytes that could be moved meanwhile.
int64_t cost_of(const PoolCall& call, const Passes& passes);

}  // namespace tfops::cpu
