// Shares the device's blocks among the problems of a launch. The host looks at sizes only: a block
// finds its rows in `ptr` by itself.
#pragma once

#include "common/segment_matmul.h"
#include "cuda/runtime.cuh"

namespace gnnlayers::cuda {

struct Job {
  MatmulProblem problem;
  TileGrid grid;
  int parts;
  int blocks;
  void* workspace;
};

// As many jobs as fit a kernel's 4 KB of parameters. They travel there, not through a copy to the
// device, so that a CUDA graph can capture them. blockIdx.y names a block's job.
struct Batch {
  static constexpr int kCapacity = 22;

  Job jobs[kCapacity];
  int64_t most_blocks;
};
static_assert(sizeof(Batch) <= 4096);

// Cuts each problem into parts, in proportion to its work, so that `resident` blocks do them all in
// one wave. No part is much smaller than `grain` rows.
template <class GridOf>
Batch schedule(const MatmulProblem* problems, int count, int resident, int tile_rows, int grain,
               GridOf grid_of) {
  Batch batch;
  batch.most_blocks = 0;
  const auto work = [&](const MatmulProblem& p) {
    return static_cast<double>(p.segments.cost(tile_rows)) * greater(p.k, 1) * p.heads * p.n;
  };
  double total = 1;
  for (int i = 0; i < count; ++i) total += work(problems[i]);
  for (int i = 0; i < count; ++i) {
    const MatmulProblem& p = problems[i];
    const TileGrid grid = grid_of(p);
    const int64_t share = static_cast<int64_t>(resident * work(p) / total + 0.5) / grid.size();
    const int parts = greater<int64_t>(lesser(share, p.segments.cost(tile_rows) / grain), 1);
    batch.jobs[i] = {p, grid, parts, static_cast<int>(parts * grid.size()), nullptr};
    batch.most_blocks = greater(batch.most_blocks, parts * grid.size());
  }
  return batch;
}

// A block's search of `ptr` is a chain of dependent loads, so it first asks for all of a short one.
__device__ inline void prefetch_ptr(const Segments& segments) {
  const int64_t at = threadIdx.x * 32, bytes = (segments.count + int64_t{1}) << (2 + segments.wide);
  if (segments.ptr && at < bytes) prefetch(static_cast<const char*>(segments.ptr) + at);
}

}  // namespace gnnlayers::cuda
