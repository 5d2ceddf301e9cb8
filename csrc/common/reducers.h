// How a row's messages become its statistics, for SpMM and rspmm on both devices.
#pragma once

#include "common/exp.h"

namespace gnnlayers {

enum class ReducerKind { kSum, kMin, kMax, kCountedMin, kCountedMax, kMoments, kSoftmax };

template <class A, int kCount>
struct Stats {
  A at[kCount];
};

// Whether a message, rounded to the output's type, is the extreme that its row stored. A NaN is.
template <class Word>
GNN_INLINE auto is_extreme(Word message, Word extreme) {
  return (message == extreme) | (message != message);
}

// A reducer's kOutputs statistics start at `identity` and take in each edge's `term` by `merge`,
// which also joins two partial results. The first kNarrow are stored as the elements' type T, and
// the others as its accumulator A.
struct Sum {
  static constexpr int kOutputs = 1, kNarrow = 1;
  template <class A>
  GNN_INLINE static Stats<A, 1> identity() {
    return {{A{}}};
  }
  template <class T, class A>
  GNN_INLINE static Stats<A, 1> term(A weight, A value) {
    return {{weight * value}};
  }
  template <class A>
  GNN_INLINE static Stats<A, 1> merge(Stats<A, 1> a, Stats<A, 1> b) {
    return {{a.at[0] + b.at[0]}};
  }
  // Turns the merged statistics into the stored ones.
  template <class Merged>
  GNN_INLINE static Merged finish(Merged stats) {
    return stats;
  }
};

template <bool kLargest>
struct Extreme : Sum {
  // A NaN wins, as in torch.
  template <class A>
  GNN_INLINE static A of(A a, A b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<A, float>) {
      if (kLargest) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      if (!kLargest) asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    }
#endif
    return ((kLargest ? b > a : b < a) | (b != b)) ? b : a;
  }
  template <class A>
  GNN_INLINE static Stats<A, 1> identity() {
    return {{splat<A>(kLargest ? -INFINITY : INFINITY)}};
  }
  template <class A>
  GNN_INLINE static Stats<A, 1> merge(Stats<A, 1> a, Stats<A, 1> b) {
    return {{of(a.at[0], b.at[0])}};
  }
};
using Min = Extreme<false>;
using Max = Extreme<true>;

// An extreme, and how many messages tie for it (1 in an empty row).
template <class Plain>
struct Counted {
  static constexpr int kOutputs = 2, kNarrow = 1;
  template <class A>
  GNN_INLINE static Stats<A, 2> identity() {
    return {{Plain::template identity<A>().at[0], 0}};
  }
  template <class T, class A>
  GNN_INLINE static Stats<A, 2> term(A weight, A value) {
    return {{static_cast<A>(static_cast<T>(weight * value)), 1}};
  }
  template <class A>
  GNN_INLINE static Stats<A, 2> merge(Stats<A, 2> a, Stats<A, 2> b) {
    const A best = Plain::of(a.at[0], b.at[0]);
    return {{best, (is_extreme(a.at[0], best) ? a.at[1] : 0) +
                       (is_extreme(b.at[0], best) ? b.at[1] : 0)}};
  }
  template <class A>
  GNN_INLINE static Stats<A, 2> finish(Stats<A, 2> stats) {
    return {{stats.at[0], greater<A>(stats.at[1], 1)}};
  }
};

// PNA's statistics: sum, sum of squares (the weight enters once), min and max.
struct Moments : Sum {
  static constexpr int kOutputs = 4, kNarrow = 4;
  static constexpr int kSum = 0, kSquares = 1, kMin = 2, kMax = 3;
  template <class A>
  GNN_INLINE static Stats<A, 4> identity() {
    return {{A{}, A{}, splat<A>(INFINITY), splat<A>(-INFINITY)}};
  }
  template <class T, class A>
  GNN_INLINE static Stats<A, 4> term(A weight, A value) {
    const A weighted = times(weight, value);
    return {{weighted, weighted * value, weighted, weighted}};
  }
  template <class A>
  GNN_INLINE static Stats<A, 4> merge(Stats<A, 4> a, Stats<A, 4> b) {
    return {{a.at[0] + b.at[0], a.at[1] + b.at[1], Min::of(a.at[2], b.at[2]),
             Max::of(a.at[3], b.at[3])}};
  }
};

// The online softmax: the largest score, and one over the sum of exp(score - largest).
struct Softmax {
  static constexpr int kOutputs = 2, kNarrow = 0;
  template <class A>
  GNN_INLINE static Stats<A, 2> identity() {
    return {{kNoScore<A>, 0}};
  }
  template <class T, class A>
  GNN_INLINE static Stats<A, 2> term(A weight, A value) {
    return {{weight * value, 1}};
  }
  template <class A>
  GNN_INLINE static Stats<A, 2> merge(Stats<A, 2> a, Stats<A, 2> b) {
    const bool rises = b.at[0] > a.at[0];
    const A high = rises ? b.at[0] : a.at[0], low = rises ? a.at[0] : b.at[0];
    return {{high, (rises ? b.at[1] : a.at[1]) + (rises ? a.at[1] : b.at[1]) * decay(low - high)}};
  }
  // A row that is all -inf gets zeros, and one with +inf gets NaN, as in torch.
  template <class A>
  GNN_INLINE static Stats<A, 2> finish(Stats<A, 2> stats) {
    const A sum = stats.at[1] + (stats.at[0] - stats.at[0]);
    return {{stats.at[0], sum == 0 ? 0 : 1 / sum}};
  }
};

template <class Body>
inline void dispatch_reducer(ReducerKind kind, Body body) {
  switch (kind) {
    case ReducerKind::kSum:
      return body(Sum{});
    case ReducerKind::kMin:
      return body(Min{});
    case ReducerKind::kMax:
      return body(Max{});
    case ReducerKind::kCountedMin:
      return body(Counted<Min>{});
    case ReducerKind::kCountedMax:
      return body(Counted<Max>{});
    case ReducerKind::kMoments:
      return body(Moments{});
    case ReducerKind::kSoftmax:
      return body(Softmax{});
  }
}

// The merged statistics of a row without edges: 0 for a sum, `bound` for a min, `-bound` for a
// max. Emptiness is decided by count, since an infinite extreme may be a real one.
template <class Reducer, class A>
GNN_INLINE Stats<A, Reducer::kOutputs> empty_stats(A bound) {
  auto stats = Reducer::template identity<A>();
  for (A& stat : stats.at) stat = stat > 0 ? bound : stat < 0 ? A(0) - bound : A(0);
  return stats;
}

}  // namespace gnnlayers
