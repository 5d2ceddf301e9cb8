// Evaluates messages of one column. Reading a run of edges an operand at a time, it asks what the
// message consists of once for the run, and its arithmetic vectorises along the edges.
#pragma once

#include "common/edges.h"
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

  // Of the positions [first, first + count), at most kRun.
  void read(const EdgeTerms& terms, int first, int count, int outer) {
    first_ = first, count_ = count, outer_ = outer;
    for (int i = 0; i < count; ++i) counts[i] = terms.keeps(first + i);
    evaluate(terms.message, values, weights);
    if (terms.gate.present()) apply(terms.gate);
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
      for (int i = 0; i < count_; ++i) lhs[i] = combine(lhs[i], rhs[i]);
    });
  }

  void apply(const Gate gate) {
    alignas(64) A rivals[kRun], factors[kRun], extremes[kRun];
    evaluate(gate.message, rivals, factors), gather<T>(gate.extreme, extremes);
#pragma omp simd
    for (int i = 0; i < count_; ++i) {
      const A value = weights[i] * values[i];
      values[i] = gate.passes<T>(factors[i], rivals[i], extremes[i]) ? value : 0, weights[i] = 1;
    }
  }

  int first_, count_, outer_;
};

}  // namespace gnnlayers::cpu::GNN_ISA
