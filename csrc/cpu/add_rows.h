// The end of a block of edges, for the CPU's way to run a generated message.
#pragma once

#include <cstdint>

#include "cpu/parallel.h"

namespace gnnlayers::cpu {

// out[index[i]] += terms[i], of contiguous rows. A thread owns some rows of `out` and takes the
// terms in their order, so the sums are the same for any number of threads.
template <class T>
void add_rows(T* out, int64_t rows, int64_t width, const int64_t* index, const T* terms,
              int64_t count, int threads) {
  constexpr int kAhead = 8, kLine = 64 / sizeof(T), kMostLines = 8;
  const int tasks = task_count(count * width, kElementsPerTask, threads);
  parallel_for(tasks, threads, [&](int64_t task) {
    const int64_t first = rows * task / tasks, last = rows * (task + 1) / tasks;
    const auto owns = [&](int64_t i) { return i < count && first <= index[i] && index[i] < last; };
    for (int64_t i = 0; i < count; ++i) {
      const int64_t ahead = owns(i + kAhead) ? lesser<int64_t>(width, kLine * kMostLines) : 0;
      for (int64_t k = 0; k < ahead; k += kLine)
        __builtin_prefetch(out + index[i + kAhead] * width + k, 1);
      if (!owns(i)) continue;
      T* row = out + index[i] * width;
#pragma omp simd
      for (int64_t k = 0; k < width; ++k) row[k] += terms[i * width + k];
    }
  });
}

}  // namespace gnnlayers::cpu
