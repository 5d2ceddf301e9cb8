// Evaluates the edges' messages for the reduce and map kernels. A team is a power-of-two number of
// neighbouring lanes that work on one edge together, each on V columns.
#pragma once

#include "common/edges.h"
#include "cuda/runtime.cuh"

namespace gnnlayers::cuda {

// Any combine, chosen at run time. Only the ones that layers spend their time in get own kernels.
struct AnyCombine {};

template <class Combine, class A>
__device__ A combined(CombineKind kind, A lhs, A rhs) {
  if constexpr (std::is_same_v<Combine, AnyCombine>) {
    dispatch_combine(kind, [&](auto combine) { lhs = combine(lhs, rhs); });
    return lhs;
  } else {
    return Combine{}(lhs, rhs);
  }
}

template <class T, int V>
__device__ Pack<T, V> load_pack(const Operand& operand, int row, int outer, int inner) {
  return *reinterpret_cast<const Pack<T, V>*>(operand.at<T>(row, outer, inner));
}

// One message of one edge. Finding rows, loading them and computing are separate steps, so that a
// caller can have the loads of several edges in flight.
template <class T, int V, class Combine>
struct MessageValue {
  using A = Accumulator<T>;
  static constexpr bool kBinary = !std::is_same_v<Combine, Copy>;

  int lhs_row, rhs_row, weight_row;
  Pack<T, V> lhs, rhs;
  A weight;

  __device__ bool find(const Message& message, int position) {
    lhs_row = guarded_row(message.lhs.index, position, message.lhs.rows);
    rhs_row = kBinary ? message.rhs.row(position) : 0;
    weight_row = message.weight.row(position);
    return (lhs_row | rhs_row | weight_row) >= 0;
  }

  __device__ void load(const Message& message, int outer, int inner) {
    lhs = load_pack<T, V>(message.lhs, lhs_row, outer, inner);
    if (kBinary && message.rhs.data) rhs = load_pack<T, V>(message.rhs, rhs_row, outer, inner);
    weight = message.weight.data ? *message.weight.at<A>(weight_row, outer, 0) : A(1);
  }

  __device__ A unweighted(const Message& message, int v) const {
    return combined<Combine>(message.combine, static_cast<A>(lhs.at[v]), static_cast<A>(rhs.at[v]));
  }
};

// A message behind the mask and, if kGated, the gate.
template <class T, int V, class Combine, bool kGated>
struct EdgeValue {
  using Element = T;
  using A = Accumulator<T>;
  static constexpr int kWidth = V;
  static constexpr bool kHasGate = kGated;
  static constexpr bool kLight = std::is_same_v<Combine, Copy> && V <= 4;
  static constexpr int kInFlight = kGated ? 2 : 4;

  MessageValue<T, V, Combine> message;
  MessageValue<T, V, AnyCombine> rival;
  int extreme_row;
  Pack<T, V> extreme;

  // False if the edge counts for nothing; the other steps are then skipped.
  __device__ bool find(const EdgeTerms& terms, int position) {
    bool counts = message.find(terms.message, position) & terms.keeps(position);
    if constexpr (kGated) {
      extreme_row = terms.gate.extreme.row(position);
      counts &= rival.find(terms.gate.message, position) & (extreme_row >= 0);
    }
    return counts;
  }

  __device__ void load(const EdgeTerms& terms, int outer, int inner) {
    message.load(terms.message, outer, inner);
    if constexpr (kGated) {
      rival.load(terms.gate.message, outer, inner);
      extreme = load_pack<T, V>(terms.gate.extreme, extreme_row, outer, inner);
    }
  }

  // What column v adds to statistic k of Reducer.
  template <class Reducer = Sum>
  __device__ A term(const EdgeTerms& terms, int v, int k = 0) const {
    if constexpr (kGated) {
      const T rounded = static_cast<T>(rival.weight * rival.unweighted(terms.gate.message, v));
      if (!is_extreme(static_cast<A>(rounded), static_cast<A>(extreme.at[v]))) return 0;
    }
    return Reducer::term(k, message.weight, message.unweighted(terms.message, v));
  }
};

template <class T>
bool loads_vectors(const Operand& operand) {
  return !operand.data ||
         (operand.inner_stride == 1 &&
          vector_aligned<T>(operand.data, operand.row_stride, operand.outer_stride));
}

// Calls body with the EdgeValue that fits `terms` and, if present, `extra`.
template <class T, class Body>
void dispatch_edge_value(const EdgeTerms& terms, const Operand& extra, Body body) {
  bool vectors = terms.inner % kVector<T> == 0;
  for (const Operand* operand : {&terms.message.lhs, &terms.message.rhs, &terms.gate.message.lhs,
                                 &terms.gate.message.rhs, &terms.gate.extreme, &extra}) {
    vectors &= loads_vectors<T>(*operand);
  }
  const auto with_width = [&](auto width) {
    constexpr int V = decltype(width)::value;
    if (terms.gate.present()) return body(EdgeValue<T, V, AnyCombine, true>{});
    if (terms.message.combine == CombineKind::kCopy) return body(EdgeValue<T, V, Copy, false>{});
    if (terms.message.combine == CombineKind::kMul) return body(EdgeValue<T, V, Mul, false>{});
    return body(EdgeValue<T, V, AnyCombine, false>{});
  };
  vectors ? with_width(std::integral_constant<int, kVector<T>>{})
          : with_width(std::integral_constant<int, 1>{});
}

// log2 of the smallest team that covers `packs` packs, up to a warp.
inline int team_bits(int packs) {
  int bits = 0;
  while ((1 << bits) < lesser(packs, kWarp)) ++bits;
  return bits;
}

}  // namespace gnnlayers::cuda
