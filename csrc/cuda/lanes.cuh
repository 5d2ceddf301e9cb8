// The columns that a lane holds in registers, for code that is shared with the CPU.
#pragma once

#include "cuda/warp.cuh"

namespace gnnlayers::cuda {

template <int kBytes>
using WordOf = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

// A store that leaves L2 to the gathered rows.
template <class E, int V>
__device__ void stream(const Pack<E, V>& pack, Pack<E, V>* to) {
  using Bits = WordOf<alignof(Pack<E, V>)>;
#pragma unroll
  for (int i = 0; i < sizeof pack / sizeof(Bits); ++i) {
    __stcs(reinterpret_cast<Bits*>(to) + i, reinterpret_cast<const Bits*>(&pack)[i]);
  }
}

template <class T, int V>
struct Lane {
  using Element = T;
  using Scalar = Accumulator<T>;
  using Word = Scalar;
  static constexpr int kWords = V, kColumns = V;

  // The columns move in words of up to 16 bytes.
  template <class E>
  using Bits = WordOf<alignof(Pack<E, V>)>;
  template <class E>
  static constexpr int kMoves = sizeof(Pack<E, V>) / sizeof(Bits<E>);

  template <class E>
  __device__ static Pack<E, V> read(const E* from) {
    Bits<E> bits[kMoves<E>];
#pragma unroll
    for (int i = 0; i < kMoves<E>; ++i) bits[i] = __ldg(reinterpret_cast<const Bits<E>*>(from) + i);
    return reinterpret_cast<const Pack<E, V>&>(bits);
  }

  template <class E>
  __device__ static void write(E* to, const Word* words) {
    Pack<E, V> pack;
#pragma unroll
    for (int v = 0; v < V; ++v) pack.at[v] = static_cast<E>(words[v]);
    stream(pack, reinterpret_cast<Pack<E, V>*>(to));
  }

  // Keeps the compiler from saving the registers by working a pointer out at each use.
  template <class E>
  __device__ static const E* pinned(const E* pointer) {
    asm("" : "+l"(pointer));
    return pointer;
  }

  __device__ static Word root(Word word) { return sqrt(word); }
};

// The sum over a sub-warp of 2^bits neighboring lanes, in each of them.
template <class A>
__device__ A subwarp_sum(A value, int bits) {
#pragma unroll
  for (int gap = 1; gap < kWarp; gap *= 2) {
    if (gap < 1 << bits) value += __shfl_xor_sync(kAllLanes, value, gap);
  }
  return value;
}

}  // namespace gnnlayers::cuda
