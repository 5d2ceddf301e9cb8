// Arguments of the rspmm kernel: messages `weight * combine(input[source], relation[type])` in a
// batch of feature sets over one graph, their aggregate at each target, and its gradients.
#pragma once

#include "common/messages.h"

namespace gnnlayers {

enum class RelationKind { kAdd, kMul, kRotate };
enum class AggregateKind { kSum, kMean, kMin, kMax, kPna };

// Sorted by target; by the index to differentiate by; and in any order, with `own` by index too.
enum class RspmmStep { kForward, kBackward, kBackwardByWeight };

// Operands are [rows, batch, width] with an inner stride of 1, and outputs are contiguous
// [batch, rows, *]. The backward coefficients say how a target's gradient depends on a message: for
// a sum they are that gradient, and otherwise kForward makes them, in the accumulator's type.
struct RspmmArgs {
  RspmmStep step;
  DType dtype;
  RelationKind combine;
  AggregateKind aggregate;
  int batch, width;

  Csr csr;
  const int32_t* perm;  // the edge at each position; null if it is the position
  const uint8_t* mask;  // for each edge; may be null
  const void* weight;   // for each edge, in the accumulator's type; may be null

  //                  kForward                     the gradients
  Operand first;   // input, by index                the operand that is not `own`, by index
  Operand second;  // relation, by index             the coefficients, by index
  Operand own;     // input, to put before the rest  the operand to differentiate by
  Operand addend;  // the boundary, or absent        what to add the gradient to, or absent

  // Of kForward alone. Given `upstream`, the gradient of its features, it writes their
  // coefficients.
  Operand upstream;
  const int32_t* degree;  // of each target; may be null for a sum
  double empty_bound;     // see empty_stats
  void* addend_gradient;  // may be null

  void* out;

  GNN_INLINE bool weighs_edges() const { return mask || weight; }

  // Every tile reads the mask and the weights, so they are put in the positions' order once. A
  // masked edge gets row -1.
  template <class A>
  GNN_INLINE void arrange(int position, int32_t* rows, A* weights) const {
    const int edge = perm ? perm[position] : position;
    if (mask) rows[position] = mask[edge] ? first.index[position] : -1;
    if (weight) weights[position] = static_cast<const A*>(weight)[edge];
  }

  // The same call, on what `arrange` has written.
  GNN_INLINE RspmmArgs arranged(const int32_t* rows, const void* weights) const {
    RspmmArgs args = *this;
    if (mask) args.first.index = rows;
    if (weight) args.weight = weights;
    args.perm = nullptr, args.mask = nullptr;
    return args;
  }
};

}  // namespace gnnlayers
