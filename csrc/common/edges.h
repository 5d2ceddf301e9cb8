// Arguments of the reduce and map kernels, which evaluate one message for each edge.
#pragma once

#include "common/combines.h"
#include "common/group.h"
#include "common/reducers.h"

namespace gnnlayers {

// A tensor [rows, outer, inner] of which the edge at each position reads one row. A stride of 0
// broadcasts, and the inner stride is 0 or 1. An edge whose row does not exist counts for nothing.
struct Operand {
  const void* data = nullptr;      // null if absent; never for a tensor, even one without rows
  const int32_t* index = nullptr;  // row for each position; null if the row is the position
  int rows = INT32_MAX;            // so an absent operand drops no edge
  uint32_t row_bytes = 0;
  int64_t outer_stride = 0, inner_stride = 0;
  bool streamed = false;  // CUDA only: whether its rows should leave L2 to those of the others

  GNN_INLINE int row(int position) const { return guarded_row(index, position, rows); }

  template <class T>
  GNN_INLINE const T* at(int row, int outer, int inner) const {
    const char* first = static_cast<const char*>(data) + int64_t{row} * row_bytes;
    return reinterpret_cast<const T*>(first) + (outer * outer_stride + inner * inner_stride);
  }
};

// The most elements in a row, whose bytes are counted in 32 bits.
constexpr int kMostColumns = 1 << 28;

// weight * combine(lhs, rhs). The weight has the accumulator's type and no inner axis.
struct Message {
  CombineKind combine;
  Operand lhs, rhs, weight;
};

// Lets an element through only where `message` equals `extreme`, if there is one, and was not cut
// off by a ReLU. The gradients of min, max and ReLU, of any order, are sums behind a gate, so no
// winner per edge and channel is ever stored.
struct Gate {
  Message message;
  Operand extreme;

  GNN_INLINE bool present() const { return message.lhs.data != nullptr; }

  template <class T, class A>
  GNN_INLINE static bool ties(A message, A stored) {
    return is_extreme(static_cast<A>(static_cast<T>(message)), stored);
  }

  template <class T, class A>
  GNN_INLINE bool passes(A weight, A value, A stored) const {
    return opens(ties<T>(weight * value, stored), value);
  }

  template <class A>
  GNN_INLINE bool opens(bool tied, A value) const {
    return (!extreme.data | tied) & ((message.combine != CombineKind::kRectify) | (value != 0));
  }
};

struct EdgeTerms {
  DType dtype;
  int outer, inner;
  Message message;
  Gate gate;
  Operand mask;  // one bool for each edge

  GNN_INLINE bool keeps(int position) const {
    if (!mask.data) return true;
    const int row = mask.row(position);
    return row >= 0 && *mask.at<uint8_t>(row, 0, 0);
  }
};

constexpr int kMaxOutputs = 4;

// out[k][g] = statistic k of the messages of group g. Only a sum may have a gate.
struct ReduceArgs {
  EdgeTerms terms;
  ReducerKind reducer;
  Grouping grouping;
  const int32_t* keys;     // the group at each position, if an operand may be indexed by it
  double empty_bound;      // see empty_stats
  void* out[kMaxOutputs];  // each [groups, outer, inner], contiguous
  void* shares;            // makes a sum a mean, and gets one over each group's number of edges

  // A sum or mean without an outer axis may end as `scale[g] * sum + (1 + epsilon) * start[g]`.
  const void* scale;    // in the accumulator's type; may be null
  Operand start;        // has no index; may be absent, and on a GPU may be out[0]
  const void* epsilon;  // one element; may be null

  template <class T>
  GNN_INLINE Accumulator<T> start_factor() const {
    return epsilon ? 1 + static_cast<Accumulator<T>>(*static_cast<const T*>(epsilon)) : 1;
  }
};

// out[e] = message(e) * factor(e), as [edges, outer, inner]; or if `summed` its sum over the inner
// axis, as [edges, outer] in the accumulator's type. Dropped edges give 0.
struct MapArgs {
  EdgeTerms terms;
  Operand factor;  // may be absent unless `summed`
  bool summed;
  int edges;
  void* out;
};

}  // namespace gnnlayers
