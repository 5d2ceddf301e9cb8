// The product of two packed blocks, which both segment matmul kernels are made of.
#pragma once

#include "cpu/elements.h"

namespace gnnlayers::cpu::GNN_ISA {

// A register tile is kTileRows by kTileVectors vectors: 24 of AVX-512's 32 registers, else 12.
constexpr int kTileRows = 6, kTileVectors = kVectorBytes == 64 ? 4 : 2;

constexpr int kBlock = 128;

// Calls body with `count`, which is at most kMost, as a compile-time constant.
template <int kMost, class Body>
GNN_INLINE void with_constant(int count, Body body) {
  if (count >= kMost) return body(std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, body);
}

// The same for a few columns, whose loop would take longer to begin than to run.
template <class Body>
GNN_INLINE void with_columns(int columns, Body body) {
  constexpr int kFew = 4;
  if (columns > 0 && columns <= kFew) return with_constant<kFew>(columns, body);
  body(columns);
}

// Accumulators in rows that lie `pitch` apart.
template <class A>
struct Matrix {
  A* data;
  int64_t pitch;

  GNN_INLINE A* row(int i) const { return data + i * pitch; }
  GNN_INLINE Matrix from(int i, int j) const { return {data ? row(i) + j : nullptr, pitch}; }
};

// Up to kBlock by kBlock accumulators. Rows are padded with zeros to whole vectors, and lie an odd
// number of cache lines apart so that a column does not fall into a few cache sets.
template <class A>
struct Block {
  static constexpr int kLanes = kVectorBytes / sizeof(A);
  typedef A Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(A)), may_alias));

  int pitch;
  alignas(64) A data[kBlock * (kBlock + 64 / sizeof(A))];

  GNN_INLINE static int vectors(int columns) { return divide_up(columns, kLanes); }
  GNN_INLINE A* row(int i) { return data + i * pitch; }

  GNN_INLINE Matrix<A> with_width(int columns) {
    constexpr int kLine = 64 / sizeof(A);
    pitch = (divide_up(columns, kLine) | 1) * kLine;
    return {data, pitch};
  }

  // Takes `rows` rows from source(i), which is null for a row of zeros.
  template <class Source>
  GNN_INLINE void pack(int rows, int columns, Source source) {
    constexpr int kLookAhead = 4;
    const Matrix<A> to = with_width(columns);
    with_columns(columns, [=](auto count) {
      for (int i = 0; i < rows && count > 0; ++i) {
        const auto* ahead = i + kLookAhead < rows ? source(i + kLookAhead) : nullptr;
        if (ahead) prefetch(ahead, count);
        if (const auto* from = source(i)) {
          pad(to.row(i), count);
          convert(from, count, to.row(i));
        } else {
          fill(to.row(i), vectors(count) * kLanes, A(0));
        }
      }
    });
  }

  // Takes the transpose of a matrix whose rows lie `stride` apart.
  template <class T>
  GNN_INLINE void pack_transposed(int rows, int columns, const T* from, int64_t stride) {
    with_width(columns);
    for (int i = 0; i < rows; ++i) pad(row(i), columns);
    const int step = pitch;
    for (int j = 0; j < columns; ++j, from += stride) {
#pragma GCC unroll 8
      for (int i = 0; i < rows; ++i) data[i * step + j] = static_cast<A>(from[i]);
    }
  }

 private:
  GNN_INLINE static void pad(A* row, int columns) {
    if (columns % kLanes) reinterpret_cast<Vector*>(row)[columns / kLanes] = Vector{};
  }
};

// Element (i, d) of the left factor lies at data[i * row_stride + d * depth_stride].
template <class A>
struct LeftFactor {
  const A* data;
  int64_t row_stride, depth_stride;
};

template <class A, int kRows, int kVectors>
void multiply_tile(LeftFactor<A> a, Matrix<A> b, Matrix<A> c, int depth, Matrix<A> start) {
  using Vector = typename Block<A>::Vector;
  Vector sums[kRows][kVectors] = {};
  for (int d = 0; d < depth; ++d, a.data += a.depth_stride, b.data += b.pitch) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[i][v] += a.data[i * a.row_stride] * reinterpret_cast<const Vector*>(b.data)[v];
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      if (start.data) sums[i][v] += reinterpret_cast<const Vector*>(start.row(i))[v];
      reinterpret_cast<Vector*>(c.row(i))[v] = sums[i][v];
    }
  }
}

// c = start + a @ b, where `start` may be null or c itself, for `rows` rows of `columns` columns,
// rounded up to whole vectors.
template <class A>
void multiply(LeftFactor<A> a, Matrix<A> b, Matrix<A> c, int rows, int columns, int depth,
              Matrix<A> start) {
  const int vectors = Block<A>::vectors(columns);
  for (int v = 0; v < vectors; v += kTileVectors) {
    const int column = v * Block<A>::kLanes;
    with_constant<kTileVectors>(vectors - v, [&](auto tile_vectors) {
      for (int i = 0; i < rows; i += kTileRows) {
        with_constant<kTileRows>(rows - i, [&](auto tile_rows) {
          multiply_tile<A, decltype(tile_rows)::value, decltype(tile_vectors)::value>(
              {a.data + i * a.row_stride, a.row_stride, a.depth_stride}, b.from(0, column),
              c.from(i, column), depth, start.from(i, column));
        });
      }
    });
  }
}

}  // namespace gnnlayers::cpu::GNN_ISA
