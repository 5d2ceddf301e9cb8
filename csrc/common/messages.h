// Arguments of SpMM and SDDMM, which evaluate one message for each edge.
#pragma once

#include "common/csr.h"
#include "common/functors.h"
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

enum class Derivative { kNone, kByLhs, kByRhs };

// Turns a gradient into that of a forward `message`, which is computed again for it. So no winner
// and no message is ever stored for each edge and channel.
struct BackwardMask {
  Message message;
  Operand extreme;        // if present, only an element that equals it passes a gradient on
  Derivative derivative;  // of the message's combine

  GNN_INLINE bool present() const { return message.lhs.data != nullptr; }

  template <class T, class A>
  GNN_INLINE static bool ties(A message, A stored) {
    return is_extreme(static_cast<A>(static_cast<T>(message)), stored);
  }

  // Calls body with the derivative, as a function of the gradient and the two operands.
  template <class Body>
  GNN_INLINE void dispatch_derivative(Body body) const {
    dispatch_combine(message.combine, [&](auto combine) {
      using Combine = decltype(combine);
      if (derivative == Derivative::kByLhs) {
        body([](auto grad, auto lhs, auto rhs) { return Combine::d_lhs(grad, lhs, rhs); });
      } else {
        body([](auto grad, auto lhs, auto rhs) { return Combine::d_rhs(grad, lhs, rhs); });
      }
    });
  }
};

struct EdgeTerms {
  DType dtype;
  int outer, inner;
  Message message;
  BackwardMask backward;
  Operand mask;  // one bool for each edge

  GNN_INLINE bool keeps(int position) const {
    if (!mask.data) return true;
    const int row = mask.row(position);
    return row >= 0 && *mask.at<uint8_t>(row, 0, 0);
  }
};

// Ends a sum or a mean without an outer axis as `row_scale * sum + (1 + eps) * addend`.
struct Epilogue {
  const void* row_scale;  // in the accumulator's type; may be null
  Operand addend;         // has no index; may be absent, and on a GPU may be the output
  const void* eps;        // one element; may be null

  template <class T>
  GNN_INLINE Accumulator<T> addend_factor() const {
    return eps ? 1 + static_cast<Accumulator<T>>(*static_cast<const T*>(eps)) : 1;
  }
};

constexpr int kMaxOutputs = 4;

// out[k][i] = statistic k of the messages of row i. Only a sum may have a backward mask.
struct SpmmArgs {
  EdgeTerms terms;
  ReducerKind reducer;
  Csr csr;
  const int32_t* keys;     // the row at each position, if an operand may be indexed by it
  double empty_bound;      // see empty_stats
  void* out[kMaxOutputs];  // each [rows, outer, inner], contiguous
  void* shares;            // makes a sum a mean, and gets one over each row's number of edges
  Epilogue epilogue;
};

// out[e] = message(e) * factor(e), as [edges, outer, inner]; or if `summed` its sum over the inner
// axis, as [edges, outer] in the accumulator's type. Dropped edges give 0.
struct SddmmArgs {
  EdgeTerms terms;
  Operand factor;  // may be absent unless `summed`
  bool summed;
  int edges;
  void* out;
};

}  // namespace gnnlayers
