#pragma once

#include "common/csr.h"

namespace gnnlayers::cpu {

// About as many elements as are worth waking a thread for.
constexpr int64_t kElementsPerTask = 1 << 16;
// About as many as cost the time to find an edge's rows.
constexpr int kLineCost = 16;

// As GOMP_parallel: calls work(shared) on so many threads, and waits for them.
using RunTeam = void (*)(void (*work)(void*), void* shared, unsigned threads, unsigned flags);
using RunTask = void (*)(void* body, int64_t task);

// Without one, each call starts threads of its own.
void use_team(RunTeam run);

void run_tasks(int64_t count, int threads, RunTask run, void* body);

// Runs body(task) for every task, handing tasks to threads as they fall idle.
template <class Body>
void parallel_for(int64_t tasks, int threads, Body body) {
  const RunTask run = [](void* erased, int64_t task) { (*static_cast<Body*>(erased))(task); };
  run_tasks(tasks, threads, run, &body);
}

// How many tasks to cut `work` into: up to `most`, but none smaller than `grain`.
GNN_INLINE int task_count(int64_t work, int64_t grain, int64_t most) {
  return clamped<int64_t>(work / grain, 1, most);
}

// The first row of `task`, when an edge and a row each cost one unit.
GNN_INLINE int first_row(const Csr& csr, int64_t task, int tasks) {
  const int64_t target = (int64_t{csr.rowptr[csr.rows]} + csr.rows) * task / tasks;
  int low = 0;
  for (int high = csr.rows; low < high;) {
    const int middle = low + (high - low) / 2;
    if (int64_t{csr.rowptr[middle]} + middle < target) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace gnnlayers::cpu
