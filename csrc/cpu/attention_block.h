// What the attention kernel's steps share. They take a row's edges a block at a time: their scores,
// then all of the block's exponentials in one vectorized loop, and then their rows.
#pragma once

#include "common/scores.h"
#include "cpu/lanes.h"

namespace gnnlayers::cpu::GNN_ISA {

constexpr int kEdgesInBlock = 16;

// Scalars are worked on a word of heads at a time, and the last word is filled up with zeros.
constexpr int kHeadBytes = 16;

template <class A>
int padded_heads(const AttentionArgs& args) {
  constexpr int kHeads = kHeadBytes / sizeof(A);
  return divide_up(args.heads, kHeads) * kHeads;
}

// A size that is known to be 1 with kSingle, so that the loops over it vanish.
template <bool kSingle>
struct Size {
  int value;

  operator int() const { return kSingle ? 1 : value; }
};

// A task's accumulators: three rows, of which the first two are its part of the gradient of `att`;
// three for each head; and six for each edge of a block and head.
template <class A>
int64_t scratch_size(const AttentionArgs& args) {
  const int64_t rows = int64_t{3} * args.heads * args.width;
  return divide_up(rows + (3 + int64_t{6} * kEdgesInBlock) * padded_heads<A>(args), 16) * 16 + 16;
}

// A lane of one column serves one head of one channel.
template <class Lane, class Score, AttentionStep kStep>
class EdgeBlock {
 protected:
  using A = typename Lane::Scalar;
  using Word = typename Lane::Word;
  static constexpr bool kSingle = Lane::kColumns == 1;
  using HeadLane = GNN_ISA::Lane<A, kSingle ? sizeof(A) : kHeadBytes>;
  using Heads = typename HeadLane::Word;
  static constexpr int kHeads = HeadLane::kColumns;
  static constexpr bool kForward = kStep == AttentionStep::kForward;
  static constexpr bool kBySource = kStep == AttentionStep::kBackwardBySource;

  // On the CPU a target's summaries are four rows of heads, in the order of `Summary`.
  enum Field { kLargest, kShare, kMean, kOwnScore };

  struct Edge {
    int source, target, id;
    const A *value, *upstream;
  };

  // One word of an edge's rows.
  struct Words {
    Word value, source, target, att, upstream;
  };

  EdgeBlock(const AttentionArgs& args, A* scratch)
      : args_(args),
        heads_{args.heads},
        padded_{padded_heads<A>(args)},
        width_{args.width},
        columns_{args.heads * args.width},
        factor_(args.factor),
        att_sums_(scratch),
        row_(att_sums_ + 2 * columns_),
        of_heads_(row_ + columns_),
        weights_(of_heads_ + 3 * padded_),
        slopes_(weights_ + kEdgesInBlock * padded_),
        grads_(slopes_ + kEdgesInBlock * padded_),
        largest_(grads_ + kEdgesInBlock * padded_),
        shares_(largest_ + kEdgesInBlock * padded_),
        means_(shares_ + kEdgesInBlock * padded_) {
    if (args.seed) dropout_ = args.dropout_of(*args.seed);
    fill(scratch, scratch_size<A>(args), A(0));
  }

  void begin(int row) { position_ = args_.csr.rowptr[row], end_ = args_.csr.rowptr[row + 1]; }

  static Word load(const A* from) { return Lane::read(from).at[0]; }
  static void add_to(A* to, Word word) { word += load(to), Lane::write(to, &word); }

  static Heads get(const A* from) { return HeadLane::read(from).at[0]; }
  static void put(A* to, Heads word) { HeadLane::write(to, &word); }

  template <class Of>
  static Heads heads_of(Of of) {
    if constexpr (kSingle) {
      return of(0);
    } else {
      Heads word;
      GNN_UNROLL
      for (int i = 0; i < kHeads; ++i) word[i] = of(i);
      return word;
    }
  }

  // A word of a row of scalars that is not padded.
  Heads scalars(const A* row, int64_t stride, int head) const {
    if (kSingle || (stride == 1 && head + kHeads <= heads_)) return get(row + head);
    return heads_of([&](int i) { return head + i < heads_ ? row[(head + i) * stride] : 0; });
  }

  Heads scalars(const Operand& operand, int row, int head) const {
    return operand.data ? scalars(operand.at<A>(row, 0, 0), operand.outer_stride, head) : Heads{};
  }

  A* summary(int target, Field field) const {
    return static_cast<A*>(args_.summaries) + (int64_t{target} * 4 + field) * heads_;
  }

  static A* zeroed(void* out, int row, int width) {
    if (!out) return nullptr;
    A* first = static_cast<A*>(out) + int64_t{row} * width;
    fill(first, width, A(0));
    return first;
  }

  // Calls body(head, column, the column in the whole row) for each word.
  template <class Body>
  void each_word(Body body) const {
    for (int head = 0; head < heads_; ++head) {
      for (int column = 0; column < width_; column += Lane::kColumns) {
        body(head, column, head * width_ + column);
      }
    }
  }

  // Calls body(edge, the first head of a word, their place in the block's arrays).
  template <class Body>
  void each_heads(Body body) const {
    for (int e = 0; e < count_; ++e) {
      for (int head = 0; head < padded_; head += kHeads) body(edges_[e], head, e * padded_ + head);
    }
  }

  // Calls body(place) for the block's arrays, and on to the end of a whole vector.
  template <class Body>
  void each_place(Body body) const {
    // A whole vector would wait for the few stores before it.
    if (kSingle && count_ < kEdgesInBlock / 2) {
      for (int at = 0; at < count_; ++at) body(at);
      return;
    }
    for (int first = 0, count = count_ * padded_; first < count; first += kEdgesInBlock) {
#pragma omp simd
      for (int i = 0; i < kEdgesInBlock; ++i) body(int64_t{first} + i);
    }
  }

  // What its user does not read is never loaded.
  Words words(const Edge& edge, int head, int column) const {
    const auto of = [&](const Operand& rows, int row) {
      return load(rows.at<A>(row, head, 0) + column);
    };
    Words words{load(edge.value + head * args_.value.outer_stride + column)};
    if constexpr (!kForward) {
      words.upstream = load(edge.upstream + head * args_.upstream.outer_stride + column);
    }
    if constexpr (Score::kRows) {
      words.source = Score::kKeys ? of(args_.source, edge.source) : words.value;
      words.target = of(args_.target, edge.target);
      if (Score::kAtt) words.att = load(static_cast<const A*>(args_.att) + head * width_ + column);
      if (args_.edge.data) words.source += of(args_.edge, edge.id);
      if (Score::kKeys && args_.edge.data) words.value += of(args_.edge, edge.id);
    }
    return words;
  }

  void look_ahead(int position) const {
    const int row = args_.neighbor[lesser(position + kEdgesInBlock, args_.csr.positions - 1)];
    prefetch((kBySource ? args_.upstream : args_.value).template at<A>(row, 0, 0), columns_);
    if (kBySource) prefetch(summary(row, kLargest), 4 * heads_);
    if (kBySource ? Score::kRows : Score::kKeys || !Score::kRows) {
      const Operand& other = kBySource ? args_.target : args_.source;
      prefetch(other.at<A>(row, 0, 0), Score::kRows ? columns_ : heads_);
    }
  }

  // Takes the row's next edges. Leaves their scores in `weights_`, and for a gradient the scores'
  // slopes and the dot products of the values with the upstream gradient.
  bool next_block(int row) {
    for (count_ = 0; count_ < kEdgesInBlock && position_ < end_; ++position_) {
      look_ahead(position_);
      const int other = guarded_row(args_.neighbor, position_, args_.neighbors());
      const int id = args_.perm ? args_.perm[position_] : position_;
      if (other < 0 || (args_.mask && !args_.mask[id])) continue;
      const int source = kBySource ? row : other, target = kBySource ? other : row;
      const A* upstream = kForward ? nullptr : args_.upstream.at<A>(target, 0, 0);
      edges_[count_] = {source, target, id, args_.value.at<A>(source, 0, 0), upstream};
      take_sums(edges_[count_], count_ * padded_);
      ++count_;
    }
    each_place([weights = weights_, slopes = slopes_, factor = factor_](int64_t at) {
      if constexpr (!kForward) slopes[at] = Score::slope(weights[at], factor);
      weights[at] = Score::finish(weights[at], factor);
    });
    return count_ > 0;
  }

  void take_sums(const Edge& edge, int at) {
    for (int head = 0; head < padded_; head += kHeads) {
      Heads sums{}, grads{};
      if constexpr (Score::kRows || !kForward) {
        Word terms[kHeads] = {}, products[kHeads] = {};
        for (int column = 0; column < width_; column += Lane::kColumns) {
          GNN_UNROLL
          for (int i = 0; i < kHeads; ++i) {
            if (head + i >= heads_) break;
            const Words w = words(edge, head + i, column);
            if constexpr (Score::kRows) terms[i] += Score::term(w.source, w.target, w.att, factor_);
            if constexpr (!kForward) products[i] += w.value * w.upstream;
          }
        }
        if constexpr (Score::kRows) sums = totals(terms);
        if constexpr (!kForward) grads = totals(products);
      }
      if constexpr (!Score::kRows) {
        const Heads own = kBySource ? scalars(summary(edge.target, kOwnScore), 1, head)
                                    : scalars(args_.target, edge.target, head);
        sums = scalars(args_.source, edge.source, head) + own + scalars(args_.edge, edge.id, head);
      }
      put(weights_ + at + head, sums);
      if constexpr (!kForward) put(grads_ + at + head, grads);
    }
  }

  // The sum of each head's word.
  static Heads totals(const Word* words) {
    if constexpr (kSingle) {
      return *words;
    } else if constexpr (kHeads == 2) {
      const Heads a = Lane::folded(words[0]), b = Lane::folded(words[1]);
      return Heads{a[0], b[0]} + Heads{a[1], b[1]};
    } else {
      Heads a = Lane::folded(words[0]), b = Lane::folded(words[1]);
      const Heads c = Lane::folded(words[2]), d = Lane::folded(words[3]);
      a = Heads{a[0], b[0], a[1], b[1]} + Heads{a[2], b[2], a[3], b[3]};
      b = Heads{c[0], d[0], c[1], d[1]} + Heads{c[2], d[2], c[3], d[3]};
      return Heads{a[0], a[1], b[0], b[1]} + Heads{a[2], a[3], b[2], b[3]};
    }
  }

  void drop(A* values) const {
    if (!args_.seed) return;
    const A scale = args_.kept_scale;
    each_heads([&](const Edge& edge, int head, int at) {
      const Heads kept = heads_of([&](int i) { return dropout_.keeps(edge.id, head + i); });
      put(values + at, get(values + at) * (kept * scale));
    });
  }

  // Turns the block's scores into its weights, and `grads_` into their gradients.
  void weigh_again() {
    each_heads([&](const Edge& edge, int head, int at) {
      put(largest_ + at, scalars(summary(edge.target, kLargest), 1, head));
      put(shares_ + at, scalars(summary(edge.target, kShare), 1, head));
      if (kBySource) put(means_ + at, scalars(summary(edge.target, kMean), 1, head));
    });
    each_place([weights = weights_, largest = largest_, shares = shares_](int64_t at) {
      weights[at] = decay(weights[at] - largest[at]) * shares[at];
    });
    drop(grads_);
  }

  const AttentionArgs args_;
  const Size<kSingle> heads_, padded_, width_, columns_;
  const A factor_;
  A *const att_sums_, *const row_, *const of_heads_, *const weights_, *const slopes_, *const grads_;
  A *const largest_, *const shares_, *const means_;
  Dropout dropout_;
  Edge edges_[kEdgesInBlock];
  int position_, end_, count_;
};

}  // namespace gnnlayers::cpu::GNN_ISA
