// Evaluates the edges' messages over a slab of columns, for the reduce and map kernels.
#pragma once

#include "common/edges.h"
#include "cpu/elements.h"

namespace gnnlayers::cpu::GNN_ISA {

// Up to kSlab columns of one outer index: few enough that all buffers stay in the first cache.
constexpr int kSlab = 256;
struct Slab {
  int outer, inner, width;
};

template <class T>
class MessageReader {
 public:
  using A = Accumulator<T>;

  // weight * values[0 .. width). `values` is null for an edge that counts for nothing.
  struct Term {
    const A* values;
    A weight;
  };

  MessageReader(const EdgeTerms& terms, int positions) : terms_(terms), positions_(positions) {}

  // The result is valid until the next call.
  GNN_INLINE Term read(int position, Slab slab) {
    if (positions_ - position > kLookAhead) look_ahead(position + kLookAhead, slab);
    if (!terms_.keeps(position)) return {};
    const Term term = evaluate(terms_.message, position, slab, values_);
    return term.values && terms_.gate.present() ? gated(term, position, slab) : term;
  }

  // The operand's slab in the accumulator's type: in place if it can be, else in `buffer`. Null if
  // the row does not exist.
  GNN_INLINE static const A* load(const Operand& operand, int position, Slab slab, A* buffer) {
    const int row = operand.row(position);
    if (row < 0) return nullptr;
    const T* from = operand.at<T>(row, slab.outer, slab.inner);
    if (operand.inner_stride == 0) {
      fill(buffer, slab.width, static_cast<A>(*from));
    } else if constexpr (std::is_same_v<T, A>) {
      return from;
    } else {
      convert(from, slab.width, buffer);
    }
    return buffer;
  }

 private:
  static constexpr int kLookAhead = 8;

  GNN_INLINE void look_ahead(int position, Slab slab) const {
    look_ahead(terms_.message.lhs, position, slab);
    look_ahead(terms_.message.rhs, position, slab);
    look_ahead(terms_.gate.extreme, position, slab);
    const Operand& weight = terms_.message.weight;
    if (weight.index) prefetch(weight.at<A>(weight.row(position), slab.outer, 0), 1);
  }

  GNN_INLINE static void look_ahead(const Operand& operand, int position, Slab slab) {
    if (!operand.index) return;
    const int count = operand.inner_stride ? slab.width : 1;
    prefetch(operand.at<T>(operand.row(position), slab.outer, slab.inner), count);
  }

  GNN_INLINE Term evaluate(const Message& message, int position, Slab slab, A* buffer) {
    const int weight_row = message.weight.row(position);
    const A* lhs = load(message.lhs, position, slab, buffer);
    if (!lhs || weight_row < 0) return {};
    const A weight = message.weight.data ? *message.weight.at<A>(weight_row, slab.outer, 0) : 1;
    if (message.combine == CombineKind::kCopy) return {lhs, weight};

    const A* rhs = load(message.rhs, position, slab, scratch_);
    if (!rhs) return {};
    dispatch_combine(message.combine, [=](auto combine) {
#pragma omp simd
      for (int i = 0; i < slab.width; ++i) buffer[i] = combine(lhs[i], rhs[i]);
    });
    return {buffer, weight};
  }

  Term gated(Term term, int position, Slab slab) {
    const Gate gate = terms_.gate;
    const Term rival = evaluate(gate.message, position, slab, rival_);
    const A* extreme =
        gate.extreme.data ? load(gate.extreme, position, slab, scratch_) : rival.values;
    if (!rival.values || !extreme) return {};
#pragma omp simd
    for (int i = 0; i < slab.width; ++i) {
      const A value = term.weight * term.values[i];
      values_[i] = gate.passes<T>(rival.weight, rival.values[i], extreme[i]) ? value : 0;
    }
    return {values_, 1};
  }

  const EdgeTerms terms_;
  const int positions_;
  alignas(64) A values_[kSlab], rival_[kSlab], scratch_[kSlab];
};

}  // namespace gnnlayers::cpu::GNN_ISA
