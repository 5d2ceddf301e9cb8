// What rspmm makes of a reducer's statistics: a target's features, and their gradients.
#pragma once

#include "common/rspmm.h"

namespace gnnlayers {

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

// The statistics of an aggregate's reducer become kFeatures features. Their gradient becomes
// kCoefficients backward coefficients and the boundary's gradient. From the coefficients,
// `d_message` and `d_weight` give an edge's own; the former leaves out the weight as a factor.
struct Total : Sum {
  static constexpr int kFeatures = 1, kCoefficients = 1;
  static constexpr bool kLinear = true;

  template <class Lane, class Word, class A>
  GNN_INLINE static Stats<Word, 1> features(Stats<Word, 1> stats, Word boundary, Target<A> target) {
    const Word sum = stats.at[0] + boundary;
    return {{target.kind == AggregateKind::kMean ? sum * target.share() : sum}};
  }
  template <class Word>
  GNN_INLINE static Word d_message(Stats<Word, 1> coefficients, Word, Word) {
    return coefficients.at[0];
  }
  template <class Word>
  GNN_INLINE static Word d_weight(Stats<Word, 1> coefficients, Word, Word message) {
    return coefficients.at[0] * message;
  }
};

// The max. Its passes fold the sign of a min into the weight. Coefficients: the edges' max, its
// gradient.
struct Peak : Max {
  static constexpr int kFeatures = 1, kCoefficients = 2;
  static constexpr bool kLinear = false;

  template <class Lane, class Word, class A>
  GNN_INLINE static Stats<Word, 1> features(Stats<Word, 1> stats, Word boundary, Target<A> target) {
    const A sign = sign_of<A>(target.kind);
    if (target.bounded) return {{sign * Max::of(stats.at[0], sign * boundary)}};
    return {{target.degree ? sign * stats.at[0] : splat<Word>(A(0) - sign * target.empty_bound)}};
  }
  // The boundary's gradient comes last.
  template <class Lane, class Word, class A>
  GNN_INLINE static Stats<Word, 3> coefficients(Stats<Word, 1> stats, Word boundary,
                                                Target<A> target, Stats<Word, 1> grads) {
    const A sign = sign_of<A>(target.kind);
    const Word peak = stats.at[0], grad = grads.at[0], rival = sign * boundary;
    if (!target.bounded || !target.degree) return {{peak, sign * grad, grad}};
    return {{peak, sign * part_of_max(peak, rival, grad), part_of_max(rival, peak, grad)}};
  }
  template <class Word>
  GNN_INLINE static Word d_message(Stats<Word, 2> coefficients, Word weight, Word message) {
    return if_extreme(times(weight, message), coefficients.at[0], coefficients.at[1]);
  }
  template <class Word>
  GNN_INLINE static Word d_weight(Stats<Word, 2> coefficients, Word weight, Word message) {
    return d_message(coefficients, weight, message) * message;
  }
};

// PNA. Features: mean, max, min, deviation. Coefficients: the gradient of the sum, and twice that
// of the squares; the edges' max and min; and the gradients of those kExtremes, which reach only a
// message that is one.
struct Principal : Moments {
  static constexpr int kFeatures = 4, kCoefficients = 6, kExtremes = 2;
  static constexpr bool kLinear = false;
  static constexpr double kLeastVariance = 1e-6;

  // The mean and the variance, which for a boundary alone is exactly 0.
  template <class Word, class A>
  GNN_INLINE static Stats<Word, 2> moments(Stats<Word, 4> stats, Word boundary, Target<A> target) {
    const Word share = splat<Word>(target.share()), mean = times(stats.at[kSum] + boundary, share);
    return {
        {mean, times(stats.at[kSquares] + times(boundary, boundary), share) - times(mean, mean)}};
  }
  template <class Lane, class Word, class A>
  GNN_INLINE static Stats<Word, 4> features(Stats<Word, 4> stats, Word boundary, Target<A> target) {
    const auto [mean, variance] = moments(stats, boundary, target).at;
    const Word least = splat<Word>(A(kLeastVariance));
    return {{mean, Max::of(stats.at[kMax], boundary), Min::of(stats.at[kMin], boundary),
             Lane::root(variance < least ? least : variance)}};
  }
  template <class Lane, class Word, class A>
  GNN_INLINE static Stats<Word, 7> coefficients(Stats<Word, 4> stats, Word boundary,
                                                Target<A> target, Stats<Word, 4> grads) {
    const auto [mean, variance] = moments(stats, boundary, target).at;
    const Word least = splat<Word>(A(kLeastVariance)), max = stats.at[kMax], min = stats.at[kMin];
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
  GNN_INLINE static Word d_message(Stats<Word, 6> coefficients, Word weight, Word message) {
    const Word weighted = times(weight, message);
    return coefficients.at[0] + coefficients.at[1] * message +
           if_extreme(weighted, coefficients.at[2], coefficients.at[4]) +
           if_extreme(weighted, coefficients.at[3], coefficients.at[5]);
  }
  template <class Word>
  GNN_INLINE static Word d_weight(Stats<Word, 6> coefficients, Word weight, Word message) {
    return (d_message(coefficients, weight, message) - coefficients.at[1] * message / 2) * message;
  }
};

template <class Body>
inline void dispatch_rspmm(const RspmmArgs& args, Body body) {
  const auto with = [&](auto combine) {
    switch (args.aggregate) {
      case AggregateKind::kSum:
      case AggregateKind::kMean:
        return body(combine, Total{});
      case AggregateKind::kMin:
      case AggregateKind::kMax:
        return body(combine, Peak{});
      case AggregateKind::kPna:
        return body(combine, Principal{});
    }
  };
  switch (args.combine) {
    case RelationKind::kAdd:
      return with(Elementwise<Add>{});
    case RelationKind::kMul:
      return with(Elementwise<Mul>{});
    case RelationKind::kRotate:
      return with(Rotate{});
  }
}

}  // namespace gnnlayers
