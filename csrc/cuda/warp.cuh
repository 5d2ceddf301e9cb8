// What device code needs of a warp and a block.
#pragma once

#include "common/base.h"

namespace gnnlayers::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kThreads = 256;  // of a block, where a kernel has no reason to choose
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kMostResident = 1024;  // threads of a multiprocessor
#else
constexpr int kMostResident = 1536;
#endif

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

__device__ inline int warp_max(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  for (int gap = 1; gap < kWarp; gap *= 2)
    value = greater(value, __shfl_xor_sync(kAllLanes, value, gap));
  return value;
#endif
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// What lies so many bytes, a multiple of 16, into the block's shared memory.
template <class Held>
__device__ Held* shared_at(int offset) {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<Held*>(shared_memory + offset / 16);
}

// Elements that move as one word of up to 16 bytes.
template <class T, int kSize>
struct alignas(lesser<int>(sizeof(T) * kSize, 16)) Pack {
  T at[kSize];
};

template <class T>
constexpr int kVector = 16 / sizeof(T);

}  // namespace gnnlayers::cuda
