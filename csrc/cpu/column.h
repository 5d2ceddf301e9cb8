// Evaluates messages of one column. Reading a run of edges an operand at a time, it asks what the
// message consists of once for the run, and its arithmetic vectorizes along the edges.
#pragma once

#include "common/messages.h"
#include "cpu/elements.h"

namespace gnnlayers::cpu::GNN_ISA {

template <class T>
class Column {
 public:
  using A = Accumulator<T>;
  static constexpr int kRun = 128;

  // Edge i's message is weights[i] * values[i], if it counts.
  alignas(64) A values[kRun], weights[kRun];
  bool counts[kRun];

  // Of the positions [first, first + count), at most kRun. A call for each run costs nothing, and
  // spares compiling it for each caller.
  __attribute__((noinline)) void read(const EdgeTerms& terms, int first, int count, int outer) {
    first_ = first, count_ = count, outer_ = outer;
    for (int i = 0; i < count; ++i) counts[i] = terms.keeps(first + i);
    evaluate(terms.message, values, weights);
    if (terms.backward.present()) apply(terms.backward);
  }

  // An absent operand gives ones, and a row that does not exist drops its edge.
  template <class E>
  void gather(const Operand operand, A* __restrict to) {
    const int first = first_, count = count_, outer = outer_;
    if (!operand.data) return fill(to, count, A(1));
    for (int i = 0; i < count; ++i) {
      const int row = operand.row(first + i);
      to[i] = row < 0 ? 0 : static_cast<A>(*operand.at<E>(row, outer, 0));
      if (row < 0) counts[i] = false;
    }
  }

 private:
  void evaluate(const Message& message, A* lhs, A* weight) {
    gather<T>(message.lhs, lhs), gather<A>(message.weight, weight);
    if (message.combine == CombineKind::kCopy) return;
    alignas(64) A rhs[kRun];
    gather<T>(message.rhs, rhs);
    dispatch_combine(message.combine, [&](auto combine) {
#pragma omp simd
      for (int i = 0; i < count_; ++i) lhs[i] = combine.of(lhs[i], rhs[i]);
    });
  }

  void apply(const BackwardMask& backward) {
    alignas(64) A lhs[kRun], rhs[kRun], extremes[kRun];
    for (int i = 0; i < count_; ++i) values[i] *= weights[i], weights[i] = 1;
    if (backward.derivative != Derivative::kNone) {
      gather<T>(backward.message.lhs, lhs), gather<T>(backward.message.rhs, rhs);
      backward.dispatch_derivative([&](auto derive) {
#pragma omp simd
        for (int i = 0; i < count_; ++i) values[i] = derive(values[i], lhs[i], rhs[i]);
      });
    }
    if (!backward.extreme.data) return;
    A *rivals = lhs, *factors = rhs;
    evaluate(backward.message, rivals, factors), gather<T>(backward.extreme, extremes);
#pragma omp simd
    for (int i = 0; i < count_; ++i) {
      values[i] = backward.ties<T>(factors[i] * rivals[i], extremes[i]) ? values[i] : 0;
    }
  }

  int first_, count_, outer_;
};

}  // namespace gnnlayers::cpu::GNN_ISA
