// Evaluates the edges' messages for the reduce and map kernels. A team is a power-of-two number of
// neighbouring lanes that work on one edge together, each on V columns.
//
// Finding an edge's rows, loading them and computing are separate steps, so that one lane can find
// an edge for its whole team, and the loads of several edges can be in flight.
#pragma once

#include "common/edges.h"
#include "cuda/runtime.cuh"

namespace gnnlayers::cuda {

// Any combine, chosen at run time. Only the ones that layers spend their time in get own kernels.
struct AnyCombine {};

struct Column {
  int outer, inner;
};

// Who found an edge: this lane, or lane `lane` of its team, in which case the whole warp asks.
struct ThisLane {
  template <class Word>
  __device__ Word operator()(Word word) const {
    return word;
  }
};

struct TeamLane {
  int lane, team;
  template <class Word>
  __device__ Word operator()(Word word) const {
    return __shfl_sync(kAllLanes, word, lane, team);
  }
};

template <class T, int V>
__device__ Pack<T, V> load_pack(const Operand& operand, int row, Column column) {
  return *reinterpret_cast<const Pack<T, V>*>(operand.at<T>(row, column.outer, column.inner));
}

// One message of one edge.
template <class T, int V, class Combine>
struct MessageValue {
  using A = Accumulator<T>;
  static constexpr bool kBinary = !std::is_same_v<Combine, Copy>;

  struct Rows {
    int lhs = -1, rhs = -1, weight = -1;
    A shared_weight = 0;  // if all columns have the same

    __device__ bool find(const Message& message, int position) {
      lhs = guarded_row(message.lhs.index, position, message.lhs.rows);
      rhs = kBinary ? message.rhs.row(position) : 0;
      weight = message.weight.row(position);
      if (message.weight.data && message.weight.outer_stride == 0 && weight >= 0) {
        shared_weight = *message.weight.at<A>(weight, 0, 0);
      }
      return (lhs | rhs | weight) >= 0;
    }
  };

  Pack<T, V> lhs, rhs;
  A weight;

  template <class Finder>
  __device__ void load(const Message& message, const Rows& rows, Finder finder, int lhs_row,
                       bool counts, Column column) {
    if (counts) lhs = load_pack<T, V>(message.lhs, lhs_row, column);
    if (kBinary && message.rhs.data) {
      const int row = finder(rows.rhs);
      if (counts) rhs = load_pack<T, V>(message.rhs, row, column);
    }
  }

  template <class Finder>
  __device__ void weigh(const Message& message, const Rows& rows, Finder finder, bool counts,
                        Column column) {
    weight = 1;
    if (message.weight.outer_stride != 0) {
      const int row = finder(rows.weight);
      if (counts) weight = *message.weight.at<A>(row, column.outer, 0);
    } else if (message.weight.data) {
      weight = finder(rows.shared_weight);
    }
  }

  __device__ Pack<A, V> unweighted(const Message& message) const {
    Pack<A, V> values;
    const auto apply = [&](auto combine) {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        values.at[v] = combine(static_cast<A>(lhs.at[v]), static_cast<A>(rhs.at[v]));
      }
    };
    if constexpr (std::is_same_v<Combine, AnyCombine>) {
      dispatch_combine(message.combine, apply);
    } else {
      apply(Combine{});
    }
    return values;
  }
};

// A message behind the mask and, if kGated, the gate.
template <class T, int V, class Combine, bool kGated>
struct EdgeValue {
  using Element = T;
  using A = Accumulator<T>;
  using Value = MessageValue<T, V, Combine>;
  static constexpr int kWidth = V;
  static constexpr bool kHasGate = kGated, kCopies = !Value::kBinary;
  static constexpr int kInFlight = kGated && !kCopies ? 2 : 4;

  // As it is made, an edge that counts for nothing.
  struct Rows {
    typename Value::Rows message, rival;
    int extreme = -1;

    __device__ void find(const EdgeTerms& terms, int position) {
      bool counts = message.find(terms.message, position) & terms.keeps(position);
      if constexpr (kGated) {
        extreme = terms.gate.extreme.row(position);
        counts &= rival.find(terms.gate.message, position) & (extreme >= 0);
      }
      if (!counts) message.lhs = -1;
    }
  };

  bool counts;
  Value message, rival;
  Pack<T, V> extreme;

  template <class Finder>
  __device__ void load(const EdgeTerms& terms, const Rows& rows, Finder finder, Column column) {
    const int row = finder(rows.message.lhs);
    counts = row >= 0;
    message.load(terms.message, rows.message, finder, row, counts, column);
    if constexpr (kGated) {
      rival.load(terms.gate.message, rows.rival, finder, finder(rows.rival.lhs), counts, column);
      const int extreme_row = finder(rows.extreme);
      if (counts && terms.gate.extreme.data) {
        extreme = load_pack<T, V>(terms.gate.extreme, extreme_row, column);
      }
    }
  }

  // Apart from `load`, which then does not wait for the finder's weight.
  template <class Finder>
  __device__ void weigh(const EdgeTerms& terms, const Rows& rows, Finder finder, Column column) {
    message.weigh(terms.message, rows.message, finder, counts, column);
    if constexpr (kGated) rival.weigh(terms.gate.message, rows.rival, finder, counts, column);
  }

  // Calls use(v, weight, value) for each column. Only for an edge that counts.
  template <class Use>
  __device__ void evaluate(const EdgeTerms& terms, Use use) const {
    const Pack<A, V> values = message.unweighted(terms.message);
    Pack<A, V> rivals;
    if constexpr (kGated) rivals = rival.unweighted(terms.gate.message);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if constexpr (kGated) {
        const bool open =
            terms.gate.passes<T>(rival.weight, rivals.at[v], static_cast<A>(extreme.at[v]));
        use(v, A(1), open ? message.weight * values.at[v] : A(0));
      } else {
        use(v, message.weight, values.at[v]);
      }
    }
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
  const bool copies = terms.message.combine == CombineKind::kCopy &&
                      terms.gate.message.combine == CombineKind::kCopy;
  const auto with_width = [&](auto width) {
    constexpr int V = decltype(width)::value;
    if (terms.gate.present()) {
      if constexpr (V > 1) {
        if (copies) return body(EdgeValue<T, V, Copy, true>{});
      }
      return body(EdgeValue<T, V, AnyCombine, true>{});
    }
    if (copies) return body(EdgeValue<T, V, Copy, false>{});
    if constexpr (V > 1) {
      if (terms.message.combine == CombineKind::kMul) return body(EdgeValue<T, V, Mul, false>{});
    }
    return body(EdgeValue<T, V, AnyCombine, false>{});
  };
  vectors ? with_width(std::integral_constant<int, kVector<T>>{})
          : with_width(std::integral_constant<int, 1>{});
}

// log2 of the team whose 16-byte packs make a cache line.
constexpr int kLineBits = 3;

// log2 of the smallest team that covers `packs` packs, up to a warp.
inline int team_bits(int64_t packs) {
  int bits = 0;
  while ((1 << bits) < lesser<int64_t>(packs, kWarp)) ++bits;
  return bits;
}

}  // namespace gnnlayers::cuda
