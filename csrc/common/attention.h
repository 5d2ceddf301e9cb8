// Arguments of the attention kernel: for each target and head, the softmax of its edges' scores and
// the sum of their values under it; and the gradients, which find the weights again.
#pragma once

#include "common/messages.h"

namespace gnnlayers {

enum class ScoreKind { kAdditive, kGatv2, kDot };

// The first two are sorted by target, and the last by source. Each needs the one before it.
enum class AttentionStep { kForward, kBackwardByTarget, kBackwardBySource };

// What the GPU's lanes can hold of a head.
constexpr int kWidestHead = 256;

// Whether an edge's weight is dropped is a hash of the seed, the edge and the head, so that every
// step draws the same mask. gnnlayers/_primitives/dropout.py has the same function.
struct Dropout {
  uint32_t low = 0, high = 0;  // of the seed
  uint32_t threshold = 0;      // hashes below it are dropped

  GNN_INLINE static uint32_t mix(uint32_t word) {
    word = (word ^ (word >> 16)) * 0x7feb352du;
    word = (word ^ (word >> 15)) * 0x846ca68bu;
    return word ^ (word >> 16);
  }

  GNN_INLINE bool keeps(int edge, int head) const {
    return mix(mix(edge + low) + high + head * 0x9e3779b9u) >= threshold;
  }
};

// A target's softmax, and what the gradient of a source needs of it.
template <class A>
struct alignas(2 * sizeof(A)) Normalizer {
  A largest, share;  // the log-sum-exp, in two parts so that large scores keep their weights
};

template <class A>
struct alignas(16) Summary {
  A largest, share;
  A mean;   // of the weights' gradients, under the weights
  A score;  // the target's own part, if the score is additive
};

// Operands have no index. Rows are [rows, heads, width], on 16-byte boundaries if a head is whole
// such words. Scalars are [rows, heads] in the accumulator's type. Outputs are contiguous, and null
// if they are not wanted.
struct AttentionArgs {
  AttentionStep step;
  DType dtype;
  ScoreKind score;
  int heads, width;
  double factor;  // a leaky ReLU's slope, or a dot product's scale

  Csr csr;
  const int32_t* perm;      // the edge at each position; null if it is the position
  const int32_t* neighbor;  // the other end at each position
  const uint8_t* mask;      // for each edge; may be null

  //                  kAdditive            kGatv2           kDot
  Operand value;   // rows                 rows             rows
  Operand source;  // scalars              absent           the keys
  Operand target;  // scalars, or absent   rows             the queries
  Operand edge;    // scalars, or absent   rows, or absent  rows for keys and values, or absent
  Operand upstream;
  // In the accumulator's type. kGatv2: [heads, width]. kAdditive: null, or [2, heads, width] if
  // the source's and the target's scalars are their dot products with one tensor of values. The
  // first step then writes those to `scalars`, and the gradient of the values includes theirs.
  const void* att;
  const void* bias;  // a row to add to each result; may be null

  const int64_t* seed;  // null without dropout
  uint32_t threshold;
  double kept_scale;

  void *out, *normalizers, *scalars, *summaries;
  void *value_gradient, *source_gradient, *target_gradient, *edge_gradient, *att_gradient;
  // CUDA only, with `scalars`; may be null. [targets, 2, heads, width] in the accumulator's type:
  // the rows whose dot products with a target's upstream gradient are its mean and the gradient of
  // its scalar. The first step writes them, and then the second reads no edge.
  void* saved_sums;
  int tile_heads = 0;  // CUDA only, and set there: a power of two that divides `heads`, or all

  GNN_INLINE int neighbors() const {
    return step == AttentionStep::kBackwardBySource ? upstream.rows : value.rows;
  }
  GNN_INLINE bool names_edges() const { return mask || edge.data || seed; }
  GNN_INLINE int att_rows() const { return score == ScoreKind::kAdditive ? 2 : 1; }
  // The same call with `scalars`, which are [2, rows, heads], as its two ends'.
  AttentionArgs reading_scalars() const {
    AttentionArgs args = *this;
    if (!scalars) return args;
    const uint32_t bytes = heads * (dtype == DType::kFloat64 ? 8 : 4);
    args.source = args.target = {scalars, nullptr, value.rows, bytes, 1, 1};
    args.target.data = args.source.at<char>(value.rows, 0, 0);
    return args;
  }
  GNN_INLINE Dropout dropout_of(int64_t drawn) const {
    return {static_cast<uint32_t>(drawn), static_cast<uint32_t>(drawn >> 32), threshold};
  }
};

}  // namespace gnnlayers
