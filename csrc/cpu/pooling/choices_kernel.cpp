// Reads the choices of max pooling, and moves values along them in both directions.
#include <array>

#include "cpu/pooling/kernels.h"
#include "cpu/pooling/runs.h"
#include "cpu/pooling/stencils.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

// Reads choices of either form as indices. Anyone may have written them, so an index can lie
// outside the plane, as it does where nothing was chosen.
class Choices {
 public:
  explicit Choices(const PoolCall& call) : call_(call) {
    if (!call.taps) return;
    offsets_.fill(INT64_MIN / 2);
    for (int tap = 0; tap < call.windows.taps(); ++tap) offsets_[tap] = call.windows.offset(tap);
  }

  // Calls visit(element of the run, locate(index - base)). Several are located before any is
  // visited: many virtual machines keep a load waiting until every earlier store has its address.
  template <class Locate, class Visit>
  TFOPS_INLINE void for_each(const Run& run, uint64_t base, const Locate& locate,
                             const Visit& visit) const {
    const int64_t inner = call_.windows.inner, size = run.pixels * inner;
    if (!call_.taps) {
      const int64_t* indices = call_.indices + run.offset;
      for (int64_t at = 0; at < size; ++at) visit(at, locate(indices[at] - base));
      return;
    }
    const uint8_t* taps = call_.taps + run.offset;
    const int64_t* offsets = offsets_.data();
    const uint64_t origin = call_.windows.origin(run.first) - base;
    const uint64_t stride = call_.windows.width.stride;
    // Takes the elements from `at` to `end`, whose windows start `step` apart from `start` on.
    const auto take = [&](int64_t at, int64_t end, uint64_t start, uint64_t step)
                          TFOPS_INLINE_LAMBDA {
                            for (; at + kBatch <= end; at += kBatch) {
                              std::decay_t<decltype(locate(start))> places[kBatch];
                              TFOPS_UNROLL
                              for (int k = 0; k < kBatch; ++k, start += step)
                                places[k] = locate(start + offsets[taps[at + k]]);
                              TFOPS_UNROLL
                              for (int k = 0; k < kBatch; ++k) visit(at + k, places[k]);
                            }
                            for (; at < end; ++at, start += step)
                              visit(at, locate(start + offsets[taps[at]]));
                          };
    const bool is_one_stretch = inner == 1 || stride == 1;
    const int64_t stretch = is_one_stretch ? size : inner;
    for (int64_t at = 0; at < size; at += stretch) {
      take(at, at + stretch, origin + at * stride, inner == 1 ? stride : 1);
    }
  }

 private:
  static constexpr int kBatch = 8;

  const PoolCall& call_;
  std::array<int64_t, kNoTap + 1> offsets_;
};

template <class T>
void gather(const PoolCall& call) {
  const Choices choices(call);
  for_each_run(call, kScalarCost, [&](const Run& run) {
    const uint64_t size = call.windows.input_plane();
    const T* plane = static_cast<const T*>(call.source) + run.plane * size;
    T* target = static_cast<T*>(call.target) + run.offset;
    choices.for_each(run, 0, std::identity{}, [=](int64_t at, uint64_t index) TFOPS_INLINE_LAMBDA {
      target[at] = index < size ? plane[index] : T{};
    });
  });
}

// Cuts each plane along its outermost axis. A thread owns a band, and visits in order all the
// outputs that reach into it, so the order of each sum is the same however the plane is cut.
struct Bands {
  Bands(const PoolCall& call, int64_t value_bytes) {
    constexpr int64_t kBandBytes = 1 << 20, kBandsPerWorker = 4, kWindowsPerBand = 4;
    const Windows& windows = call.windows;
    dim = windows.depth.input > 1 ? 0 : windows.height.input > 1 ? 1 : 2;
    axis = dim == 0 ? windows.depth : dim == 1 ? windows.height : windows.width;
    const int64_t plane_bytes = windows.input_plane() * value_bytes;
    workers = workers_for(call.planes * (plane_bytes + 4 * windows.output_plane() * value_bytes));
    const int64_t wanted = std::max(ceil_div(plane_bytes, kBandBytes),
                                    ceil_div(kBandsPerWorker * (workers - 1), call.planes));
    // Outputs that reach into two bands are visited twice.
    const int64_t overlap = std::max<int64_t>(axis.extent() - axis.stride, 1);
    count = std::max<int64_t>(std::min(wanted, axis.input / overlap / kWindowsPerBand), 1);
    slab = windows.input_plane() / axis.input;
  }

  Range outputs(Range inputs) const {
    const int64_t early = inputs.begin + axis.before - axis.extent();
    return {early < 0 ? 0 : axis.strides_in(early) + 1,
            std::min(axis.strides_in(inputs.end - 1 + axis.before) + 1, axis.output)};
  }

  int dim;
  Axis axis;
  int64_t workers, count, slab;  // a slab is the elements at one position of the axis
};

template <class T>
void scatter_band(const PoolCall& call, const Choices& choices, const Bands& bands, int64_t plane,
                  Range inputs, Accumulator<T>* sums) {
  using Value = Accumulator<T>;
  const Windows& windows = call.windows;
  const int64_t base = inputs.begin * bands.slab, size = inputs.size() * bands.slab;
  Range outputs[] = {
      {0, windows.depth.output}, {0, windows.height.output}, {0, windows.width.output}};
  if (bands.count > 1) outputs[bands.dim] = bands.outputs(inputs);
  const auto last = [](const Axis& axis, int64_t out) {
    return std::min(axis.start(out) + axis.extent(), axis.input) - 1;
  };
  int64_t cleared = 0;  // just ahead of the sums, which then find their rows in the cache
  const auto clear_up_to = [&](int64_t end) {
    constexpr int64_t kLeast = 1024;
    if (end <= cleared) return;
    end = std::min(std::max(end, cleared + kLeast), size);
    std::fill(sums + cleared, sums + end, 0), cleared = end;
  };
  Value unwanted = 0;
  for (int64_t d = outputs[0].begin; d < outputs[0].end; ++d) {
    for (int64_t h = outputs[1].begin; h < outputs[1].end; ++h) {
      const Pixel next_row{last(windows.depth, d), last(windows.height, h) + 1, int64_t{0}};
      clear_up_to(std::min(windows.input_index(next_row) - base, size));
      const Pixel first{d, h, outputs[2].begin};
      const int64_t offset = plane * windows.output_plane() + windows.output_index(first);
      const T* source = static_cast<const T*>(call.source) + offset;
      const auto locate = [=, &unwanted](uint64_t index) TFOPS_INLINE_LAMBDA {
        // At the edge of a band, a branch would be mispredicted half of the time.
        const bool is_ours = __builtin_expect_with_probability(index < uint64_t(size), true, 0.5);
        return is_ours ? sums + index : &unwanted;
      };
      choices.for_each({plane, first, outputs[2].size(), offset}, base, locate,
                       [=](int64_t at, Value* sum)
                           TFOPS_INLINE_LAMBDA { *sum += Value(source[at]); });
    }
  }
  clear_up_to(size);
}

// One scalar add for each output, for narrow pixels and for windows that overlap a lot.
template <class T>
void scatter(const PoolCall& call) {
  using Value = Accumulator<T>;
  const Choices choices(call);
  const Bands bands(call, sizeof(Value));
  const int64_t largest = kIsHalf<T> ? ceil_div(bands.axis.input, bands.count) * bands.slab : 0;
  const Scratch<Value> scratch(bands.workers * largest);
  const int64_t total = call.planes * bands.count, parts = std::min(16 * bands.workers, total);
  run_tasks(parts, bands.workers, [&](int64_t part, int64_t worker) {
    const Range range = part_of(total, part, parts);
    for (int64_t index = range.begin; index < range.end; ++index) {
      int64_t plane = index;
      Range inputs{0, bands.axis.input};
      if (bands.count > 1) {  // small planes cannot afford the divisions
        plane /= bands.count, inputs = part_of(inputs.end, index % bands.count, bands.count);
      }
      T* target =
          static_cast<T*>(call.target) + (plane * bands.axis.input + inputs.begin) * bands.slab;
      if constexpr (kIsHalf<T>) {
        Value* sums = scratch.get() + worker * largest;
        scatter_band<T>(call, choices, bands, plane, inputs, sums);
        transform(target, inputs.size() * bands.slab, std::identity{}, sums);
      } else {
        scatter_band<T>(call, choices, bands, plane, inputs, target);
      }
    }
  });
}

// Turns taps into indices, for wide pixels in a plane that 32 bits can number. It computes modulo
// 2^32, since an origin may lie in the padding.
class TapLocator {
 public:
  explicit TapLocator(const Windows& windows) : taps_(windows.taps()) {
    const uint32_t columns = windows.width.window, rows = windows.height.window;
    const uint32_t row_offset = windows.offset(1 % rows * columns);
    by_column_ = windows.offset(1 % columns);
    by_row_ = row_offset - columns * by_column_;
    by_slice_ = windows.offset(rows * columns % taps_) - rows * row_offset;
    per_row_ = ceil_div(1 << 16, columns), per_slice_ = ceil_div(1 << 16, rows * columns);
  }

  void locate(const Windows& windows, const Run& run, const uint8_t* taps, int64_t* target) const {
    constexpr int kLanes = kMaxLanes<uint32_t>;
    const auto [count, by_column, by_row, by_slice, per_row, per_slice] = *this;  // not aliased
    const int64_t inner = windows.inner;
    for (Pixel out = run.first; out.width < run.first.width + run.pixels;
         ++out.width, taps += inner, target += inner) {
      const uint32_t origin = windows.origin(out), first = windows.first_index(out);
      for (int64_t next = 0; next < inner; next += kLanes) {
        const int64_t at = std::min(next, inner - kLanes);
        const auto tap = load_bytes<uint32_t, kLanes>(taps + at);
        const auto index = origin + tap * by_column + (tap * per_row >> 16) * by_row +
                           (tap * per_slice >> 16) * by_slice;
        const auto channel = load<uint32_t, kLanes>(kLaneNumbers<uint32_t>) + uint32_t(at);
        prefetch_ahead<kLanes>(target + at);
        store_as_longs(target + at, (tap < count ? index : first) + channel,
                       std::make_integer_sequence<int, kLanes>{});
      }
    }
  }

 private:
  // GCC would widen a few lanes at a time.
  template <class V, int... kLane>
  static TFOPS_INLINE void store_as_longs(int64_t* target, V words,
                                          std::integer_sequence<int, kLane...>) {
    constexpr int kLanes = sizeof...(kLane), kHalf = kLanes / 2;
    using Longs = Vector<int64_t, kHalf>;
    store<kHalf>(target, (Longs)__builtin_shufflevector(words, words, (kLane / 2)...) & UINT32_MAX);
    store<kHalf>(target + kHalf,
                 (Longs)__builtin_shufflevector(words, words, (kHalf + kLane / 2)...) & UINT32_MAX);
  }

  uint32_t taps_;
  // What a tap's offset gains with each column, and then more with each row and with each slice.
  uint32_t by_column_, by_row_, by_slice_;
  uint32_t per_row_, per_slice_;  // reciprocals in 16 bits, which are exact for taps
};

}  // namespace

void pool_locate(const PoolCall& call) {
  if (call.windows.inner >= kWidePixel && call.windows.input_plane() <= UINT32_MAX) {
    const TapLocator locator(call.windows);
    return for_each_run(call, kScalarCost, [&](const Run& run) {
      locator.locate(call.windows, run, call.taps + run.offset,
                     static_cast<int64_t*>(call.target) + run.offset);
    });
  }
  const Choices choices(call);
  for_each_run(call, kScalarCost, [&](const Run& run) {
    const Windows& windows = call.windows;
    int64_t* target = static_cast<int64_t*>(call.target) + run.offset;
    choices.for_each(run, 0, std::identity{},
                     [&, target](int64_t at, int64_t index) TFOPS_INLINE_LAMBDA {
                       if (index < 0) [[unlikely]] {
                         const Pixel out{run.first.depth, run.first.height,
                                         run.first.width + at / windows.inner};
                         index = windows.first_index(out) + at % windows.inner;
                       }
                       target[at] = index;
                     });
  });
}

void pool_gather(const PoolCall& call) {
  visit_float(call, [&]<class T>() { gather<std::conditional_t<kIsHalf<T>, uint16_t, T>>(call); });
}

void pool_scatter(const PoolCall& call) {
  visit_float(call, [&]<class T>() {
    using R = Reducer<T, Fold::kScatter>;
    if (!call.taps) return scatter<T>(call);
    const Passes passes{R::kFold,      true, R::kLanes, sizeof(T), sizeof(typename R::Value),
                        into_pixels<R>};
    if (!walk(call, passes)) scatter<T>(simplified(call));
  });
}

}  // namespace tfops::cpu::TFOPS_ISA
