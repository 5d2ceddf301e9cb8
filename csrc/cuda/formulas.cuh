// The types and functions of gnnlayers/_compiler/formula.py that NVRTC lacks.
#pragma once

#include "cuda/warp.cuh"

namespace gnnlayers::cuda {

struct Half {
  uint16_t bits;
  Half() = default;
  Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct BFloat16 {
  uint16_t bits;
  BFloat16() = default;
  BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t word = __float_as_uint(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};

// Both hand a NaN on.
template <class A>
A most(A a, A b) {
  return b > a || b != b ? b : a;
}

template <class A>
A least(A a, A b) {
  return b < a || b != b ? b : a;
}

// These are most of a gated message's instructions. In float32 each errs by about as much as one
// rounding of its argument would make it.
inline float quick_exp(float x) { return __expf(x); }
inline double quick_exp(double x) { return exp(x); }

inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float sigmoid(float x) { return reciprocal(1 + quick_exp(-x)); }
inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }

inline double softplus(double x) { return x > 20 ? x : log1p(exp(x)); }
inline float softplus(float x) {
  // log(1 + t) is 2 atanh(t / (2 + t)), whose series converges quickly for t up to 1.
  const float t = quick_exp(-fabsf(x)), z = t * reciprocal(2 + t), square = z * z;
  float series = 2.f / 13;
#pragma unroll
  for (int odd = 11; odd > 0; odd -= 2) series = fmaf(series, square, 2.f / odd);
  return fmaf(series, z, fmaxf(x, 0));
}

}  // namespace gnnlayers::cuda
