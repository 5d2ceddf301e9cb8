#pragma once

#include "common/base.h"

namespace gnnlayers::cpu {

// Runs body(task) for every task, handing tasks to threads as they fall idle. With one thread it
// never enters OpenMP, whose pool does not survive the fork of a DataLoader worker.
template <class Body>
void parallel_for(int64_t tasks, int threads, Body body) {
  if (threads <= 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < tasks; ++task) body(task);
}

// How many tasks to cut `work` into: up to `most`, but none smaller than `grain`.
GNN_INLINE int task_count(int64_t work, int64_t grain, int64_t most) {
  return clamped<int64_t>(work / grain, 1, most);
}

}  // namespace gnnlayers::cpu
