// Which V columns of a row a lane of SpMM, SDDMM or attention holds. A line is 2^line_bits lanes
// that share a stretch of one outer index.
#pragma once

#include "cuda/lanes.cuh"

namespace gnnlayers::cuda {

// Neighbors, which move as one word.
template <int V>
struct Packed {
  static constexpr int kWidth = V;
  static constexpr bool kPacked = true;

  static int lanes_for(int columns) { return columns / V; }
  __device__ static int first_of(int lane, int /*line_bits*/) { return lane * V; }

  Packed() = default;
  __device__ Packed(int /*line_bits*/, int /*left*/) {}

  __device__ bool has(int) const { return true; }

  template <class E>
  __device__ Pack<E, V> read(const E* from, int /*stride*/, bool streamed = false) const {
    const auto* words = reinterpret_cast<const WordOf<sizeof(Pack<E, V>)>*>(from);
    const auto word = streamed ? __ldcs(words) : __ldg(words);
    return reinterpret_cast<const Pack<E, V>&>(word);
  }

  template <class E>
  __device__ void write(const Pack<E, V>& pack, E* to, bool streamed = true) const {
    auto* whole = reinterpret_cast<Pack<E, V>*>(to);
    streamed ? stream(pack, whole) : void(*whole = pack);
  }
};

// Before CUDA 12.2, __ldg takes a bfloat16 only on Ampere.
template <class E>
__device__ E load(const E* from) {
  if constexpr (sizeof(E) == 2) {
    const uint16_t bits = __ldg(reinterpret_cast<const uint16_t*>(from));
    return reinterpret_cast<const E&>(bits);
  } else {
    return __ldg(from);
  }
}

// A line with fewer lanes would move parts of a sector.
constexpr int kLeastLine = 8;

// Columns a line apart, for rows of any width and alignment. With one column for each lane, such
// rows would take several times the warps.
template <int V>
class Spread {
 public:
  static constexpr int kWidth = V;
  static constexpr bool kPacked = false;

  static int lanes_for(int columns) {
    return greater<int>(lesser(columns, kLeastLine), divide_up(columns, V));
  }

  __device__ static int first_of(int lane, int line_bits) {
    const int in_line = lane & ((1 << line_bits) - 1);
    return (lane - in_line) * V + in_line;
  }

  // `left` counts the row's columns from the lane's first on.
  __device__ Spread(int line_bits, int left)
      : gap_(1 << line_bits), count_((left + gap_ - 1) >> line_bits) {
    asm("" : "+r"(count_));  // or the compiler works it out for each edge
  }

  __device__ bool has(int v) const { return v == 0 || v < count_; }

  // Of an operand with that inner stride. A column that does not exist is 0.
  template <class E>
  __device__ Pack<E, V> read(const E* from, int stride, bool /*streamed*/ = false) const {
    Pack<E, V> pack{};
    const int step = gap_ * stride;
#pragma unroll
    for (int v = 0; v < V; ++v, from = Lane<E, 1>::pinned(from + step)) {
      if (has(v)) pack.at[v] = load(from);
    }
    return pack;
  }

  template <class E>
  __device__ void write(const Pack<E, V>& pack, E* to, bool streamed = true) const {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (has(v)) Packed<1>{}.write<E>({pack.at[v]}, to + v * gap_, streamed);
    }
  }

 private:
  int gap_, count_;
};

// A lane's place in a row. A lane beyond the last column still finds edges for its sub-warp, and
// reads the first.
template <class Span>
struct Column {
  bool inside;
  int outer, inner;
  Span span;

  __device__ Column(int outer, int inner, int line_bits, int outers, int inners)
      : inside(outer < outers && inner < inners),
        outer(inside ? outer : 0),
        inner(inside ? inner : 0),
        span(line_bits, inside ? inners - inner : 0) {}
};

}  // namespace gnnlayers::cuda
