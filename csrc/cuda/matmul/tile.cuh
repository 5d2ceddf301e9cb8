// Tiles in shared memory, and the asynchronous copy that fills them.
#pragma once

#include <cute/tensor.hpp>

#include "cuda/runtime.cuh"

namespace gnnlayers::cuda {

// Starts copying kBytes from `row + column`, or zeros if `row` is null. CuTe's atom for this takes
// references, which cannot be null.
template <int kBytes, class T>
__device__ void copy_or_zero(const T* row, int column, T* to) {
  const uint32_t shared = cute::cast_smem_ptr_to_uint(to), size = row ? kBytes : 0;
  const uintptr_t from = reinterpret_cast<uintptr_t>(row) + column * sizeof(T);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared), "l"(from),
                 "r"(size));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(from),
                 "n"(kBytes), "r"(size));
  }
}

// One factor of a tile product: kSize rows (or columns) of the result by kDepth. It keeps the
// orientation that it has in global memory, depth along its rows if kDepthMajor. Rows are padded so
// that the matrix instructions' loads meet no bank twice.
template <class T, int kSize, int kDepth, bool kDepthMajor>
struct SharedTile {
  static constexpr int kRows = kDepthMajor ? kSize : kDepth;
  static constexpr int kColumns = kDepthMajor ? kDepth : kSize;
  static constexpr int kPitch = kColumns + (kDepthMajor ? kVector<T> : 8);
  static constexpr bool kAlongDepth = kDepthMajor;

  alignas(16) T data[kRows * kPitch];

  // As a CuTe tensor (size, depth) of `Element`, a type of T's width.
  template <class Element>
  __device__ auto tensor() const {
    using namespace cute;
    using Strides =
        std::conditional_t<kDepthMajor, Stride<Int<kPitch>, _1>, Stride<_1, Int<kPitch>>>;
    return make_tensor(make_smem_ptr(reinterpret_cast<const Element*>(data)),
                       Layout<Shape<Int<kSize>, Int<kDepth>>, Strides>{});
  }

  // Starts copying `rows` rows of `columns` elements from source(row), and fills the rest, and any
  // row whose source is null, with zeros. All kBlockThreads threads call it.
  template <int kBlockThreads, class Source>
  __device__ void load(int rows, int columns, bool aligned, Source source) {
    if (aligned) return load_vectors<kBlockThreads>(rows, columns, source);
#pragma unroll 4
    for (int i = threadIdx.x; i < kRows * kColumns; i += kBlockThreads) {
      const int row = i / kColumns, column = i % kColumns;
      const T* from = row < rows && column < columns ? source(row) : nullptr;
      T& to = data[row * kPitch + column];
      if constexpr (sizeof(T) >= 4) {
        copy_or_zero<sizeof(T)>(from, column, &to);
      } else {
        to = from ? from[column] : T{};  // there is no asynchronous copy of two bytes
      }
    }
  }

 private:
  template <int kBlockThreads, class Source>
  __device__ void load_vectors(int rows, int columns, Source source) {
    constexpr int kLanes = kColumns / kVector<T>, kStep = kBlockThreads / kLanes;
    constexpr int kPasses = kRows / kStep;
    static_assert(kBlockThreads % kLanes == 0 && kRows % kStep == 0);
    const int first = threadIdx.x / kLanes, column = threadIdx.x % kLanes * kVector<T>;
    const T* from[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = first + pass * kStep;
      from[pass] = row < rows && column < columns ? source(row) : nullptr;
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_or_zero<16>(from[pass], column, data + (first + pass * kStep) * kPitch + column);
    }
  }
};

// A ring of stages that copies fill kStages - 1 steps ahead of their use. `produce(stage)` starts
// the copies of the next step, if there is one.
template <class Stage, int kStages, class Produce>
class Pipeline {
 public:
  __device__ explicit Pipeline(Produce& produce) : produce_(produce) {
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) start(i);
  }

  // Waits for the next step's stage, and refills the one that the block has just finished with.
  __device__ const Stage& next() {
    cute::cp_async_wait<kStages - 2>();
    __syncthreads();
    start(used_);
    used_ = used_ == kStages - 1 ? 0 : used_ + 1;
    return stage(used_);
  }

 private:
  __device__ static Stage& stage(int i) {
    extern __shared__ uint4 shared_memory[];
    return reinterpret_cast<Stage*>(shared_memory)[i];
  }

  __device__ void start(int i) {
    produce_(stage(i));
    cute::cp_async_fence();
  }

  Produce& produce_;
  int used_ = kStages - 1;
};

}  // namespace gnnlayers::cuda
