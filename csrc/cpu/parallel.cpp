#include "cpu/parallel.h"

#include <torch/csrc/stable/ops.h>

namespace tfops::cpu {

int64_t workers_for(int64_t bytes) {
  constexpr int64_t kBytesPerWorker = 256 << 10;
  if (bytes < 2 * kBytesPerWorker) return 1;
  return std::min<int64_t>(bytes / kBytesPerWorker, torch::stable::get_num_threads());
}

void run_tasks(int64_t tasks, int64_t workers, const std::function<void(int64_t)>& work) {
  const auto run = [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) work(task);
  };
  if (std::min(tasks, workers) <= 1) return run(0, tasks);
  torch::stable::parallel_for(0, tasks, ceil_div(tasks, workers), run);
}

void run_ranges(int64_t total, int64_t item_bytes, const std::function<void(Range)>& work) {
  const int64_t workers = workers_for(total * item_bytes);
  run_tasks(workers, workers, [&](int64_t worker) { work(part_of(total, worker, workers)); });
}

}  // namespace tfops::cpu
