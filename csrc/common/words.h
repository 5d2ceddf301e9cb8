// A Word is an accumulator on a GPU and a vector of them on a CPU, so code that both share never
// branches on one.
#pragma once

#include "common/base.h"

namespace gnnlayers {

// A product that is never fused with a sum, so that every pass finds the same message or score. A
// CPU kernel that relies on it is compiled without contraction.
template <class Word>
GNN_INLINE Word times(Word a, Word b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Word, float>) return __fmul_rn(a, b);
  if constexpr (std::is_same_v<Word, double>) return __dmul_rn(a, b);
#endif
  return a * b;
}

template <class Word, class A>
GNN_INLINE Word splat(A value) {
  return value - Word{};
}

}  // namespace gnnlayers
