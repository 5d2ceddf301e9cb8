// The gradient of x, taken inside the weight gradient's kernel from the rows of y that it has in
// shared memory, so that y is read once. A block's tile has to hold all of y's columns.
#pragma once

#include "cuda/segment_matmul/product.cuh"

namespace gnnlayers::cuda {

struct NoInputGradient {
  static constexpr int kSharedBytes = 0;

  __device__ NoInputGradient(const Batch&, TileGrid::Tile, int) {}
  __device__ void begin_segment(int) {}
  template <class Rows>
  __device__ void write(const Rows&, int, int, int) const {}
};

// Shape is the weight gradient's. The product's problem travels as the batch's second job.
template <class T, Math kMath, class Shape, int kWarpsM>
class InputGradient {
  static constexpr int kBlockThreads = Shape::kBlockThreads;
  using Own = TileShape<Shape::kDepth, Shape::kM, Shape::kN, kWarpsM,
                        kBlockThreads / kWarp / kWarpsM, Shape::kStages, Shape::kBlocks>;
  using Weight = SharedTile<T, Shape::kN, Shape::kM, false>;

 public:
  static constexpr int kSharedBytes = sizeof(Weight);

  // Its shared memory begins at byte `offset`.
  __device__ InputGradient(const Batch& batch, TileGrid::Tile tile, int offset)
      : p_(batch.jobs[1].problem),
        head_(tile.head),
        n0_(tile.k_tile * Shape::kM),
        weight_(*shared_at<Weight>(offset)) {}

  // The pipeline's next barrier publishes the matrix.
  __device__ void begin_segment(int t) {
    if (!p_.segments.typed(t)) return;
    const T* from = p_.weight_of<T>(t, head_) + n0_ * p_.n_stride;
    const int columns = p_.n - n0_;
    __syncthreads();
    if (p_.k_stride == 1) {
      const bool aligned =
          vector_aligned<T>(p_.weight, p_.type_stride, p_.head_stride, p_.n_stride, p_.k);
      const IndexedRows rows{const_cast<T*>(from), nullptr, INT_MAX, p_.n_stride};
      weight_.template load<kBlockThreads>(rows, 0, columns, 0, p_.k, aligned);
      cute::cp_async_fence();
      cute::cp_async_wait<0>();
      return;
    }
#pragma unroll 8
    for (int at = threadIdx.x; at < Shape::kM * Shape::kN; at += kBlockThreads) {
      const int j = at % Shape::kM, d = at / Shape::kM;
      weight_.data[j * Weight::kPitch + d] =
          j < columns && d < p_.k ? from[j + d * p_.k_stride] : T{};
    }
  }

  template <class Rows>
  __device__ void write(const Rows& y, int t, int position, int rows) const {
    TileSums<T, kMath, Own> sums;
    sums.clear();
    if (p_.segments.typed(t)) {
      sums.multiply(y.turned(), weight_.turned(), p_.k, p_.k < kLeastSplitDepth);
    }
    ProductTile<T>{p_, head_, n0_, t, position}.store(sums, rows);
  }

 private:
  const MatmulProblem& p_;
  int head_, n0_;
  Weight& weight_;
};

}  // namespace gnnlayers::cuda
