// Tiles in shared memory, and the asynchronous copy that fills them.
#pragma once

#include <cute/tensor.hpp>

#include "common/segment_matmul.h"
#include "cuda/runtime.cuh"

namespace gnnlayers::cuda {

// Starts copying kBytes, or zeros unless `exists`. CuTe's atom for this takes references, which a
// missing row cannot give. Turing has no asynchronous copy, and waits for the load.
template <int kBytes, class T>
__device__ void copy_or_zero(const T* from, bool exists, T* to) {
#if __CUDA_ARCH__ < 800
  using Words = Pack<uint32_t, kBytes / 4>;
  Words words{};
  if (exists) words = *reinterpret_cast<const Words*>(from);
  *reinterpret_cast<Words*>(to) = words;
#else
  const uint32_t shared = cute::cast_smem_ptr_to_uint(to), size = exists ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared), "l"(from),
                 "r"(size));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(from),
                 "n"(kBytes), "r"(size));
  }
#endif
}

// A SharedTile whose size and depth have changed places. Four-byte elements are loaded in pairs,
// which at its pitch meet no bank twice; so its partner in a product has to be turned too.
template <class T, int kSize, int kDepth, int kPitch>
struct TurnedTile {
  static constexpr bool kAlongDepth = true, kInPairs = sizeof(T) == 4;

  const T* data;

  template <class Element>
  __device__ auto tensor() const {
    using namespace cute;
    return make_tensor(make_smem_ptr(reinterpret_cast<const Element*>(data)),
                       Layout<Shape<Int<kSize>, Int<kDepth>>, Stride<Int<kPitch>, _1>>{});
  }
};

// One factor of a tile product: kSize rows (or columns) of the result by kDepth. It keeps the
// orientation that it has in global memory, depth along its rows if kDepthMajor. Rows are padded so
// that the matrix instructions' loads meet no bank twice.
template <class T, int kSize, int kDepth, bool kDepthMajor>
struct SharedTile {
  static constexpr int kRows = kDepthMajor ? kSize : kDepth;
  static constexpr int kColumns = kDepthMajor ? kDepth : kSize;
  static constexpr int kPitch = kColumns + (kDepthMajor ? kVector<T> : 8);
  static constexpr bool kAlongDepth = kDepthMajor, kInPairs = false;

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

  __device__ TurnedTile<T, kDepth, kSize, kPitch> turned() const {
    static_assert(!kDepthMajor);
    return {data};
  }

  // Starts copying `rows` rows and `columns` columns of `source`, from (first, column). The rest of
  // the tile, and any row that does not exist, gets zeros. kCopiers threads call it: a block or a
  // warp.
  template <int kCopiers>
  __device__ void load(const IndexedRows& source, int first, int rows, int column, int columns,
                       bool aligned) {
    if (aligned) return load_vectors<kCopiers>(source, first, rows, column, columns);
    if constexpr (sizeof(T) == 2) {
      const bool even =
          (reinterpret_cast<uintptr_t>(source.data) / 2 | source.stride | column | columns) % 2 ==
          0;
      if (even) return load_words<kCopiers, 2>(source, first, rows, column, columns);
    }
    load_words<kCopiers, 1>(source, first, rows, column, columns);
  }

 private:
  template <int kCopiers, int kEach>
  __device__ void load_words(const IndexedRows& source, int first, int rows, int column,
                             int columns) {
#pragma unroll(sizeof(T) == 2 ? 4 : 2)
    for (int at = threadIdx.x % kCopiers * kEach; at < kRows * kColumns; at += kCopiers * kEach) {
      const int i = at / kColumns, j = at % kColumns;
      const T* from = i < rows && j < columns ? source.at<T>(first + i, column + j) : nullptr;
      if constexpr (kEach * sizeof(T) >= 4) {
        copy_or_zero<kEach * sizeof(T)>(from, from != nullptr, data + i * kPitch + j);
      } else {
        data[i * kPitch + j] = from ? *from : T{};  // there is no asynchronous copy of two bytes
      }
    }
  }

  template <int kCopiers>
  __device__ void load_vectors(const IndexedRows& source, int first, int rows, int column,
                               int columns) {
    constexpr int kLanes = kColumns / kVector<T>, kStep = kCopiers / kLanes;
    constexpr int kPasses = divide_up(kRows, kStep);
    static_assert(kCopiers % kLanes == 0 && (kRows % kStep == 0 || kPasses == 1));
    const int i = threadIdx.x % kCopiers / kLanes, j = threadIdx.x % kLanes * kVector<T>;
    if (kRows < kStep && i >= kRows) return;
    const int rows_left = j < columns ? rows - i : 0;
    const T* base = static_cast<const T*>(source.data) + (column + j);
    T* to = data + i * kPitch + j;

    if (!source.index) {
      const T* from = base + (first + i) * source.stride;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass, from += kStep * source.stride) {
        copy_or_zero<16>(from, pass * kStep < rows_left, to + pass * kStep * kPitch);
      }
      return;
    }
    int picked[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int position = first + i + pass * kStep;
      picked[pass] =
          pass * kStep < rows_left ? guarded_row(source.index, position, source.rows) : -1;
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_or_zero<16>(base + picked[pass] * source.stride, picked[pass] >= 0,
                       to + pass * kStep * kPitch);
    }
  }
};

// Who reads what a thread has copied.
enum class Sharing { kBlock, kWarp };

// A ring of stages that copies fill kStages - 1 steps ahead of their use. `produce(stage)` starts
// the copies of the next step, if there is one.
template <class Stage, int kStages, class Produce, Sharing kSharing = Sharing::kBlock>
class Pipeline {
 public:
  __device__ explicit Pipeline(Produce& produce) : produce_(produce) {
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) start(i);
  }

  // Waits for the next step's stage, and refills the one that the block has just finished with.
  __device__ const Stage& next() {
    cute::cp_async_wait<kStages - 2>();
    kSharing == Sharing::kBlock ? __syncthreads() : __syncwarp();
    start(used_);
    used_ = used_ == kStages - 1 ? 0 : used_ + 1;
    return stage(used_);
  }

 private:
  __device__ static Stage& stage(int i) { return shared_at<Stage>(0)[i]; }

  __device__ void start(int i) {
    produce_(stage(i));
    cute::cp_async_fence();
  }

  Produce& produce_;
  int used_ = kStages - 1;
};

}  // namespace gnnlayers::cuda
