// Arguments of the segment matmul, and the part of its weight gradient that both devices share.
#pragma once

#include "common/segments.h"

namespace gnnlayers {

// A matrix with unit column stride, read or written through an optional index.
struct IndexedRows {
  void* data;
  const int32_t* index;
  int rows;
  int64_t stride;

  // Null if the row does not exist.
  template <class T>
  GNN_INLINE T* at(int position, int64_t column) const {
    const int row = guarded_row(index, position, rows);
    return row < 0 ? nullptr : static_cast<T*>(data) + (row * stride + column);
  }
};

// For position i of segment t and head h, with rows of x [heads * k] and y [heads * n] wide:
//   product:          y[i, h] = x[i, h] @ weight[t, h] + bias[t, h]
//   weight gradient:  weight[t, h] = sum of x[i, h]^T y[i, h],  bias[t, h] = sum of y[i, h]
// A product's y.index repeats no row. A gradient's weight is contiguous. heads and n are positive.
struct MatmulProblem {
  IndexedRows x, y;
  Segments segments;
  void* weight;  // [segments, heads, k, n], where k_stride or n_stride is 1
  int64_t type_stride, head_stride, k_stride, n_stride;
  void* bias;  // [segments, heads, n], contiguous; null if absent
  int heads, k, n;

  template <class T>
  GNN_INLINE T* weight_of(int t, int head) const {
    return static_cast<T*>(weight) + (t * type_stride + head * head_stride);
  }

  template <class T>
  GNN_INLINE T* bias_of(int t, int head) const {
    return static_cast<T*>(bias) + (int64_t{t} * heads + head) * n;
  }
};

struct MatmulArgs {
  DType dtype;
  bool allow_tf32;
  const MatmulProblem* problems;
  int count;
  // Beside a single weight gradient, the product whose x is that one's y; else null.
  const MatmulProblem* input_gradient;
};

// The output tiles that each part of a problem's rows is worked for, one worker each.
struct TileGrid {
  int heads, k_tiles, n_tiles;

  struct Tile {
    int part, head, k_tile, n_tile;
  };

  GNN_INLINE int64_t size() const { return int64_t{heads} * k_tiles * n_tiles; }

  // Neighboring workers share their rows, which then come from the cache.
  GNN_INLINE Tile of(int worker) const {
    const int n_tile = worker % n_tiles, rest = worker / n_tiles;
    return {rest / k_tiles / heads, rest / k_tiles % heads, rest % k_tiles, n_tile};
  }
};

GNN_INLINE TileGrid product_grid(const MatmulProblem& p, int tile_n) {
  return {p.heads, 1, static_cast<int>(divide_up(p.n, tile_n))};
}

// Even with k = 0 there is a tile, for the bias.
GNN_INLINE TileGrid gradient_grid(const MatmulProblem& p, int tile_k, int tile_n) {
  return {p.heads, static_cast<int>(divide_up(greater(p.k, 1), tile_k)),
          static_cast<int>(divide_up(p.n, tile_n))};
}

// The weight gradient of a segment that several parts share. Each leaves its sum here, as the tail
// of its rows or, where the segment ends, as their head; `merge` adds them in the parts' order, so
// the result is repeatable.
template <class A>
struct SplitSums {
  A* sums;         // [parts, 2, heads, k + 1, n]; row k is the bias
  int32_t* split;  // [parts + 1]: Segments::split_by of each cut

  GNN_INLINE static int64_t slot_size(const MatmulProblem& p) {
    return int64_t{p.heads} * (p.k + 1) * p.n;
  }

  GNN_INLINE A* slot(const MatmulProblem& p, int part, bool tail) const {
    return sums + (2 * part + tail) * slot_size(p);
  }

  // Where `part` leaves its sum for segment t; null if it has the whole segment.
  GNN_INLINE A* destination(const MatmulProblem& p, int part, int t, Cut first, Cut last) const {
    if (t == p.segments.split_by(last)) return slot(p, part, true);
    return t == p.segments.split_by(first) ? slot(p, part, false) : nullptr;
  }

  GNN_INLINE bool ends_split(int part) const {
    return split[part] >= 0 && split[part + 1] != split[part];
  }

  // Finishes one element of the split segment that ends in `part`.
  template <class T>
  GNN_INLINE void merge(const MatmulProblem& p, int part, int64_t element) const {
    const int t = split[part];
    int first = 0;  // the last cut that does not split it
    for (int later = split[1] == t ? 1 : part; later - first > 1;) {
      const int middle = (first + later) / 2;
      (split[middle] == t ? later : first) = middle;
    }
#ifdef __CUDA_ARCH__
    constexpr int kInFlight = 32;  // there may be hundreds of parts, and each load takes long
#else
    constexpr int kInFlight = 1;
#endif
    const A* tails = slot(p, 0, true) + element;
    const int64_t step = 2 * slot_size(p);
    A sum = 0;
    for (int other = first; other < part; other += kInFlight) {
      A terms[kInFlight];
      for (int i = 0; i < kInFlight; ++i) terms[i] = tails[lesser(other + i, part - 1) * step];
      for (int i = 0; i < kInFlight; ++i) sum += other + i < part ? terms[i] : 0;
    }
    sum += slot(p, part, false)[element];

    const int64_t matrix = int64_t{p.k} * p.n, at = element % (matrix + p.n);
    const int head = element / (matrix + p.n);
    if (at < matrix) {
      p.weight_of<T>(t, head)[at] = static_cast<T>(sum);
    } else if (p.bias) {
      p.bias_of<T>(t, head)[at - matrix] = static_cast<T>(sum);
    }
  }
};

}  // namespace gnnlayers
