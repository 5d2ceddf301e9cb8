// The exponential of a number up to 88, which is more than a softmax needs.
#pragma once

#include "common/base.h"

namespace gnnlayers {

// Where the search for the largest score starts: finite, so that a score of -inf gets weight 0.
template <class A>
constexpr A kNoScore = sizeof(A) == 8 ? -DBL_MAX : -FLT_MAX;

GNN_INLINE double decay(double x) { return ::exp(x); }

// The C library's would keep a loop from vectorizing. This one is within two units of the last
// place, and gives 0 for a result that would be subnormal.
GNN_INLINE float decay(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // Adding this leaves the nearest integer n, plus the exponent's bias, in a float's low bits.
  constexpr float kShift = 0x1.8p23f + 127;
  const float shifted = x * 1.44269504f + kShift, n = shifted - kShift;
  const float r = x - n * 0x1.62ep-1f - n * 0x1.0bfbe8p-15f;  // ln 2, in two parts
  float series = 1.f / 5040;
  series = series * r + 1.f / 720;
  series = series * r + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 1.f / 2;
  series = (series * r + 1) * r + 1;
  uint32_t bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits <<= 23;
  float power;
  std::memcpy(&power, &bits, sizeof bits);
  return x < -87.3f ? 0 : series * power;
#endif
}

}  // namespace gnnlayers
