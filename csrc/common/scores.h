// The attention kernel's scores. A new score is one functor and one dispatch case.
#pragma once

#include "common/attention.h"

namespace gnnlayers {

template <class Word, class A>
GNN_INLINE Word leaky(Word x, A slope) {
  return x > 0 ? x : times(x, splat<Word>(slope));
}

// A score is `finish` of a sum, whose derivative is `slope`. The sum is of scalars or, with kRows,
// of each column's `term`, whose derivatives are the `by_` functions. A term's source includes the
// edge's row, and is the key if there are kKeys and otherwise the value.
struct AdditiveScore {
  static constexpr bool kRows = false, kKeys = false, kAtt = false;

  template <class A>
  GNN_INLINE static A finish(A sum, A factor) {
    return leaky(sum, factor);
  }
  template <class A>
  GNN_INLINE static A slope(A sum, A factor) {
    return sum > 0 ? 1 : factor;
  }
};

struct Gatv2Score {
  static constexpr bool kRows = true, kKeys = false, kAtt = true;

  template <class A>
  GNN_INLINE static A finish(A sum, A) {
    return sum;
  }
  template <class A>
  GNN_INLINE static A slope(A, A) {
    return 1;
  }
  template <class Word, class A>
  GNN_INLINE static Word term(Word source, Word target, Word att, A factor) {
    return att * by_att(source, target, factor);
  }
  template <class Word, class A>
  GNN_INLINE static Word by_source(Word source, Word target, Word att, A factor) {
    return source + target > 0 ? att : att * factor;
  }
  template <class Word, class A>
  GNN_INLINE static Word by_target(Word source, Word target, Word att, A factor) {
    return by_source(source, target, att, factor);
  }
  template <class Word, class A>
  GNN_INLINE static Word by_att(Word source, Word target, A factor) {
    return leaky(source + target, factor);
  }
};

struct DotScore {
  static constexpr bool kRows = true, kKeys = true, kAtt = false;

  template <class A>
  GNN_INLINE static A finish(A sum, A factor) {
    return times(sum, factor);
  }
  template <class A>
  GNN_INLINE static A slope(A, A factor) {
    return factor;
  }
  template <class Word, class A>
  GNN_INLINE static Word term(Word source, Word target, Word, A) {
    return source * target;
  }
  template <class Word, class A>
  GNN_INLINE static Word by_source(Word, Word target, Word, A) {
    return target;
  }
  template <class Word, class A>
  GNN_INLINE static Word by_target(Word source, Word, Word, A) {
    return source;
  }
};

template <class Body>
inline void dispatch_score(ScoreKind kind, Body body) {
  switch (kind) {
    case ScoreKind::kAdditive:
      return body(AdditiveScore{});
    case ScoreKind::kGatv2:
      return body(Gatv2Score{});
    case ScoreKind::kDot:
      return body(DotScore{});
  }
}

}  // namespace gnnlayers
