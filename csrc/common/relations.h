// The relate kernel's arithmetic. A new message or aggregate is one functor and one dispatch case.
#pragma once

#include "common/relate.h"
#include "common/words.h"

namespace gnnlayers {

// A relation cuts a row into kParts, and a lane holds kCount words, as many of each part. `of` is
// word i of the message, and `adjoint` that of its gradient by one operand. All are commutative, so
// one kernel differentiates by either.
struct Translation {
  static constexpr int kParts = 1;
  template <int kCount, class Lhs, class Rhs>
  GNN_INLINE static auto of(const Lhs& a, const Rhs& b, int i) {
    return a[i] + b[i];
  }
  template <int kCount, class Word, class Other>
  GNN_INLINE static Word adjoint(const Word* grad, const Other&, int i) {
    return grad[i];
  }
};

struct Scaling {
  static constexpr int kParts = 1;
  template <int kCount, class Lhs, class Rhs>
  GNN_INLINE static auto of(const Lhs& a, const Rhs& b, int i) {
    return times(a[i], b[i]);
  }
  template <int kCount, class Word, class Other>
  GNN_INLINE static Word adjoint(const Word* grad, const Other& other, int i) {
    return grad[i] * other[i];
  }
};

// The complex product, with the real parts first.
struct Rotation {
  static constexpr int kParts = 2;
  template <int kCount, class Lhs, class Rhs>
  GNN_INLINE static auto of(const Lhs& a, const Rhs& b, int i) {
    const int re = i % (kCount / 2), im = re + kCount / 2;
    return i == re ? times(a[re], b[re]) - times(a[im], b[im])
                   : times(a[re], b[im]) + times(a[im], b[re]);
  }
  template <int kCount, class Word, class Other>
  GNN_INLINE static Word adjoint(const Word* grad, const Other& other, int i) {
    const int re = i % (kCount / 2), im = re + kCount / 2;
    return i == re ? grad[re] * other[re] + grad[im] * other[im]
                   : grad[im] * other[re] - grad[re] * other[im];
  }
};

// What an aggregate knows of a target beside its edges' statistics.
template <class A>
struct Target {
  AggregateKind kind;
  int degree;
  bool bounded;  // whether it has a boundary, which is one more message
  A empty_bound;

  GNN_INLINE A share() const { return A(1) / (A(degree) + 1); }
};

// A min is the negated max of the negated messages.
template <class A>
GNN_INLINE A sign_of(AggregateKind kind) {
  return kind == AggregateKind::kMin ? -1 : 1;
}

template <class Word>
GNN_INLINE Word if_extreme(Word message, Word extreme, Word grad) {
  return is_extreme(message, extreme) ? grad : Word{};
}

// The part of `grad` that `mine` gets in max(mine, theirs): half in a tie, as in torch.maximum.
template <class Word>
GNN_INLINE Word part_of_max(Word mine, Word theirs, Word grad) {
  return mine < theirs ? Word{} : mine == theirs ? grad / 2 : grad;
}

// An aggregate's kStats statistics take in each edge's `term` by `merge`, and become kFeatures
// features. Their gradient becomes kSlopes slopes and the boundary's gradient. From the slopes,
// `by_message` and `by_weight` give an edge's own; the former leaves out the weight as a factor.
struct Total {
  static constexpr int kStats = 1, kFeatures = 1, kSlopes = 1;
  static constexpr bool kLinear = true;

  template <class Word>
  GNN_INLINE static Stats<Word, 1> identity() {
    return {{Word{}}};
  }
  template <class Word>
  GNN_INLINE static Stats<Word, 1> term(Word weight, Word message) {
    return {{weight * message}};
  }
  template <class Word>
  GNN_INLINE static Stats<Word, 1> merge(Stats<Word, 1> a, Stats<Word, 1> b) {
    return {{a.at[0] + b.at[0]}};
  }
  template <class Lane, class Word, class A>
  GNN_INLINE static Stats<Word, 1> features(Stats<Word, 1> stats, Word boundary, Target<A> target) {
    const Word sum = stats.at[0] + boundary;
    return {{target.kind == AggregateKind::kMean ? sum * target.share() : sum}};
  }
  template <class Word>
  GNN_INLINE static Word by_message(Stats<Word, 1> slopes, Word, Word) {
    return slopes.at[0];
  }
  template <class Word>
  GNN_INLINE static Word by_weight(Stats<Word, 1> slopes, Word, Word message) {
    return slopes.at[0] * message;
  }
};

// The max. Its passes fold the sign of a min into the weight. Slopes: the edges' max, its gradient.
struct Peak {
  static constexpr int kStats = 1, kFeatures = 1, kSlopes = 2;
  static constexpr bool kLinear = false;

  template <class Word>
  GNN_INLINE static Stats<Word, 1> identity() {
    return {{splat<Word>(-INFINITY)}};
  }
  template <class Word>
  GNN_INLINE static Stats<Word, 1> term(Word weight, Word message) {
    return {{times(weight, message)}};
  }
  template <class Word>
  GNN_INLINE static Stats<Word, 1> merge(Stats<Word, 1> a, Stats<Word, 1> b) {
    return {{Max::of(a.at[0], b.at[0])}};
  }
  template <class Lane, class Word, class A>
  GNN_INLINE static Stats<Word, 1> features(Stats<Word, 1> stats, Word boundary, Target<A> target) {
    const A sign = sign_of<A>(target.kind);
    if (target.bounded) return {{sign * Max::of(stats.at[0], sign * boundary)}};
    return {{target.degree ? sign * stats.at[0] : splat<Word>(A(0) - sign * target.empty_bound)}};
  }
  // The boundary's gradient comes last.
  template <class Lane, class Word, class A>
  GNN_INLINE static Stats<Word, 3> slopes(Stats<Word, 1> stats, Word boundary, Target<A> target,
                                          Stats<Word, 1> grads) {
    const A sign = sign_of<A>(target.kind);
    const Word peak = stats.at[0], grad = grads.at[0], rival = sign * boundary;
    if (!target.bounded || !target.degree) return {{peak, sign * grad, grad}};
    return {{peak, sign * part_of_max(peak, rival, grad), part_of_max(rival, peak, grad)}};
  }
  template <class Word>
  GNN_INLINE static Word by_message(Stats<Word, 2> slopes, Word weight, Word message) {
    return if_extreme(times(weight, message), slopes.at[0], slopes.at[1]);
  }
  template <class Word>
  GNN_INLINE static Word by_weight(Stats<Word, 2> slopes, Word weight, Word message) {
    return by_message(slopes, weight, message) * message;
  }
};

// PNA. Statistics: sum, max, min, and sum of squares, which the weight enters once. Features: mean,
// max, min, deviation. Slopes: the gradient of the sum, and twice that of the squares; the edges'
// max and min; and the gradients of those kExtremes, which reach only a message that is one.
struct Principal {
  static constexpr int kStats = 4, kFeatures = 4, kSlopes = 6, kExtremes = 2;
  static constexpr bool kLinear = false;
  static constexpr double kLeastVariance = 1e-6;

  template <class Word>
  GNN_INLINE static Stats<Word, 4> identity() {
    return {{Word{}, splat<Word>(-INFINITY), splat<Word>(INFINITY), Word{}}};
  }
  template <class Word>
  GNN_INLINE static Stats<Word, 4> term(Word weight, Word message) {
    const Word weighted = times(weight, message);
    return {{weighted, weighted, weighted, weighted * message}};
  }
  template <class Word>
  GNN_INLINE static Stats<Word, 4> merge(Stats<Word, 4> a, Stats<Word, 4> b) {
    return {{a.at[0] + b.at[0], Max::of(a.at[1], b.at[1]), Min::of(a.at[2], b.at[2]),
             a.at[3] + b.at[3]}};
  }
  // The mean and the variance, which for a boundary alone is exactly 0.
  template <class Word, class A>
  GNN_INLINE static Stats<Word, 2> moments(Stats<Word, 4> stats, Word boundary, Target<A> target) {
    const Word share = splat<Word>(target.share()), mean = times(stats.at[0] + boundary, share);
    return {{mean, times(stats.at[3] + times(boundary, boundary), share) - times(mean, mean)}};
  }
  template <class Lane, class Word, class A>
  GNN_INLINE static Stats<Word, 4> features(Stats<Word, 4> stats, Word boundary, Target<A> target) {
    const auto [mean, variance] = moments(stats, boundary, target).at;
    const Word least = splat<Word>(A(kLeastVariance));
    return {{mean, Max::of(stats.at[1], boundary), Min::of(stats.at[2], boundary),
             Lane::root(variance < least ? least : variance)}};
  }
  template <class Lane, class Word, class A>
  GNN_INLINE static Stats<Word, 7> slopes(Stats<Word, 4> stats, Word boundary, Target<A> target,
                                          Stats<Word, 4> grads) {
    const auto [mean, variance] = moments(stats, boundary, target).at;
    const Word least = splat<Word>(A(kLeastVariance)), max = stats.at[1], min = stats.at[2];
    const auto flat = variance < least;
    const Word steep = grads.at[3] * target.share() / Lane::root(flat ? least : variance);
    const Word square = flat ? Word{} : steep, sum = grads.at[0] * target.share() - square * mean;
    const Word extremes = target.degree ? part_of_max(boundary, max, grads.at[1]) +
                                              part_of_max(min, boundary, grads.at[2])
                                        : grads.at[1] + grads.at[2];
    return {{sum, square, max, min, part_of_max(max, boundary, grads.at[1]),
             part_of_max(boundary, min, grads.at[2]), sum + square * boundary + extremes}};
  }
  template <class Word>
  GNN_INLINE static Word by_message(Stats<Word, 6> slopes, Word weight, Word message) {
    const Word weighted = times(weight, message);
    return slopes.at[0] + slopes.at[1] * message +
           if_extreme(weighted, slopes.at[2], slopes.at[4]) +
           if_extreme(weighted, slopes.at[3], slopes.at[5]);
  }
  template <class Word>
  GNN_INLINE static Word by_weight(Stats<Word, 6> slopes, Word weight, Word message) {
    return (by_message(slopes, weight, message) - slopes.at[1] * message / 2) * message;
  }
};

template <class Body>
inline void dispatch_relation(const RelateArgs& args, Body body) {
  const auto with = [&](auto relation) {
    switch (args.aggregate) {
      case AggregateKind::kSum:
      case AggregateKind::kMean:
        return body(relation, Total{});
      case AggregateKind::kMin:
      case AggregateKind::kMax:
        return body(relation, Peak{});
      case AggregateKind::kPna:
        return body(relation, Principal{});
    }
  };
  switch (args.relation) {
    case RelationKind::kAdd:
      return with(Translation{});
    case RelationKind::kMul:
      return with(Scaling{});
    case RelationKind::kRotate:
      return with(Rotation{});
  }
}

}  // namespace gnnlayers
