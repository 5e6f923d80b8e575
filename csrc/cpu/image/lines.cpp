// Threads take runs of the output's lines. What lies between the two passes stays in their caches:
// one line if rows are mixed first, and otherwise the last few input lines at their new width.
#include <span>
#include <utility>
#include <vector>

#include "common/errors.h"
#include "cpu/image/kernels.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace tfops::cpu {
namespace {

constexpr int64_t kTasksPerWorker = 4;
constexpr int64_t kLeastStreamedWidth = 1024;  // each line ends with a fence

// Where each output's taps start, and then where the last ones end.
std::vector<int64_t> checked_starts(const Taps& taps) {
  std::vector<int64_t> starts{0};
  for (int64_t tap = 0; tap < taps.count; ++tap) {
    const int64_t source = taps.sources[tap], target = taps.targets[tap];
    if (source < 0 || source >= taps.inputs || target < std::ssize(starts) - 1 ||
        target >= taps.outputs) {
      fail(ResampleCall::op, ": tap ", tap, " from ", source, " to ", target,
           " is out of order, or does not fit ", taps.inputs, " inputs and ", taps.outputs,
           " outputs");
    }
    starts.resize(target + 1, tap);
  }
  starts.resize(taps.outputs + 1, taps.count);
  return starts;
}

// The most input lines that the taps of one output line span.
int64_t widest_span(const Sums& rows) {
  int64_t widest = 1;
  for (int64_t row = 0; row < rows.outputs; ++row) {
    const std::span sources(rows.sources + rows.starts[row], rows.sources + rows.starts[row + 1]);
    if (sources.empty()) continue;
    const auto [first, last] = std::ranges::minmax(sources);
    widest = std::max(widest, last - first + 1);
  }
  return widest;
}

// Shares the output's lines out among workers.
class Lines {
 public:
  explicit Lines(const ResampleCall& call) : count_(call.batch * call.down.outputs) {
    const int64_t width = std::max(call.across.inputs, call.across.outputs) * call.channels;
    const int64_t lines = call.batch * std::max(call.down.count, call.down.outputs);
    workers = workers_for(kStreamingCost * lines * width * sizeof(float));
  }

  void run(const std::function<void(Range, int64_t)>& work) const {
    const int64_t tasks = std::min(count_, workers == 1 ? 1 : workers * kTasksPerWorker);
    run_tasks(tasks, workers,
              [&](int64_t task, int64_t worker) { work(part_of(count_, task, tasks), worker); });
  }

  int64_t workers;

 private:
  int64_t count_;
};

// Each worker's own `count` elements.
template <class T>
class PerWorker {
 public:
  PerWorker(const Lines& lines, int64_t count)
      : room_(ceil_div(count, kCacheLine) * kCacheLine), all_(lines.workers * room_) {}
  T* operator[](int64_t worker) const { return all_.get() + worker * room_; }

 private:
  int64_t room_;
  Scratch<T> all_;
};

// The input, as lines of `width` elements, which include any gaps between the pixels.
class Input {
 public:
  explicit Input(const ResampleCall& call)
      : width((call.across.inputs - 1) * call.pixel_stride + call.channels),
        call_(call),
        mix_(TFOPS_ACTIVE_KERNEL(mix_loop)(call.dtype, width)) {
    visit_real_dtype(call.dtype, [&]<class T>() { itemsize_ = sizeof(T); });
  }

  void mix_lines(int64_t image, const Sums& sums, float* out) const {
    mix_(line(image, 0), call_.line_stride, out, width, sums);
  }

  // Another dtype is converted into `room`.
  const void* as_floats(int64_t image, int64_t row, float* room) const {
    static constexpr int64_t kOneTap[] = {0, 1};
    static constexpr float kOne = 1;
    if (call_.dtype == ScalarType::Float) return line(image, row);
    mix_lines(image, {1, kOneTap, &row, &kOne}, room);
    return room;
  }

  const int64_t width;

 private:
  const void* line(int64_t image, int64_t row) const {
    const int64_t start = image * call_.image_stride + row * call_.line_stride;
    return static_cast<const std::byte*>(call_.images) + start * itemsize_;
  }

  const ResampleCall& call_;
  const Mix mix_;
  int64_t itemsize_;
};

void mix_rows_first(const ResampleCall& call, const Sums& rows, const Sums& pixels) {
  const Mix mix_pixels = TFOPS_ACTIVE_KERNEL(mix_loop)(ScalarType::Float, call.channels);
  const Input input(call);
  const Lines lines(call);
  const PerWorker<float> between(lines, input.width);
  lines.run([&](Range own, int64_t worker) {
    for (int64_t line = own.begin; line < own.end; ++line) {
      const Sums row{1, rows.starts + line % rows.outputs, rows.sources, rows.weights};
      float* out = call.out + line * pixels.outputs * call.channels;
      input.mix_lines(line / rows.outputs, row, between[worker]);
      mix_pixels(between[worker], call.pixel_stride, out, call.channels, pixels);
    }
  });
}

void mix_pixels_first(const ResampleCall& call, const Sums& rows, const Sums& pixels) {
  const int64_t width = pixels.outputs * call.channels;
  const Mix mix_pixels = TFOPS_ACTIVE_KERNEL(mix_loop)(ScalarType::Float, call.channels);
  const Mix mix_rows = TFOPS_ACTIVE_KERNEL(mix_loop)(ScalarType::Float, width);
  const int64_t out_bytes = call.batch * rows.outputs * width * sizeof(float);
  const bool streams = out_bytes > kUsableCache && width >= kLeastStreamedWidth;
  // Between the passes, input line `i` has the slot `i % slots`.
  const int64_t slots = widest_span(rows);
  std::vector<int64_t> slot_of_tap(rows.sources, rows.sources + call.down.count);
  for (int64_t& slot : slot_of_tap) slot %= slots;
  const Input input(call);
  const Lines lines(call);
  const PerWorker<float> widened(lines, call.dtype == ScalarType::Float ? 0 : input.width);
  const PerWorker<float> between(lines, slots * width);
  const PerWorker<int64_t> held(lines, slots);
  lines.run([&](Range own, int64_t worker) {
    std::fill_n(held[worker], slots, -1);
    for (int64_t line = own.begin; line < own.end; ++line) {
      const int64_t image = line / rows.outputs, *taps = rows.starts + line % rows.outputs;
      for (int64_t tap = taps[0]; tap < taps[1]; ++tap) {
        const int64_t source = image * call.down.inputs + rows.sources[tap];
        const int64_t slot = slot_of_tap[tap];
        if (std::exchange(held[worker][slot], source) == source) continue;
        mix_pixels(input.as_floats(image, rows.sources[tap], widened[worker]), call.pixel_stride,
                   between[worker] + slot * width, call.channels, pixels);
      }
      mix_rows(between[worker], width, call.out + line * width, width,
               {1, taps, slot_of_tap.data(), rows.weights, streams});
    }
  });
}

}  // namespace

void resample(const ResampleCall& call) {
  const Taps &down = call.down, &across = call.across;
  const std::vector<int64_t> row_starts = checked_starts(down), starts = checked_starts(across);
  const Sums rows{down.outputs, row_starts.data(), down.sources, down.weights};
  const Sums pixels{across.outputs, starts.data(), across.sources, across.weights};
  if (call.mixes_rows_first()) {
    mix_rows_first(call, rows, pixels);
  } else {
    mix_pixels_first(call, rows, pixels);
  }
}

}  // namespace tfops::cpu
