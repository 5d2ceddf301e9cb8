// Arguments of build_csr, which checks a caller's edges, gives them loops and sorts them.
#pragma once

#include "common/csr.h"

namespace gnnlayers {

// One index of the edges, with any stride.
struct GivenIndex {
  const void* data;
  bool wide;  // int64, else int32
  int64_t stride;
  int size;          // its values must lie in [0, size)
  int32_t* checked;  // gets a copy; may be null
  int32_t* looped;   // gets a copy without the loops, and then a loop at each node; may be null

  GNN_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i * stride]
                : static_cast<const int32_t*>(data)[i * stride];
  }
};

struct EdgeCopy {
  static constexpr int kMostIndices = 3;

  GivenIndex indices[kMostIndices];
  int count, edges;
  int written;  // the edges and the new loops; 0 if nothing is copied

  // An edge that is out of range becomes -1 in every index. Returns whether it was in range.
  GNN_INLINE bool write(int edge) const {
    if (edge >= edges)
      return indices[0].looped[edge] = indices[1].looped[edge] = edge - edges, true;
    int64_t values[kMostIndices] = {};
    bool in_range = true;
    GNN_UNROLL
    for (int k = 0; k < kMostIndices; ++k) {
      if (k < count) values[k] = indices[k][edge];
      in_range &=
          k >= count || static_cast<uint64_t>(values[k]) < static_cast<uint64_t>(indices[k].size);
    }
    GNN_UNROLL
    for (int k = 0; k < kMostIndices; ++k) {
      const int value = in_range ? values[k] : -1;
      if (indices[k].checked) indices[k].checked[edge] = value;
      if (indices[k].looped) indices[k].looped[edge] = values[0] == values[1] ? -1 : value;
    }
    return in_range;
  }
};

// An index in [-1, rows), and what a stable sort makes of it. Without `perm`, it is sorted already.
struct IndexSort {
  int32_t *index, *keys, *perm;
  int32_t *other, *col;  // another index, and the same in the sorted order; may be null
  Csr csr;

  // So many low bits of -1 are more than any row's.
  int bits() const { return std::ilogb(static_cast<double>(csr.rows | 1)) + 1; }
};

// What a GPU tells the host of a build, without a copy or a sync: it writes the build's ticket to
// pinned memory. Reports are reused in turn, so one that has another ticket proves nothing.
struct Report {
  int64_t out_of_range, unsplit;
};

constexpr int kMostSorts = 2, kReports = 4096;

// The sorts are alike in their positions, and in which pointers are null.
struct BuildCsrArgs {
  EdgeCopy copy;
  IndexSort sorts[kMostSorts];
  int count;
  Report* reports;  // CUDA only: kReports of them, the same at every call; or null
  int64_t* ticket;  // gets that of the range check and the first sort. The second has the next.
};

}  // namespace gnnlayers
