// A second OpenMP runtime beside torch's would fight it for the cores, or abort. So the module
// links none, and is handed the entry point of the one that torch has loaded.
#include "cpu/parallel.h"

#include <atomic>
#include <thread>
#include <vector>

namespace gnnlayers::cpu {
namespace {

struct Tasks {
  int64_t count;
  RunTask run;
  void* body;
  std::atomic<int64_t> next{0};
};

void take_tasks(void* shared) {
  Tasks& tasks = *static_cast<Tasks*>(shared);
  for (int64_t task; (task = tasks.next.fetch_add(1, std::memory_order_relaxed)) < tasks.count;)
    tasks.run(tasks.body, task);
}

void on_new_threads(void (*work)(void*), void* shared, unsigned threads, unsigned) {
  std::vector<std::thread> others;
  for (unsigned i = 1; i < threads; ++i) others.emplace_back(work, shared);
  work(shared);
  for (std::thread& other : others) other.join();
}

RunTeam run_team = on_new_threads;

}  // namespace

void use_team(RunTeam run) { run_team = run; }

void run_tasks(int64_t count, int threads, RunTask run, void* body) {
  Tasks tasks{count, run, body};
  // OpenMP's pool does not survive the fork of a DataLoader worker, which has one thread.
  threads <= 1 || count <= 1 ? take_tasks(&tasks) : run_team(take_tasks, &tasks, threads, 0);
}

}  // namespace gnnlayers::cpu
