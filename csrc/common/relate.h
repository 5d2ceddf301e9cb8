// Arguments of the relate kernel: messages `weight * combine(input[source], relation[type])` in a
// batch of feature sets over one graph, their aggregate at each target, and its gradients.
#pragma once

#include "common/edges.h"

namespace gnnlayers {

enum class RelationKind { kAdd, kMul, kRotate };
enum class AggregateKind { kSum, kMean, kMin, kMax, kPna };

// Grouped by target; by the side to differentiate by; and in any order, with `own` by index too.
enum class RelateStep { kAggregate, kGradient, kWeightGradient };

// Operands are [rows, batch, width] with an inner stride of 1, and outputs are contiguous
// [batch, groups, *]. The slopes say how a target's gradient depends on a message: for a sum they
// are that gradient, and otherwise kAggregate makes them, in the accumulator's type.
struct RelateArgs {
  RelateStep step;
  DType dtype;
  RelationKind relation;
  AggregateKind aggregate;
  int batch, width;

  Grouping grouping;
  const int32_t* order;  // the edge at each position; null if it is the position
  const uint8_t* mask;   // for each edge; may be null
  const void* weight;    // for each edge, in the accumulator's type; may be null

  //                  kAggregate                     the gradients
  Operand first;   // input, by index                the operand that is not `own`, by index
  Operand second;  // relation, by index             the slopes, by index
  Operand own;     // input, to put before the rest  the operand to differentiate by
  Operand start;   // the boundary, or absent        what to add the gradient to, or absent

  // Of kAggregate alone. Given `upstream`, the gradient of its features, it writes their slopes.
  Operand upstream;
  const int32_t* degree;  // of each target; may be null for a sum
  double empty_bound;     // see empty_stats
  void* start_gradient;   // may be null

  void* out;

  GNN_INLINE bool weighs_edges() const { return mask || weight; }

  // Every slab reads the mask and the weights, so they are put in the positions' order once. A
  // masked edge gets row -1.
  template <class A>
  GNN_INLINE void arrange(int position, int32_t* rows, A* weights) const {
    const int edge = order ? order[position] : position;
    if (mask) rows[position] = mask[edge] ? first.index[position] : -1;
    if (weight) weights[position] = static_cast<const A*>(weight)[edge];
  }

  // The same call, on what `arrange` has written.
  GNN_INLINE RelateArgs arranged(const int32_t* rows, const void* weights) const {
    RelateArgs args = *this;
    if (mask) args.first.index = rows;
    if (weight) args.weight = weights;
    args.order = nullptr, args.mask = nullptr;
    return args;
  }
};

}  // namespace gnnlayers
