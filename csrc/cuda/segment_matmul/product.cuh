// The segment matmul. A block owns one part of the rows and kN output columns of one head, and
// walks its part a tile of kM rows at a time; its copies run ahead across tiles and segments.
#pragma once

#include "cuda/segment_matmul/schedule.cuh"
#include "cuda/segment_matmul/sums.cuh"

namespace gnnlayers::cuda {

template <class T, class Shape, bool kTransposed>
struct ProductStage {
  SharedTile<T, Shape::kM, Shape::kDepth, true> x;
  SharedTile<T, Shape::kN, Shape::kDepth, kTransposed> weight;
};

// Asks for a later tile's part of an index, without which its copies cannot start.
__device__ inline void prefetch_index(const IndexedRows& rows, int64_t position, int positions) {
  if (rows.index && position < positions) prefetch(rows.index + position);
}

// The results of one head in segment t, from a position and from column n0 on.
template <class T>
struct ProductTile {
  using A = Accumulator<T>;

  const MatmulProblem& p;
  int head, n0, t, position;

  __device__ bool biased() const { return p.bias && p.segments.typed(t); }

  __device__ A bias(int j) const {
    return biased() && n0 + j < p.n ? static_cast<A>(p.bias_of<T>(t, head)[n0 + j]) : A(0);
  }

  template <class Sums>
  __device__ void begin(Sums& sums) const {
    biased() ? sums.reset([&](int j) { return bias(j); }) : sums.clear();
  }

  template <class Sums>
  __device__ void store(Sums& sums, int rows) const {
    sums.store(
        rows, p.n - n0, vector_aligned<T>(p.y.data, p.y.stride, p.n),
        [&](int i) { return p.y.at<T>(position + i, head * p.n + n0); },
        [&](int i, int j) {
          const T* x = p.x.at<T>(position + i, head * p.k);
          const T* weight = p.weight_of<T>(t, head) + (n0 + j) * p.n_stride;
          A sum = bias(j);
          for (int d = 0; x && d < p.k && sum == sum; ++d) {
            sum += static_cast<A>(x[d]) * static_cast<A>(weight[d * p.k_stride]);
          }
          return sum;
        });
  }
};

// kTransposed: the weight's k_stride is 1, else its n_stride.
template <class T, Math kMath, class Shape, bool kTransposed>
__global__ void __launch_bounds__(Shape::kBlockThreads, Shape::kBlocks)
    product_kernel(const __grid_constant__ Batch batch) {
  using Stage = ProductStage<T, Shape, kTransposed>;
  constexpr int kM = Shape::kM, kDepth = Shape::kDepth, kBlockThreads = Shape::kBlockThreads;
  const Job& job = batch.jobs[blockIdx.y];
  if (blockIdx.x >= job.blocks) return;
  const MatmulProblem& p = job.problem;
  prefetch_ptr(p.segments);
  const TileGrid::Tile tile = job.grid.of(blockIdx.x);
  const int n0 = tile.n_tile * Shape::kN, columns = p.n - n0;
  const int steps = divide_up(greater(p.k, 1), kDepth);

  const int64_t weight_pitch = kTransposed ? p.n_stride : p.k_stride;
  const bool x_aligned = vector_aligned<T>(p.x.data, p.x.stride, p.k);
  const bool weight_aligned = vector_aligned<T>(p.weight, p.type_stride, p.head_stride,
                                                weight_pitch, kTransposed ? p.k : p.n);

  TileWalk<false> walk(p.segments, p.segments.cut(tile.part, job.parts, kM),
                       p.segments.cut(tile.part + 1, job.parts, kM));
  TileWalk<false> ahead = walk;
  int step_ahead = 0;
  // Where a tile's steps divide the ring, a stage always holds the same piece of a segment's
  // matrix, so it is copied on the first lap only.
  const bool weight_stays = Shape::kStages % steps == 0;
  int stages_holding = 0;

  auto produce = [&](Stage& stage) {
    if (ahead.done()) return;
    const int k0 = step_ahead * kDepth, t = ahead.segment;
    const int depth = p.segments.typed(t) ? p.k - k0 : 0;
    stage.x.template load<kBlockThreads>(p.x, ahead.row, ahead.rows(kM), tile.head * p.k + k0,
                                         depth, x_aligned);
    if (step_ahead == 0 && threadIdx.x < kM) {
      const int64_t position = int64_t{ahead.row} + threadIdx.x;
      prefetch_index(p.x, position + kM, p.segments.rows);
      prefetch_index(p.y, position, p.segments.rows);
    }
    if (!weight_stays || stages_holding < Shape::kStages) {
      const IndexedRows weight{p.weight_of<T>(t, tile.head), nullptr, INT_MAX, weight_pitch};
      if constexpr (kTransposed) {
        stage.weight.template load<kBlockThreads>(weight, n0, columns, k0, depth, weight_aligned);
      } else {
        stage.weight.template load<kBlockThreads>(weight, k0, depth, n0, columns, weight_aligned);
      }
      ++stages_holding;
    }
    if (++step_ahead < steps) return;
    step_ahead = 0;
    ahead.advance(p.segments, kM);
    if (ahead.segment != t) stages_holding = 0;
  };
  Pipeline<Stage, Shape::kStages, decltype(produce)> pipeline(produce);

  TileSums<T, kMath, Shape> sums;
  for (; !walk.done(); walk.advance(p.segments, kM)) {
    const ProductTile<T> product{p, tile.head, n0, walk.segment, walk.row};
    product.begin(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage& stage = pipeline.next();
      sums.multiply(stage.x, stage.weight, lesser(p.k - step * kDepth, kDepth),
                    p.k < kLeastSplitDepth);
    }
    product.store(sums, walk.rows(kM));
  }
}

// False if so many bytes of shared memory do not fit the device.
template <auto kKernel, class Shape, int kBytes>
bool launch_product(const MatmulProblem* problems, int count, const Context& context) {
  const int resident = resident_blocks<kKernel>(Shape::kBlockThreads, kBytes, context.device);
  if (resident == 0) return false;
  const Batch batch = schedule(problems, count, resident, Shape::kM, Shape::kM,
                               [](const MatmulProblem& p) { return product_grid(p, Shape::kN); });
  launch(kKernel, {batch.most_blocks, Shape::kBlockThreads, kBytes, count}, context, batch);
  return true;
}

}  // namespace gnnlayers::cuda
