// The loop over a row's edges, for SpMM, rspmm and attention.
//
// A sub-warp is a power-of-two number of neighboring lanes. It owns one chunk of the work list, and
// one feature tile. Each lane finds the rows of one edge, and the sub-warp then reads those edges a
// few at a time, each lane its own columns of them.
//
// NVRTC compiles this header, spmm.cuh and all that they include, so they use no standard library.
#pragma once

#include "common/csr.h"
#include "cuda/warp.cuh"

namespace gnnlayers::cuda {

// The edges that lanes `first`, `first + 1`, ... of a sub-warp have found.
struct Finders {
  int first, lanes;

  template <class Word>
  __device__ Word get(int e, Word word) const {
    return __shfl_sync(kAllLanes, word, first + e, lanes);
  }
};

__device__ inline bool is_below(int row, int rows) {
  return static_cast<unsigned>(row) < static_cast<unsigned>(rows);
}

// Calls visit(rows, Finders) for each kInFlight of the positions [begin, end). The whole warp has
// to take part.
//
// `Rows` is what a lane finds of one edge. Its `fetch(args, position)` waits for no load, and so
// runs one turn ahead. Its `check(args, exists)` then marks an edge that counts for nothing.
template <class Rows, int kInFlight, class Args, class Visit>
__device__ __forceinline__ void row_loop(const Args& args, int begin, int end, int lanes,
                                         Visit visit) {
  int position = begin + (threadIdx.x & (lanes - 1));
  Rows next;
  if (position < end) next.fetch(args, position);
#pragma unroll 1
  for (int left = warp_max(end - begin); left > 0; left -= lanes) {
    Rows rows = next;
    rows.check(args, position < end);
    position += lanes;
    if (position < end) next.fetch(args, position);
#pragma unroll 1
    for (int first = 0; first < lesser(lanes, left); first += kInFlight)
      visit(rows, Finders{first, lanes});
  }
}

}  // namespace gnnlayers::cuda
