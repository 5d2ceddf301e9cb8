// How a message combines its two operands, for SpMM, SDDMM and rspmm on both devices.
//
// A combine is `of` two words, with the gradients `d_lhs` and `d_rhs` of either. A new one is a
// functor here, a line in GNN_COMBINES, and an entry in gnnlayers/_primitives/combines.py.
#pragma once

#include "common/exp.h"

namespace gnnlayers {

#define GNN_FORMULA  \
  template <class W> \
  GNN_INLINE static W

// clang-format off
struct Copy {
  GNN_FORMULA of(W lhs, W) { return lhs; }
  GNN_FORMULA d_lhs(W grad, W, W) { return grad; }
  GNN_FORMULA d_rhs(W, W, W) { return W{}; }
};

struct Add {
  GNN_FORMULA of(W lhs, W rhs) { return lhs + rhs; }
  GNN_FORMULA d_lhs(W grad, W, W) { return grad; }
  GNN_FORMULA d_rhs(W grad, W, W) { return grad; }
};

struct Sub {
  GNN_FORMULA of(W lhs, W rhs) { return lhs - rhs; }
  GNN_FORMULA d_lhs(W grad, W, W) { return grad; }
  GNN_FORMULA d_rhs(W grad, W, W) { return -grad; }
};

struct Mul {
  GNN_FORMULA of(W lhs, W rhs) { return times(lhs, rhs); }
  GNN_FORMULA d_lhs(W grad, W, W rhs) { return grad * rhs; }
  GNN_FORMULA d_rhs(W grad, W lhs, W) { return grad * lhs; }
};

struct Div {
  GNN_FORMULA of(W lhs, W rhs) { return lhs / rhs; }
  GNN_FORMULA d_lhs(W grad, W, W rhs) { return grad / rhs; }
  GNN_FORMULA d_rhs(W grad, W lhs, W rhs) { return -(grad / rhs) * of(lhs, rhs); }
};

// A NaN stays, and lets the gradient through.
struct AddRelu {
  GNN_FORMULA of(W lhs, W rhs) { return lhs + rhs < 0 ? 0 : lhs + rhs; }
  GNN_FORMULA d_lhs(W grad, W lhs, W rhs) { return lhs + rhs <= 0 ? 0 : grad; }
  GNN_FORMULA d_rhs(W grad, W lhs, W rhs) { return d_lhs(grad, lhs, rhs); }
};

// For a softmax, whose rhs is the larger.
struct SubExp {
  GNN_FORMULA of(W lhs, W rhs) { return decay(lhs - rhs); }
  GNN_FORMULA d_lhs(W grad, W lhs, W rhs) { return grad * of(lhs, rhs); }
  GNN_FORMULA d_rhs(W grad, W lhs, W rhs) { return -d_lhs(grad, lhs, rhs); }
};

// Each functor, and its name in Python.
#define GNN_COMBINES(X)  \
  X(Copy, "copy")        \
  X(Add, "add")          \
  X(Sub, "sub")          \
  X(Mul, "mul")          \
  X(Div, "div")          \
  X(AddRelu, "add_relu") \
  X(SubExp, "sub_exp")

#define GNN_ENUMERATOR(Functor, name) k##Functor,
#define GNN_CASE(Functor, name) case CombineKind::k##Functor: return body(Functor{});

enum class CombineKind { GNN_COMBINES(GNN_ENUMERATOR) };

template <class Body>
GNN_INLINE void dispatch_combine(CombineKind kind, Body body) {
  switch (kind) { GNN_COMBINES(GNN_CASE) }
}
// clang-format on

// For rspmm, a combine may mix the kParts into which it cuts a row. A lane holds kCount words, as
// many of each part, and these give word i. All are commutative, so `d_lhs` serves either operand.
template <class Combine>
struct Elementwise {
  static constexpr int kParts = 1;
  template <int kCount, class Row>
  GNN_INLINE static auto of(const Row& lhs, const Row& rhs, int i) {
    return Combine::of(lhs[i], rhs[i]);
  }
  template <int kCount, class Word, class Row>
  GNN_INLINE static Word d_lhs(const Word* grad, const Row& lhs, const Row& rhs, int i) {
    return Combine::d_lhs(grad[i], lhs[i], rhs[i]);
  }
};

// The complex product, with the real parts first.
struct Rotate {
  static constexpr int kParts = 2;
  template <int kCount, class Row>
  GNN_INLINE static auto of(const Row& a, const Row& b, int i) {
    const int re = i % (kCount / 2), im = re + kCount / 2;
    return i == re ? times(a[re], b[re]) - times(a[im], b[im])
                   : times(a[re], b[im]) + times(a[im], b[re]);
  }
  template <int kCount, class Word, class Row>
  GNN_INLINE static Word d_lhs(const Word* grad, const Row&, const Row& b, int i) {
    const int re = i % (kCount / 2), im = re + kCount / 2;
    return i == re ? grad[re] * b[re] + grad[im] * b[im] : grad[im] * b[re] - grad[re] * b[im];
  }
};

}  // namespace gnnlayers
