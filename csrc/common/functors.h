// Combines and reducers, on accumulator scalars. A new message or reducer is one functor here and
// one case in its dispatch function; both devices then have it.
#pragma once

#include <cmath>

#include "common/base.h"

namespace gnnlayers {

enum class CombineKind { kCopy, kAdd, kSub, kMul, kDiv };
enum class ReducerKind { kSum, kMin, kMax, kMoments };

// clang-format off
struct Copy { template <class A> GNN_INLINE A operator()(A lhs, A) const { return lhs; } };
struct Add { template <class A> GNN_INLINE A operator()(A lhs, A rhs) const { return lhs + rhs; } };
struct Sub { template <class A> GNN_INLINE A operator()(A lhs, A rhs) const { return lhs - rhs; } };
struct Mul { template <class A> GNN_INLINE A operator()(A lhs, A rhs) const { return lhs * rhs; } };
struct Div { template <class A> GNN_INLINE A operator()(A lhs, A rhs) const { return lhs / rhs; } };
// clang-format on

template <class Body>
GNN_INLINE void dispatch_combine(CombineKind kind, Body body) {
  switch (kind) {
    case CombineKind::kCopy:
      return body(Copy{});
    case CombineKind::kAdd:
      return body(Add{});
    case CombineKind::kSub:
      return body(Sub{});
    case CombineKind::kMul:
      return body(Mul{});
    case CombineKind::kDiv:
      return body(Div{});
  }
}

// A reducer has kOutputs statistics, each named by its index `k`, which callers make a constant by
// unrolling. A statistic starts at `identity` and takes in each edge's `term` by `merge`, which
// also joins two partial results.
struct Sum {
  static constexpr int kOutputs = 1;
  template <class A>
  GNN_INLINE static A identity(int) {
    return 0;
  }
  template <class A>
  GNN_INLINE static A term(int, A weight, A value) {
    return weight * value;
  }
  template <class A>
  GNN_INLINE static A merge(int, A a, A b) {
    return a + b;
  }
};

template <bool kLargest>
struct Extreme : Sum {
  template <class A>
  GNN_INLINE static A identity(int) {
    return kLargest ? -INFINITY : INFINITY;
  }
  // A NaN wins, as in torch.
  template <class A>
  GNN_INLINE static A merge(int, A a, A b) {
    return ((kLargest ? b > a : b < a) | (b != b)) ? b : a;
  }
};
using Min = Extreme<false>;
using Max = Extreme<true>;

// PNA's statistics: sum, sum of squares (the weight enters once), min and max.
struct Moments {
  static constexpr int kOutputs = 4;
  template <class A>
  GNN_INLINE static A identity(int k) {
    return k < 2 ? 0 : k == 2 ? Min::identity<A>(0) : Max::identity<A>(0);
  }
  template <class A>
  GNN_INLINE static A term(int k, A weight, A value) {
    return k == 1 ? weight * value * value : weight * value;
  }
  template <class A>
  GNN_INLINE static A merge(int k, A a, A b) {
    return k < 2 ? a + b : k == 2 ? Min::merge(0, a, b) : Max::merge(0, a, b);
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
    case ReducerKind::kMoments:
      return body(Moments{});
  }
}

// What statistic `k` is for a group without edges: 0 for a sum, `bound` for a min, `-bound` for a
// max. Emptiness is decided by count, since an infinite extreme may be a real one.
template <class Reducer, class A>
GNN_INLINE A empty_value(int k, A bound) {
  const A identity = Reducer::template identity<A>(k);
  return identity > 0 ? bound : identity < 0 ? A(0) - bound : A(0);
}

// Whether a message, rounded to the output's type, is the extreme that its group stored.
template <class A>
GNN_INLINE bool is_extreme(A message, A extreme) {
  return (message == extreme) | ((message != message) & (extreme != extreme));
}

}  // namespace gnnlayers
