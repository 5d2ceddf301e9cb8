// The weight gradient. A block owns one part of the rows and a kM by kN tile of one head's
// matrices, and sums kDepth rows at a time. A second, small launch merges the split segments.
#pragma once

#include "cuda/segment_matmul/input_gradient.cuh"

namespace gnnlayers::cuda {

template <class T, class Shape>
struct GradientStage {
  SharedTile<T, Shape::kM, Shape::kDepth, false> x;
  SharedTile<T, Shape::kN, Shape::kDepth, false> y;
};

// A job's workspace holds its sums and then its split segments.
template <class A>
GNN_INLINE int64_t split_sum_count(const Job& job) {
  return 2 * job.parts * SplitSums<A>::slot_size(job.problem);
}

template <class A>
GNN_INLINE SplitSums<A> split_sums_of(const Job& job) {
  A* sums = static_cast<A*>(job.workspace);
  return {sums, reinterpret_cast<int32_t*>(sums + split_sum_count<A>(job))};
}

template <class T, class Sums, class Shape>
constexpr int kGradientBytes =
    Shape::kStages * sizeof(GradientStage<T, Shape>) + Sums::kSharedBytes;

template <class T, class Sums, class Shape, class Input>
__global__ void __launch_bounds__(Shape::kBlockThreads, Shape::kBlocks)
    gradient_kernel(const __grid_constant__ Batch batch) {
  using A = Accumulator<T>;
  using Stage = GradientStage<T, Shape>;
  constexpr int kDepth = Shape::kDepth, kBlockThreads = Shape::kBlockThreads;
  const Job& job = batch.jobs[blockIdx.y];
  if (blockIdx.x >= job.blocks) return;
  const MatmulProblem& p = job.problem;
  prefetch_ptr(p.segments);
  const TileGrid::Tile tile = job.grid.of(blockIdx.x);
  const int k0 = tile.k_tile * Shape::kM, n0 = tile.n_tile * Shape::kN;
  const int x_column = tile.head * p.k + k0, y_column = tile.head * p.n + n0;
  const bool x_aligned = vector_aligned<T>(p.x.data, p.x.stride, p.k);
  const bool y_aligned = vector_aligned<T>(p.y.data, p.y.stride, p.n);
  // Each of the first kN threads sums one column of y, for the bias.
  const bool owns_bias = k0 == 0 && threadIdx.x < lesser(Shape::kN, p.n - n0);

  const Cut first = p.segments.cut(tile.part, job.parts, kDepth);
  const Cut last = p.segments.cut(tile.part + 1, job.parts, kDepth);
  const SplitSums<A> splits = split_sums_of<A>(job);
  if (job.parts > 1 && threadIdx.x == 0 && x_column == 0 && y_column == 0) {
    splits.split[tile.part + 1] = p.segments.split_by(last);
    if (tile.part == 0) splits.split[0] = -1;
  }

  TileWalk<false> ahead(p.segments, first, last);
  auto produce = [&](Stage& stage) {
    if (ahead.done()) return;
    const int rows = ahead.rows(kDepth);
    stage.x.template load<kBlockThreads>(p.x, ahead.row, rows, x_column, p.k - k0, x_aligned);
    stage.y.template load<kBlockThreads>(p.y, ahead.row, rows, y_column, p.n - n0, y_aligned);
    if (threadIdx.x < kDepth) {
      const int64_t position = int64_t{ahead.row} + rows + threadIdx.x;
      prefetch_index(p.x, position, p.segments.rows);
      prefetch_index(p.y, position, p.segments.rows);
    }
    ahead.advance(p.segments, kDepth);
  };
  Pipeline<Stage, Shape::kStages, decltype(produce)> pipeline(produce);

  Sums sums;
  Input input(batch, tile, kGradientBytes<T, Sums, Shape>);
  for (TileWalk<true> walk(p.segments, first, last); !walk.done();) {
    const int t = walk.segment, begin = walk.row, end = walk.stop;
    sums.clear();
    A bias = 0;
    if (begin < end) input.begin_segment(t);
    for (; walk.segment == t; walk.advance(p.segments, kDepth)) {
      if (begin == end) continue;
      const Stage& stage = pipeline.next();
      input.write(stage.y, t, walk.row, walk.rows(kDepth));
      sums.multiply(stage.x, stage.y, walk.rows(kDepth), end - begin < kLeastSplitDepth);
      if (p.bias && owns_bias) {
        const auto y = stage.y.template tensor<T>();
        A column = 0;
#pragma unroll 16
        for (int i = 0; i < kDepth; ++i) column += static_cast<A>(y(threadIdx.x, i));
        bias += column;
      }
    }
    sums.finish();
    if (!p.segments.typed(t)) continue;

    const auto store = [&](auto* matrix, auto* vector) {
      using Out = std::remove_pointer_t<decltype(matrix)>;
      if (vector && owns_bias) vector[n0 + threadIdx.x] = static_cast<Out>(bias);
      sums.store(
          p.k - k0, p.n - n0, vector_aligned<Out>(matrix, p.n),
          [&](int i) { return matrix + int64_t{k0 + i} * p.n + n0; },
          [&](int i, int j) {
            A sum = 0;
            for (int row = begin; row < end && sum == sum; ++row) {
              const T *x = p.x.at<T>(row, x_column + i), *y = p.y.at<T>(row, y_column + j);
              if (x && y) sum += static_cast<A>(*x) * static_cast<A>(*y);
            }
            return sum;
          });
    };
    if (A* slot = splits.destination(p, tile.part, t, first, last)) {
      slot += int64_t{tile.head} * (p.k + 1) * p.n;
      store(slot, slot + int64_t{p.k} * p.n);
    } else if (t != last.segment) {
      store(p.weight_of<T>(t, tile.head), p.bias ? p.bias_of<T>(t, tile.head) : nullptr);
    }
  }
}

// Each block of the first launch gets `spread` blocks here, to share its part's elements. The last
// part comes first, since without a `ptr` it has all the work.
template <class T>
__global__ void merge_kernel(const __grid_constant__ Batch batch, int spread) {
  using A = Accumulator<T>;
  const Job& job = batch.jobs[blockIdx.y];
  const int64_t blocks_per_part = job.grid.size() * spread;
  const int part = job.parts - 1 - blockIdx.x / blocks_per_part;
  const SplitSums<A> splits = split_sums_of<A>(job);
  if (job.parts == 1 || part < 0 || !splits.ends_split(part)) return;
  for (int64_t i = blockIdx.x % blocks_per_part * kThreads + threadIdx.x;
       i < splits.slot_size(job.problem); i += blocks_per_part * kThreads) {
    splits.template merge<T>(job.problem, part, i);
  }
}

// False if the tile does not fit the device. An Input takes one problem, and its `product`.
template <class T, class Sums, class Shape, class Input = NoInputGradient>
bool launch_gradient(const MatmulProblem* problems, int count, const Context& context,
                     const MatmulProblem* product = nullptr) {
  using A = Accumulator<T>;
  constexpr auto kKernel = gradient_kernel<T, Sums, Shape, Input>;
  constexpr int kBytes = kGradientBytes<T, Sums, Shape> + Input::kSharedBytes;
  const int resident = resident_blocks<kKernel>(Shape::kBlockThreads, kBytes, context.device);
  if (resident == 0) return false;
  Batch batch =
      schedule(problems, count, resident, Shape::kDepth, 4 * Shape::kDepth,
               [](const MatmulProblem& p) { return gradient_grid(p, Shape::kM, Shape::kN); });
  if (product) batch.jobs[1].problem = *product;
  bool any_split = false;
  for (Job* job = batch.jobs; job < batch.jobs + count; ++job) {
    if (job->parts == 1) continue;
    job->workspace = context.workspace<A>(split_sum_count<A>(*job) + job->parts + 1);
    any_split = true;
  }
  launch(kKernel, {batch.most_blocks, Shape::kBlockThreads, kBytes, count}, context, batch);
  if (any_split) {
    constexpr int kSpread = (Shape::kM + 1) * Shape::kN / kThreads + 1;
    launch(merge_kernel<T>, {batch.most_blocks * kSpread, kThreads, 0, count}, context, batch,
           kSpread);
  }
  return true;
}

}  // namespace gnnlayers::cuda
