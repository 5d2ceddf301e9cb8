// What one lane of the rspmm kernel does with a row's edges, on either device.
//
// A Lane gives the types Element, Scalar (its accumulator) and Word; the kWords words and kColumns
// columns that it holds of each part of a row; and `read`, `write`, `root` and `pinned`.
#pragma once

#include "common/aggregates.h"

namespace gnnlayers {

// A lane's place in the rows of one member of the batch.
template <class Lane, int kParts>
struct Columns {
  using Word = typename Lane::Word;
  static constexpr int kCount = kParts * Lane::kWords;

  int batch, column, width;

  // As it came from memory, so that nothing waits for it before it is used.
  template <class E>
  struct Row {
    decltype(Lane::read(static_cast<const E*>(nullptr))) parts[kParts];

    GNN_INLINE Word operator[](int i) const {
      return static_cast<Word>(parts[i / Lane::kWords].at[i % Lane::kWords]);
    }
  };

  template <class E>
  GNN_INLINE const E* in(const Operand& operand, int row = 0) const {
    return operand.at<E>(row, batch, 0) + column;
  }

  // In a contiguous output whose rows are `blocks` times the width.
  template <class E>
  GNN_INLINE E* in(void* out, int rows, int row, int blocks) const {
    return static_cast<E*>(out) + ((int64_t{batch} * rows + row) * (blocks * width) + column);
  }

  template <class E>
  GNN_INLINE Row<E> read(const E* first, int block = 0) const {
    Row<E> row;
    GNN_UNROLL
    for (int part = 0; part < kParts; ++part) {
      row.parts[part] = Lane::read(first + (block * width + part * (width / kParts)));
    }
    return row;
  }

  // Writes word(i) for each i.
  template <class E, class Source>
  GNN_INLINE void write(E* first, int block, Source word) const {
    GNN_UNROLL
    for (int part = 0; part < kParts; ++part) {
      Word words[Lane::kWords];
      GNN_UNROLL
      for (int i = 0; i < Lane::kWords; ++i) words[i] = word(part * Lane::kWords + i);
      Lane::write(first + (block * width + part * (width / kParts)), words);
    }
  }
};

// A pass reads two rows for each edge, and `add`s them to a State that Merger joins.
template <class LaneType, class Combine, class Merger>
class RspmmPass {
 public:
  using Lane = LaneType;
  using T = typename Lane::Element;
  using A = typename Lane::Scalar;
  using Word = typename Lane::Word;
  using Place = Columns<Lane, Combine::kParts>;
  using Row = typename Place::template Row<T>;
  static constexpr int kParts = Combine::kParts, kCount = Place::kCount;

  static constexpr int kStateBytes = sizeof(Stats<Word, Merger::kOutputs>) * kCount;

  struct alignas(greater<int>(alignof(Word), lesser(16, kStateBytes))) State {
    Stats<Word, Merger::kOutputs> at[kCount];

    GNN_INLINE void clear() {
      GNN_UNROLL
      for (int i = 0; i < kCount; ++i) at[i] = Merger::template identity<Word>();
    }

    GNN_INLINE void merge(const State& other) {
      GNN_UNROLL
      for (int i = 0; i < kCount; ++i) at[i] = Merger::merge(at[i], other.at[i]);
    }
  };

 protected:
  template <class E>
  GNN_INLINE static const E* row_of(const E* start, const Operand& operand, int row) {
    const uint64_t offset = uint64_t{static_cast<uint32_t>(row)} * operand.row_bytes;
    return reinterpret_cast<const E*>(reinterpret_cast<const char*>(start) + offset);
  }
};

// Sorted by target: the features, or their coefficients.
template <class Lane, class Combine, class Aggregate>
class ForwardPass : public RspmmPass<Lane, Combine, Aggregate> {
  using Base = RspmmPass<Lane, Combine, Aggregate>;

 public:
  using Base::kCount;
  using typename Base::A, typename Base::Place, typename Base::Row, typename Base::State,
      typename Base::T, typename Base::Word;
  using Second = T;
  static constexpr int kSecondBlocks = 1;

  struct Edge {
    Row input, relation;
  };

  GNN_INLINE ForwardPass(const RspmmArgs& args, Place place, int)
      : place_(place),
        input_(Lane::pinned(place.template in<T>(args.first))),
        relation_(Lane::pinned(place.template in<T>(args.second))) {}

  GNN_INLINE Edge read(const RspmmArgs& args, int source, int type) const {
    return {place_.read(Base::row_of(input_, args.first, source)),
            place_.read(Base::row_of(relation_, args.second, type))};
  }

  GNN_INLINE void add(const RspmmArgs& args, const Edge& edge, A weight, State& state) const {
    if constexpr (std::is_same_v<Aggregate, Peak>) weight *= sign_of<A>(args.aggregate);
    GNN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Word message = Combine::template of<kCount>(edge.input, edge.relation, i);
      state.at[i] =
          Aggregate::merge(state.at[i], Aggregate::template term<T>(splat<Word>(weight), message));
    }
  }

  GNN_INLINE void finish(const RspmmArgs& args, const State& state, int row) const {
    const Target<A> target{args.aggregate, args.degree ? args.degree[row] : 0,
                           args.addend.data != nullptr, static_cast<A>(args.empty_bound)};
    Row boundary{};
    if (target.bounded) boundary = place_.read(place_.template in<T>(args.addend, row));
    if constexpr (!Aggregate::kLinear) {
      if (args.upstream.data) return write_coefficients(args, state, row, boundary, target);
    }

    const int blocks = Aggregate::kFeatures + target.bounded;
    T* out = place_.template in<T>(args.out, args.csr.rows, row, blocks);
    if (target.bounded) {
      const Row own = place_.read(place_.template in<T>(args.own, row));
      place_.write(out, 0, [&](int i) { return own[i]; });
    }
    Stats<Word, Aggregate::kFeatures> features[kCount];
    GNN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      features[i] = Aggregate::template features<Lane>(state.at[i], boundary[i], target);
    }
    GNN_UNROLL
    for (int k = 0; k < Aggregate::kFeatures; ++k) {
      place_.write(out, k + target.bounded, [&](int i) { return features[i].at[k]; });
    }
  }

 private:
  GNN_INLINE void write_coefficients(const RspmmArgs& args, const State& state, int row,
                                     const Row& boundary, Target<A> target) const {
    constexpr int kCoefficients = Aggregate::kCoefficients;
    Stats<Word, Aggregate::kFeatures> grads[kCount];
    GNN_UNROLL
    for (int k = 0; k < Aggregate::kFeatures; ++k) {
      const Row upstream = place_.read(place_.template in<T>(args.upstream, row), k);
      GNN_UNROLL
      for (int i = 0; i < kCount; ++i) grads[i].at[k] = upstream[i];
    }
    Stats<Word, kCoefficients + 1> coefficients[kCount];
    GNN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      coefficients[i] =
          Aggregate::template coefficients<Lane>(state.at[i], boundary[i], target, grads[i]);
    }
    A* out = place_.template in<A>(args.out, args.csr.rows, row, kCoefficients);
    GNN_UNROLL
    for (int k = 0; k < kCoefficients; ++k)
      place_.write(out, k, [&](int i) { return coefficients[i].at[k]; });
    if (!args.addend_gradient) return;
    place_.write(place_.template in<T>(args.addend_gradient, args.csr.rows, row, 1), 0,
                 [&](int i) { return coefficients[i].at[kCoefficients]; });
  }

  Place place_;
  const T *input_, *relation_;
};

// Sorted by source or by relation: the gradient of that one's features. The last kLate coefficients
// are fetched only for a message that is an extreme, which spares bytes but adds a wait.
template <class Lane, class Combine, class Aggregate, class Late = std::integral_constant<int, 0>>
class BackwardPass : public RspmmPass<Lane, Combine, Total> {
  using Base = RspmmPass<Lane, Combine, Total>;

 public:
  using Base::kCount;
  using typename Base::A, typename Base::Place, typename Base::Row, typename Base::State,
      typename Base::T, typename Base::Word;
  using Second = std::conditional_t<Aggregate::kLinear, T, A>;
  static constexpr int kSecondBlocks = Aggregate::kCoefficients, kLate = Late::value;

  struct Edge {
    Row other;
    int target;
    typename Place::template Row<Second> coefficients[kSecondBlocks];

    GNN_INLINE Stats<Word, kSecondBlocks> coefficients_at(int i) const {
      Stats<Word, kSecondBlocks> words;
      GNN_UNROLL
      for (int k = 0; k < kSecondBlocks; ++k) words.at[k] = coefficients[k][i];
      return words;
    }
  };

  // `own` is a row of `args.own`, or -1.
  GNN_INLINE BackwardPass(const RspmmArgs& args, Place place, int own)
      : place_(place),
        other_(Lane::pinned(place.template in<T>(args.first))),
        coefficients_(Lane::pinned(place.template in<Second>(args.second))) {
    if (own >= 0) own_ = place.read(place.template in<T>(args.own, own));
  }

  GNN_INLINE Edge read(const RspmmArgs& args, int other, int target) const {
    Edge edge;
    edge.other = place_.read(Base::row_of(other_, args.first, other));
    const Second* coefficients = Base::row_of(coefficients_, args.second, target);
    GNN_UNROLL
    for (int k = 0; k < kSecondBlocks - kLate; ++k)
      edge.coefficients[k] = place_.read(coefficients, k);
    edge.target = target;
    return edge;
  }

  GNN_INLINE void add(const RspmmArgs& args, const Edge& begun, A weight, State& state) const {
    const Word factor = splat<Word>(weight * sign(args));
    const Edge edge = completed(args, begun, factor);
    Word grads[kCount];
    GNN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      grads[i] = factor * Aggregate::d_message(edge.coefficients_at(i), factor, message(edge, i));
    }
    GNN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      state.at[i].at[0] += Combine::template d_lhs<kCount>(grads, own_, edge.other, i);
    }
  }

  GNN_INLINE void finish(const RspmmArgs& args, const State& state, int row) const {
    Row addend{};
    if (args.addend.data) addend = place_.read(place_.template in<T>(args.addend, row));
    place_.write(place_.template in<T>(args.out, args.csr.rows, row, 1), 0,
                 [&](int i) { return state.at[i].at[0] + addend[i]; });
  }

  // These columns' part of the gradient of the edge's weight.
  GNN_INLINE Word d_weight(const RspmmArgs& args, const Edge& begun, A weight) const {
    const Word factor = splat<Word>(weight * sign(args));
    const Edge edge = completed(args, begun, factor);
    Word sum{};
    GNN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      sum += Aggregate::d_weight(edge.coefficients_at(i), factor, message(edge, i));
    }
    return sum * sign(args);
  }

 private:
  GNN_INLINE static A sign(const RspmmArgs& args) {
    return std::is_same_v<Aggregate, Peak> ? sign_of<A>(args.aggregate) : 1;
  }

  GNN_INLINE Word message(const Edge& edge, int i) const {
    return Combine::template of<kCount>(own_, edge.other, i);
  }

  GNN_INLINE Edge completed(const RspmmArgs& args, Edge edge, Word factor) const {
    if constexpr (kLate > 0) {
      GNN_UNROLL
      for (int k = kSecondBlocks - kLate; k < kSecondBlocks; ++k) {
        bool tied = false;
        GNN_UNROLL
        for (int i = 0; i < kCount; ++i) {
          tied |= is_extreme(times(factor, message(edge, i)), edge.coefficients[k - kLate][i]);
        }
        edge.coefficients[k] = {};
        if (tied)
          edge.coefficients[k] =
              place_.read(Base::row_of(coefficients_, args.second, edge.target), k);
      }
    }
    return edge;
  }

  Place place_;
  const T* other_;
  const Second* coefficients_;
  Row own_{};
};

// The rows of the edge at a position, for the gradient of its weight. All three are by index.
struct WeightedEdge {
  int edge, own, other, target;
  bool counts;

  GNN_INLINE WeightedEdge(const RspmmArgs& args, int position)
      : edge(args.perm ? args.perm[position] : position),
        own(args.own.row(position)),
        other(args.first.row(position)),
        target(args.second.row(position)),
        counts((own | other | target) >= 0 && (!args.mask || args.mask[edge])) {}

  template <class Pass>
  GNN_INLINE typename Pass::Word gradient(const RspmmArgs& args, int batch, int column) const {
    const Pass pass(args, {batch, column, args.width}, own);
    const auto weight = static_cast<const typename Pass::A*>(args.weight)[edge];
    return pass.d_weight(args, pass.read(args, other, target), weight);
  }
};

}  // namespace gnnlayers
