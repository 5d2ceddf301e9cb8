// Evaluates the edges' messages over a slab of columns, for the reduce and map kernels.
#pragma once

#include "common/edges.h"
#include "cpu/lanes.h"

namespace gnnlayers::cpu::GNN_ISA {

// Up to kSlab columns of one outer index: few enough that all buffers stay in the first cache.
constexpr int kSlab = 256;

// With kShort, they fill at most one vector, and are worked on as a whole one. A loop of so few
// turns would run as scalars.
template <class T, bool kShort>
struct Slab {
  static constexpr int kLanes = kVectorBytes / sizeof(Accumulator<T>);
  static constexpr int kMost = kShort ? kLanes : kSlab;

  int outer, inner, width;

  GNN_INLINE int span() const { return kShort ? kLanes : width; }

  template <class A>
  GNN_INLINE A sum(const A* values) const {
    using Words = Lane<A, kVectorBytes>;
    typename Words::Word sums{}, numbers;
    for (int i = 0; i < kLanes; ++i) numbers[i] = i;
    for (int i = 0; i < span(); i += kLanes) {
      sums += numbers < A(width - i) ? Words::widened(values + i) : typename Words::Word{};
    }
    return Words::sum(sums);
  }

  template <class To>
  GNN_INLINE void store(const Accumulator<T>* from, To* to) const {
    if (!kShort) return convert(from, width, to);
    alignas(64) To whole[kVectorBytes / sizeof(To)] = {};
    convert(from, kLanes, whole);
    copy_few<false>(whole, width, to);
  }
};

template <class T>
bool is_short(const EdgeTerms& terms) {
  return kMasksLanes && terms.inner <= Slab<T, true>::kLanes;
}

template <class T, class Body>
void for_each_slab(const EdgeTerms& terms, Body body) {
  for (int outer = 0; outer < terms.outer; ++outer) {
    for (int inner = 0; inner < terms.inner; inner += kSlab) {
      const int width = lesser(kSlab, terms.inner - inner);
      is_short<T>(terms) ? body(Slab<T, kMasksLanes>{outer, inner, width})
                         : body(Slab<T, false>{outer, inner, width});
    }
  }
}

template <class T, bool kShort>
class MessageReader {
 public:
  using A = Accumulator<T>;
  using Slab = GNN_ISA::Slab<T, kShort>;

  // weight * values[0 .. span). `values` is null for an edge that counts for nothing.
  struct Term {
    const A* values;
    A weight;
  };

  MessageReader(const EdgeTerms& terms, int positions) : terms_(terms), positions_(positions) {}

  // The result is valid until the next call.
  GNN_INLINE Term read(int position, Slab slab) {
    look_ahead(position, slab);
    if (!terms_.keeps(position)) return {};
    const Term term = evaluate(terms_.message, position, slab, values_);
    return term.values && terms_.gate.present() ? gated(term, position, slab) : term;
  }

  // The operand's slab in the accumulator's type: in place if it can be, else in `buffer`. Null if
  // the row does not exist.
  GNN_INLINE static const A* load(const Operand& operand, int position, Slab slab, A* buffer) {
    const int row = operand.row(position);
    return row < 0 ? nullptr : load_row(operand, row, slab, buffer);
  }

  GNN_INLINE static const A* load_row(const Operand& operand, int row, Slab slab, A* buffer) {
    const T* from = operand.at<T>(row, slab.outer, slab.inner);
    if (operand.inner_stride == 0) {
      fill(buffer, slab.span(), static_cast<A>(*from));
    } else if constexpr (kShort) {
      alignas(64) T whole[kVectorBytes / sizeof(T)];
      copy_few<true>(from, slab.width, whole);
      convert(whole, Slab::kLanes, buffer);
    } else if constexpr (std::is_same_v<T, A>) {
      return from;
    } else {
      convert(from, slab.width, buffer);
    }
    return buffer;
  }

  // Asks for the operand's slab at a later position.
  GNN_INLINE void look_ahead(const Operand& operand, int position, Slab slab) const {
    if (!operand.index) return;
    const T* from = operand.at<T>(operand.index[later(position)], slab.outer, slab.inner);
    const int last = operand.inner_stride ? slab.width - 1 : 0;
    prefetch(from, kShort ? 1 : last), prefetch(from + last, 1);
  }

 private:
  GNN_INLINE int later(int position) const {
    constexpr int kLookAhead = kShort ? 24 : 8;
    return lesser(position + kLookAhead, positions_ - 1);
  }

  GNN_INLINE void look_ahead(int position, Slab slab) const {
    const auto of_message = [&](const Message& message) {
      look_ahead(message.lhs, position, slab), look_ahead(message.rhs, position, slab);
      const Operand& weight = message.weight;
      if (weight.index) prefetch(weight.at<A>(weight.index[later(position)], slab.outer, 0), 1);
    };
    of_message(terms_.message);
    if (!terms_.gate.present()) return;
    of_message(terms_.gate.message), look_ahead(terms_.gate.extreme, position, slab);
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
      for (int i = 0; i < slab.span(); ++i) buffer[i] = combine(lhs[i], rhs[i]);
    });
    return {buffer, weight};
  }

  GNN_INLINE Term gated(Term term, int position, Slab slab) {
    const Gate gate = terms_.gate;
    const Term rival = evaluate(gate.message, position, slab, rival_);
    const A* extreme =
        gate.extreme.data ? load(gate.extreme, position, slab, scratch_) : rival.values;
    if (!rival.values || !extreme) return {};
    // Inside the last loop, rounding to a half type would keep that from vectorising.
    alignas(64) A weighted[Slab::kMost];
#pragma omp simd
    for (int i = 0; i < slab.span(); ++i) weighted[i] = rival.weight * rival.values[i];
    if (sizeof(T) < sizeof(A) && gate.extreme.data) {
      alignas(64) T rounded[Slab::kMost];
      convert(weighted, slab.span(), rounded), convert(rounded, slab.span(), weighted);
    }
#pragma omp simd
    for (int i = 0; i < slab.span(); ++i) {
      const A value = term.weight * term.values[i];
      values_[i] = gate.opens(is_extreme(weighted[i], extreme[i]), rival.values[i]) ? value : 0;
    }
    return {values_, 1};
  }

  const EdgeTerms terms_;
  const int positions_;
  alignas(64) A values_[Slab::kMost], rival_[Slab::kMost], scratch_[Slab::kMost];
};

}  // namespace gnnlayers::cpu::GNN_ISA
