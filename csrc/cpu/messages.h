// Evaluates wide messages over a feature tile, an edge at a time, for SpMM and SDDMM. See run.h for
// narrow ones.
#pragma once

#include "common/messages.h"
#include "cpu/lanes.h"

namespace gnnlayers::cpu::GNN_ISA {

// Up to kTile columns of one outer index: few enough that all buffers stay in the first cache.
constexpr int kTile = 256;

struct Tile {
  int outer, inner, width;
};

// weight * values[0 .. width). `values` is null for an edge that counts for nothing.
template <class A>
struct Term {
  const A* values;
  A weight;
};

// These loops take long to compile, so all callers share one copy of each.
template <class A>
__attribute__((noinline, flatten)) void combine(CombineKind kind, const A* lhs, const A* rhs,
                                                int count, A* out) {
  dispatch_combine(kind, [=](auto functor) {
#pragma omp simd
    for (int i = 0; i < count; ++i) out[i] = functor.of(lhs[i], rhs[i]);
  });
}

template <class A>
__attribute__((noinline, flatten)) void derive(const BackwardMask& backward, A weight,
                                               const A* grads, const A* lhs, const A* rhs,
                                               int count, A* out) {
  backward.dispatch_derivative([=](auto derivative) {
#pragma omp simd
    for (int i = 0; i < count; ++i) out[i] = derivative(weight * grads[i], lhs[i], rhs[i]);
  });
}

template <class T>
class MessageReader {
 public:
  using A = Accumulator<T>;

  using Term = GNN_ISA::Term<A>;

  MessageReader(const EdgeTerms& terms, int positions) : terms_(terms), positions_(positions) {}

  // The result is valid until the next call. A backward mask is most of the code, so a caller that
  // never has one says so.
  template <bool kMayMask = true>
  GNN_INLINE Term read(int position, Tile tile) {
    look_ahead(terms_.message, position, tile);
    const bool masks = kMayMask && terms_.backward.present();
    if (masks) {
      look_ahead(terms_.backward.message, position, tile);
      look_ahead(terms_.backward.extreme, position, tile);
    }
    if (!terms_.keeps(position)) return {};
    const Term term = evaluate(terms_.message, position, tile, values_);
    if constexpr (kMayMask) {
      if (masks && term.values) return masked(term, position, tile);
    }
    return term;
  }

  // The whole message, as the elements' type would hold it. `buffer` may be where its values are.
  GNN_INLINE static const A* rounded(Term term, Tile tile, A* buffer) {
#pragma omp simd
    for (int i = 0; i < tile.width; ++i) buffer[i] = term.weight * term.values[i];
    round_to<T>(buffer, tile.width);
    return buffer;
  }

  // The operand's tile in the accumulator's type: in place if it can be, else in `buffer`. Null if
  // the row does not exist.
  GNN_INLINE static const A* load(const Operand& operand, int position, Tile tile, A* buffer) {
    const int row = operand.row(position);
    if (row < 0) return nullptr;
    const T* from = operand.at<T>(row, tile.outer, tile.inner);
    if (operand.inner_stride == 0) {
      fill(buffer, tile.width, static_cast<A>(*from));
    } else if constexpr (std::is_same_v<T, A>) {
      return from;
    } else {
      convert(from, tile.width, buffer);
    }
    return buffer;
  }

  // Asks for the operand's tile at a later position.
  GNN_INLINE void look_ahead(const Operand& operand, int position, Tile tile) const {
    if (!operand.index) return;
    const T* from = operand.at<T>(operand.index[later(position)], tile.outer, tile.inner);
    const int last = operand.inner_stride ? tile.width - 1 : 0;
    prefetch(from, last), prefetch(from + last, 1);
  }

 private:
  GNN_INLINE int later(int position) const {
    constexpr int kLookAhead = 8;
    return lesser(position + kLookAhead, positions_ - 1);
  }

  GNN_INLINE void look_ahead(const Message& message, int position, Tile tile) const {
    look_ahead(message.lhs, position, tile), look_ahead(message.rhs, position, tile);
    const Operand& weight = message.weight;
    if (weight.index) prefetch(weight.at<A>(weight.index[later(position)], tile.outer, 0), 1);
  }

  GNN_INLINE Term evaluate(const Message& message, int position, Tile tile, A* buffer) {
    const int weight_row = message.weight.row(position);
    const A* lhs = load(message.lhs, position, tile, buffer);
    if (!lhs || weight_row < 0) return {};
    const A weight = message.weight.data ? *message.weight.at<A>(weight_row, tile.outer, 0) : 1;
    if (message.combine == CombineKind::kCopy) return {lhs, weight};

    const A* rhs = load(message.rhs, position, tile, scratch_);
    if (!rhs) return {};
    combine(message.combine, lhs, rhs, tile.width, buffer);
    return {buffer, weight};
  }

  GNN_INLINE Term masked(Term term, int position, Tile tile) {
    const BackwardMask& backward = terms_.backward;
    if (backward.derivative != Derivative::kNone) {
      const A* lhs = load(backward.message.lhs, position, tile, rival_);
      const A* rhs = load(backward.message.rhs, position, tile, scratch_);
      if (!lhs || !rhs) return {};
      derive(backward, term.weight, term.values, lhs, rhs, tile.width, values_);
      term = {values_, 1};
    }
    if (!backward.extreme.data) return term;
    const Term rival = evaluate(backward.message, position, tile, rival_);
    const A* extreme = load(backward.extreme, position, tile, scratch_);
    if (!rival.values || !extreme) return {};
    const A* rivals = rounded(rival, tile, rival_);
#pragma omp simd
    for (int i = 0; i < tile.width; ++i) {
      const A value = term.weight * term.values[i];
      values_[i] = is_extreme(rivals[i], extreme[i]) ? value : 0;
    }
    return {values_, 1};
  }

  const EdgeTerms terms_;
  const int positions_;
  alignas(64) A values_[kTile], rival_[kTile], scratch_[kTile];
};

}  // namespace gnnlayers::cpu::GNN_ISA
