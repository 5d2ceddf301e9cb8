// The segment matmul in split-TF32 on Hopper, for the widths at which the portable kernels are
// bound by their arithmetic.
#include "cuda/segment_matmul/tiling.cuh"
#include "cuda/segment_matmul/warpgroup_sums.cuh"

namespace gnnlayers::cuda {
namespace {

template <int N, int Stages>
using HopperShape = TileShape<128, N, kFactorDepth, 128 / kWarpRows, 1, Stages, 1>;

// What is left of shared memory beside the product's stages holds a matrix of so many elements.
constexpr int kResidentElements = 128 * 128;

struct RowStage {
  SharedTile<float, kWarpRows, kFactorDepth, true> of_warp[128 / kWarpRows];
};

// As product_kernel, but a segment's matrix and bias stay in shared memory, and each warp copies
// its own rows. So within a segment one warpgroup can store while the other multiplies.
template <class Shape>
__global__ void __launch_bounds__(Shape::kBlockThreads, 1)
    resident_product_kernel(const __grid_constant__ Batch batch) {
  using Sums = WarpgroupSums<Shape>;
  using Factor = typename Sums::Factor;
  constexpr int kM = Shape::kM, kDepth = Shape::kDepth;
  const Job& job = batch.jobs[blockIdx.y];
  if (blockIdx.x >= job.blocks) return;
  const MatmulProblem& p = job.problem;
  prefetch_ptr(p.segments);
  const TileGrid::Tile tile = job.grid.of(blockIdx.x);
  const int n0 = tile.n_tile * Shape::kN, columns = p.n - n0, steps = divide_up(p.k, kDepth);
  const int warp = threadIdx.x / kWarp, own = warp * kWarpRows;
  const bool x_aligned = vector_aligned<float>(p.x.data, p.x.stride, p.k);

  TileWalk<false> walk(p.segments, p.segments.cut(tile.part, job.parts, kM),
                       p.segments.cut(tile.part + 1, job.parts, kM));
  TileWalk<false> ahead = walk;
  int step_ahead = 0;
  auto produce = [&](RowStage& stage) {
    if (ahead.done()) return;
    const int k0 = step_ahead * kDepth, rows = ahead.rows(kM);
    const int depth = p.segments.typed(ahead.segment) ? p.k - k0 : 0;
    stage.of_warp[warp].load<kWarp>(p.x, ahead.row + own, rows - own, tile.head * p.k + k0, depth,
                                    x_aligned);
    if (step_ahead == 0) {
      const int position = ahead.row + own + threadIdx.x % kWarpRows;
      prefetch_index(p.x, position + rows, p.segments.rows);
      prefetch_index(p.y, position, p.segments.rows);
    }
    if (++step_ahead == steps) step_ahead = 0, ahead.advance(p.segments, kM);
  };
  Pipeline<RowStage, Shape::kStages, decltype(produce), Sharing::kWarp> pipeline(produce);

  float* bias = shared_at<float>(Shape::kStages * sizeof(RowStage));
  Factor* factors = Factor::behind(Shape::kStages * sizeof(RowStage) + Shape::kN * sizeof *bias);
  Sums sums;
  for (int held = INT_MIN; !walk.done(); walk.advance(p.segments, kM)) {
    const ProductTile<float> product{p, tile.head, n0, walk.segment, walk.row};
    if (held != walk.segment) {
      held = walk.segment;
      const float* weight = p.weight_of<float>(held, tile.head) + n0 * p.n_stride;
      const int depth = p.segments.typed(held) ? p.k : 0;
      __syncthreads();
      if (threadIdx.x < Shape::kN) bias[threadIdx.x] = product.bias(threadIdx.x);
#pragma unroll 2
      for (int k0 = 0; k0 < p.k; k0 += kDepth) {
        factors[k0 / kDepth].template fill<Shape::kBlockThreads>(
            p.n_stride != 1, [&](int j, int d) {
              const float* from = weight + j * p.n_stride + (k0 + d) * p.k_stride;
              return j < columns && k0 + d < depth ? __ldg(from) : 0.f;
            });
      }
      Factor::publish();
    }
    p.bias ? sums.reset([&](int j) { return bias[j]; }) : sums.clear();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      sums.start(pipeline.next().of_warp[warp].template tensor<float>(), factors[step]);
    }
    sums.finish();
    product.store(sums, walk.rows(kM));
  }
}

template <int kN>
bool launch_resident(const MatmulProblem* problems, int count, const Context& context) {
  using Shape = HopperShape<kN, 5>;
  constexpr int kBytes = Shape::kStages * sizeof(RowStage) +
                         sizeof(float) * (kN + 2 * kResidentElements) + alignof(SplitFactor<kN>);
  return launch_product<resident_product_kernel<Shape>, Shape, kBytes>(problems, count, context);
}

// For gradient_kernel. The instructions take the right factor along its depth only, so y is
// transposed as it is split, while the product before it runs.
template <class Shape>
class TransposingSums : public WarpgroupSums<Shape> {
  using Base = WarpgroupSums<Shape>;
  using Factor = typename Base::Factor;

 public:
  static constexpr int kSharedBytes = 2 * sizeof(Factor) + alignof(Factor);

  template <class Left, class Right>
  __device__ void multiply(const Left& left, const Right& right, int depth, bool shallow) {
    if (shallow) return Base::multiply(left, right, depth, true);
    Factor& factor = Factor::behind(Shape::kStages * sizeof(GradientStage<float, Shape>))[turn_];
    turn_ = !turn_;
    factor.template fill<Shape::kBlockThreads>(false, right.template tensor<float>());
    Factor::publish();
    const int own = threadIdx.x / kWarp * kWarpRows;
    this->start([&](int i, int d) { return left.template tensor<float>()(own + i, d); }, factor);
  }

 private:
  int turn_ = 0;
};

void hopper_product(const MatmulProblem* problems, int count, const Context& context) {
  int shallowest = INT_MAX, depth = 0, width = 0;
  for (const MatmulProblem* p = problems; p < problems + count; ++p) {
    shallowest = lesser(shallowest, p->k), depth = greater(depth, p->k);
    width = greater(width, p->n);
  }
  const auto fits = [&](int tile) {
    return fills(width, tile) && depth <= kResidentElements / tile;
  };
  const bool launched =
      shallowest >= kLeastSplitDepth &&
      (fits(128) ? launch_resident<128>(problems, count, context)
                 : depth > 64 && fits(64) && launch_resident<64>(problems, count, context));
  if (!launched) kSplitTf32.product(problems, count, context);
}

void hopper_gradient(const MatmulProblem* problems, int count, const Context& context) {
  using Shape = HopperShape<128, 4>;
  const bool launched =
      fills(gradient_width(problems, count), Shape::kN) &&
      launch_gradient<float, TransposingSums<Shape>, Shape>(problems, count, context);
  if (!launched) kSplitTf32.gradient(problems, count, context);
}

bool both(const MatmulProblem& gradient, const MatmulProblem& product, const Context& context) {
  return kSplitTf32.both_gradients(gradient, product, context);
}

}  // namespace

const MatmulVariant kHopperSplitTf32{hopper_product, hopper_gradient, both};

}  // namespace gnnlayers::cuda
