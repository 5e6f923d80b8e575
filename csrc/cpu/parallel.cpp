#include "cpu/parallel.h"

#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <vector>

namespace tfops::cpu {

int64_t workers_for(int64_t bytes) {
  constexpr int64_t kBytesPerWorker = 1 << 20;
  if (bytes < 2 * kBytesPerWorker) return 1;
  return std::min<int64_t>(bytes / kBytesPerWorker, torch::stable::get_num_threads());
}

void run_tasks(int64_t tasks, int64_t workers, const std::function<void(int64_t, int64_t)>& work) {
  workers = std::min(tasks, workers);
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) work(task, 0);
    return;
  }
  struct alignas(128) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Share> shares(workers);
  for (int64_t worker = 0; worker < workers; ++worker) {
    shares[worker].next = part_of(tasks, worker, workers).begin;
    shares[worker].end = part_of(tasks, worker, workers).end;
  }
  torch::stable::parallel_for(0, workers, 1, [&](int64_t worker, int64_t) {
    for (int64_t turn = 0; turn < workers; ++turn) {
      Share& share = shares[(worker + turn) % workers];
      for (int64_t task; (task = share.next++) < share.end;) work(task, worker);
    }
  });
}

void run_ranges(int64_t total, int64_t item_bytes, const std::function<void(Range)>& work) {
  const int64_t workers = workers_for(total * item_bytes), parts = workers > 1 ? 16 * workers : 1;
  run_tasks(parts, workers, [&](int64_t part) { work(part_of(total, part, parts)); });
}

}  // namespace tfops::cpu
