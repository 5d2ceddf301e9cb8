// How a message combines its two operands, on accumulator scalars. A new combine is one functor
// here and one case in `dispatch_combine`; both devices then have it.
#pragma once

#include "common/exp.h"

namespace gnnlayers {

enum class CombineKind { kCopy, kAdd, kSub, kMul, kDiv, kRectify, kDecay };

// clang-format off
struct Copy { template <class A> GNN_INLINE A operator()(A lhs, A) const { return lhs; } };
struct Add { template <class A> GNN_INLINE A operator()(A lhs, A rhs) const { return lhs + rhs; } };
struct Sub { template <class A> GNN_INLINE A operator()(A lhs, A rhs) const { return lhs - rhs; } };
struct Mul { template <class A> GNN_INLINE A operator()(A lhs, A rhs) const { return lhs * rhs; } };
struct Div { template <class A> GNN_INLINE A operator()(A lhs, A rhs) const { return lhs / rhs; } };
// clang-format on

// ReLU of the sum. A NaN stays.
struct Rectify {
  template <class A>
  GNN_INLINE A operator()(A lhs, A rhs) const {
    return lhs + rhs < 0 ? 0 : lhs + rhs;
  }
};

// exp(lhs - rhs), where rhs is the larger.
struct Decay {
  template <class A>
  GNN_INLINE A operator()(A lhs, A rhs) const {
    return decay(lhs - rhs);
  }
};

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
    case CombineKind::kRectify:
      return body(Rectify{});
    case CombineKind::kDecay:
      return body(Decay{});
  }
}

}  // namespace gnnlayers
