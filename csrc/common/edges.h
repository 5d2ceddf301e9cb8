// Arguments of the reduce and map kernels, which evaluate one message for each edge.
#pragma once

#include "common/combines.h"
#include "common/group.h"
#include "common/reducers.h"

namespace gnnlayers {

// A tensor [rows, outer, inner] of which the edge at each position reads one row. A stride of 0
// broadcasts, and the inner stride is 0 or 1. An edge whose row does not exist counts for nothing.
struct Operand {
  const void* data;      // null if absent; never for a tensor, even one without rows
  const int32_t* index;  // row for each position; null if the row is the position
  int rows;
  int64_t row_stride, outer_stride, inner_stride;

  // An absent operand has row 0 everywhere, so that it drops no edge.
  GNN_INLINE int row(int position) const { return data ? guarded_row(index, position, rows) : 0; }

  template <class T>
  GNN_INLINE const T* at(int row, int outer, int inner) const {
    return static_cast<const T*>(data) +
           (row * row_stride + outer * outer_stride + inner * inner_stride);
  }
};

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
  GNN_INLINE bool passes(A weight, A value, A stored) const {
    const A rounded = static_cast<A>(static_cast<T>(weight * value));
    return (!extreme.data | is_extreme(rounded, stored)) &
           ((message.combine != CombineKind::kRectify) | (value != 0));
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
  double empty_bound;      // see empty_stats
  void* out[kMaxOutputs];  // each [groups, outer, inner], contiguous
  void* shares;            // makes a sum a mean, and gets one over each group's number of edges
};

// out[e] = message(e) * factor(e), as [edges, outer, inner]; or if `summed` its sum over the inner
// axis, as [edges, outer] in the accumulator's type. Dropped edges give 0.
struct MapArgs {
  EdgeTerms terms;
  Operand factor;  // may be absent
  bool summed;
  int edges;
  void* out;
};

}  // namespace gnnlayers
