// Functions of a float that vectorize, where the C library's are a call for each element. Each is
// within a few units of the last place. Those of a double are the library's.
#pragma once

#include "common/exp.h"
#include "cpu/elements.h"

namespace gnnlayers::cpu::GNN_ISA::maths {

GNN_INLINE double exp(double x) { return std::exp(x); }
GNN_INLINE double expm1(double x) { return std::expm1(x); }
GNN_INLINE double tanh(double x) { return std::tanh(x); }
GNN_INLINE double log(double x) { return std::log(x); }
GNN_INLINE double log1p(double x) { return std::log1p(x); }
GNN_INLINE double erf(double x) { return std::erf(x); }

// With these coefficients, the constant one first.
template <class... Higher>
GNN_INLINE float polynomial(float x, float constant, Higher... higher) {
  if constexpr (sizeof...(Higher) > 0) return constant + x * polynomial(x, higher...);
  return constant;
}

// Near either end of the range, a factor is taken out first.
GNN_INLINE float exp(float x) {
  const bool huge = x > 88, tiny = x < -87;
  const float shift = huge ? 1 : tiny ? -32 : 0;
  return decay(lesser(x, 89.f) - shift) * (huge ? 2.71828183f : tiny ? 1.26641655e-14f : 1);
}

GNN_INLINE float expm1(float x) {
  const float series = x * polynomial(x, 1, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720,
                                      1.f / 5040, 1.f / 40320);
  const float plain = exp(x) - 1;
  return std::abs(x) < 0.5f ? series : plain;
}

GNN_INLINE float tanh(float x) {
  const float below = expm1(-2 * std::abs(x));
  return std::copysign(below / (below + 2), x);
}

// Of x = 2^n m with m between the roots of 1/2 and 2, log(m) is 2 atanh((m - 1) / (m + 1)).
GNN_INLINE float log(float x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const bool subnormal = x < FLT_MIN;
  const uint32_t bits = bits_as<uint32_t>(x * (subnormal ? 0x1p23f : 1)) - kRootOfHalf;
  const float n = static_cast<float>(static_cast<int32_t>(bits) >> 23) - (subnormal ? 23.f : 0);
  const float m = bits_as<float>((bits & 0x7fffff) + kRootOfHalf), z = (m - 1) / (m + 1);
  const float found =
      n * 0.693147181f + z * polynomial(z * z, 2, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
  const float at_ends = x == 0 ? -INFINITY : x < 0 ? NAN : x;
  return ((x > 0) & (x < INFINITY)) ? found : at_ends;
}

// The second term gives back what rounding 1 + x took.
GNN_INLINE float log1p(float x) {
  const float sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return log(sum) + (((sum > 0) & (sum < INFINITY)) ? lost : 0);
}

// Maclaurin's series below 1, and from there on formula 7.1.26 of Abramowitz and Stegun.
GNN_INLINE float erf(float x) {
  const float series = 1.12837917f * x *
                       polynomial(x * x, 1, -1.f / 3, 1.f / 10, -1.f / 42, 1.f / 216, -1.f / 1320,
                                  1.f / 9360, -1.f / 75600, 1.f / 685440, -1.f / 6894720);
  const float t = 1 / (1 + 0.3275911f * std::abs(x));
  const float tail = decay(-x * x) * polynomial(t, 0, 0.254829592f, -0.284496736f, 1.421413741f,
                                                -1.453152027f, 1.061405429f);
  return std::abs(x) < 1 ? series : std::copysign(1 - tail, x);
}

}  // namespace gnnlayers::cpu::GNN_ISA::maths
