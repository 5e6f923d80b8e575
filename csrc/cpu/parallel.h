// Work on torch's thread pool. How work is shared out must never change a result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "common/integers.h"

namespace tfops::cpu {

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Part `index` of [0, total), cut into `parts` nearly equal parts.
constexpr Range part_of(int64_t total, int64_t index, int64_t parts) {
  const int64_t size = total / parts, extra = total % parts;
  return {index * size + std::min(index, extra), (index + 1) * size + std::min(index + 1, extra)};
}

// How many threads are worth waking to move this many bytes.
int64_t workers_for(int64_t bytes);

// Where threads share nothing, a second one repays sooner, so each byte counts this many times.
constexpr int64_t kStreamingCost = 4;

// Calls work(task, worker) for each task below `tasks`, on up to `workers` threads. A worker takes
// neighbouring tasks, and then helps any that woke late or runs slowly. `work` must not throw.
void run_tasks(int64_t tasks, int64_t workers, const std::function<void(int64_t, int64_t)>& work);

inline void run_tasks(int64_t tasks, int64_t workers, const std::function<void(int64_t)>& work) {
  run_tasks(tasks, workers, [&](int64_t task, int64_t) { work(task); });
}

// Calls `work` on parts of [0, total), where each item moves about `item_bytes`.
void run_ranges(int64_t total, int64_t item_bytes, const std::function<void(Range)>& work);

}  // namespace tfops::cpu
