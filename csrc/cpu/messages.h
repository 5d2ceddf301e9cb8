// Evaluates the edges' messages over a feature tile, for SpMM and SDDMM.
#pragma once

#include "common/messages.h"
#include "cpu/lanes.h"

namespace gnnlayers::cpu::GNN_ISA {

// Up to kTile columns of one outer index: few enough that all buffers stay in the first cache.
constexpr int kTile = 256;

// With kShort, they fill at most one vector, and are worked on as a whole one. A loop of so few
// turns would run as scalars.
template <class T, bool kShort>
struct Tile {
  static constexpr int kLanes = kVectorBytes / sizeof(Accumulator<T>);
  static constexpr int kMost = kShort ? kLanes : kTile;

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
  return kMasksLanes && terms.inner <= Tile<T, true>::kLanes;
}

template <class T, class Body>
void for_each_tile(const EdgeTerms& terms, Body body) {
  for (int outer = 0; outer < terms.outer; ++outer) {
    for (int inner = 0; inner < terms.inner; inner += kTile) {
      const int width = lesser(kTile, terms.inner - inner);
      is_short<T>(terms) ? body(Tile<T, kMasksLanes>{outer, inner, width})
                         : body(Tile<T, false>{outer, inner, width});
    }
  }
}

template <class A>
GNN_INLINE void combine(CombineKind kind, const A* lhs, const A* rhs, int count, A* out) {
  dispatch_combine(kind, [=](auto functor) {
#pragma omp simd
    for (int i = 0; i < count; ++i) out[i] = functor.of(lhs[i], rhs[i]);
  });
}

template <class A>
GNN_INLINE void derive(const BackwardMask& backward, A weight, const A* grads, const A* lhs,
                       const A* rhs, int count, A* out) {
  backward.dispatch_derivative([=](auto derivative) {
#pragma omp simd
    for (int i = 0; i < count; ++i) out[i] = derivative(weight * grads[i], lhs[i], rhs[i]);
  });
}

// These loops take long to compile, so all callers share one copy of each.
template <class... Arguments>
__attribute__((noinline, flatten)) void combine_many(Arguments... arguments) {
  combine(arguments...);
}

template <class... Arguments>
__attribute__((noinline, flatten)) void derive_many(const BackwardMask& backward,
                                                    Arguments... arguments) {
  derive(backward, arguments...);
}

template <class T, bool kShort>
class MessageReader {
 public:
  using A = Accumulator<T>;
  using Tile = GNN_ISA::Tile<T, kShort>;

  // weight * values[0 .. span). `values` is null for an edge that counts for nothing.
  struct Term {
    const A* values;
    A weight;
  };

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

  // The operand's tile in the accumulator's type: in place if it can be, else in `buffer`. Null if
  // the row does not exist.
  GNN_INLINE static const A* load(const Operand& operand, int position, Tile tile, A* buffer) {
    const int row = operand.row(position);
    return row < 0 ? nullptr : load_row(operand, row, tile, buffer);
  }

  GNN_INLINE static const A* load_row(const Operand& operand, int row, Tile tile, A* buffer) {
    const T* from = operand.at<T>(row, tile.outer, tile.inner);
    if (operand.inner_stride == 0) {
      fill(buffer, tile.span(), static_cast<A>(*from));
    } else if constexpr (kShort) {
      alignas(64) T whole[kVectorBytes / sizeof(T)];
      copy_few<true>(from, tile.width, whole);
      convert(whole, Tile::kLanes, buffer);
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
    prefetch(from, kShort ? 1 : last), prefetch(from + last, 1);
  }

 private:
  GNN_INLINE int later(int position) const {
    constexpr int kLookAhead = kShort ? 24 : 8;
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
    kShort ? combine(message.combine, lhs, rhs, tile.span(), buffer)
           : combine_many(message.combine, lhs, rhs, tile.span(), buffer);
    return {buffer, weight};
  }

  GNN_INLINE Term masked(Term term, int position, Tile tile) {
    const BackwardMask& backward = terms_.backward;
    if (backward.derivative != Derivative::kNone) {
      const A* lhs = load(backward.message.lhs, position, tile, rival_);
      const A* rhs = load(backward.message.rhs, position, tile, scratch_);
      if (!lhs || !rhs) return {};
      kShort ? derive(backward, term.weight, term.values, lhs, rhs, tile.span(), values_)
             : derive_many(backward, term.weight, term.values, lhs, rhs, tile.span(), values_);
      term = {values_, 1};
    }
    if (!backward.extreme.data) return term;
    const Term rival = evaluate(backward.message, position, tile, rival_);
    const A* extreme = load(backward.extreme, position, tile, scratch_);
    if (!rival.values || !extreme) return {};
    // Inside the last loop, rounding to a half type would keep that from vectorizing.
    alignas(64) A weighted[Tile::kMost];
#pragma omp simd
    for (int i = 0; i < tile.span(); ++i) weighted[i] = rival.weight * rival.values[i];
    if (sizeof(T) < sizeof(A)) {
      alignas(64) T rounded[Tile::kMost];
      convert(weighted, tile.span(), rounded), convert(rounded, tile.span(), weighted);
    }
#pragma omp simd
    for (int i = 0; i < tile.span(); ++i) {
      const A value = term.weight * term.values[i];
      values_[i] = is_extreme(weighted[i], extreme[i]) ? value : 0;
    }
    return {values_, 1};
  }

  const EdgeTerms terms_;
  const int positions_;
  alignas(64) A values_[Tile::kMost], rival_[Tile::kMost], scratch_[Tile::kMost];
};

}  // namespace gnnlayers::cpu::GNN_ISA
