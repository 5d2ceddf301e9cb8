// The half types, and moving runs of elements between their own type and the accumulator's.
#pragma once

#include <cstring>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "common/base.h"

namespace gnnlayers::cpu::GNN_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class To, class From>
GNN_INLINE To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Both half types round to nearest, ties to even.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  GNN_INLINE explicit BFloat16(float value) {
    const auto word = bits_as<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + ((word >> 16) & 1)) >> 16;
  }

  GNN_INLINE explicit operator float() const { return bits_as<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  GNN_INLINE explicit Float16(float value) {
    const uint32_t word = bits_as<uint32_t>(value), size = word & 0x7fffffff;
    // Floats from 0.5 up are spaced as float16's subnormals are, so this addition rounds to them.
    const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t normal = (size - kBiasGap + 0xfff + ((size >> 13) & 1)) >> 13;
    const uint32_t rounded = size < kBiasGap + (1 << 23) ? subnormal : lesser(normal, 0x7c00u);
    bits = ((word >> 16) & 0x8000) | (size > 0x7f800000 ? 0x7e00 : rounded);
  }

  GNN_INLINE explicit operator float() const {
    const uint32_t size = bits & 0x7fff, sign = uint32_t{bits & 0x8000u} << 16;
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 2 * kBiasGap : kBiasGap);
    const uint32_t subnormal = bits_as<uint32_t>(static_cast<int>(size) * 0x1p-24f);
    return bits_as<float>(sign | (size < 0x400 ? subnormal : normal));
  }

 private:
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;
};

template <class Body>
void dispatch_dtype(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat16:
      return body(Float16(0));
    case DType::kBFloat16:
      return body(BFloat16(0));
    case DType::kFloat32:
      return body(0.f);
    case DType::kFloat64:
      return body(0.);
  }
}

template <class A, int kBytes>
struct VectorOf {
  typedef A type __attribute__((vector_size(kBytes)));
};

// N elements of a half type, to and from a vector of floats. Left to the compiler, such short loops
// run as scalars.
template <int N>
struct Halves {
  using Floats = typename VectorOf<float, 4 * N>::type;
  using Wide = typename VectorOf<uint32_t, 4 * N>::type;
  using Bits = typename VectorOf<uint16_t, 2 * N>::type;

  GNN_INLINE static Floats widen(const BFloat16* from) {
    Bits bits;
    std::memcpy(&bits, from, sizeof bits);
#ifdef __AVX512F__
    if constexpr (N == 16)
      return Floats(Wide(_mm512_maskz_cvtepu16_epi32(-1, __m256i(bits))) << 16);
#endif
    return Floats(__builtin_convertvector(bits, Wide) << 16);
  }

  GNN_INLINE static void narrow(Floats values, BFloat16* to) {
    const Wide word = Wide(values), rounded = (word + 0x7fff + ((word >> 16) & 1)) >> 16;
    const Bits bits = __builtin_convertvector(values != values ? Wide{} + 0x7fc0 : rounded, Bits);
    std::memcpy(static_cast<void*>(to), &bits, sizeof bits);
  }

  GNN_INLINE static Floats widen(const Float16* from) {
#ifdef __F16C__
    if constexpr (N == 4) return _mm_cvtph_ps(_mm_loadu_si64(from));
    if constexpr (N == 8) return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
#endif
#ifdef __AVX512F__
    if constexpr (N == 16) return _mm512_maskz_cvtph_ps(-1, _mm256_loadu_epi16(from));
#endif
    Floats values{};
#pragma omp simd
    for (int i = 0; i < N; ++i) values[i] = static_cast<float>(from[i]);
    return values;
  }

  GNN_INLINE static void narrow(Floats values, Float16* to) {
#ifdef __F16C__
    constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT;
    if constexpr (N == 4) return _mm_storeu_si64(to, _mm_cvtps_ph(values, kNearest));
    if constexpr (N == 8) return _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(values, kNearest));
#endif
#ifdef __AVX512F__
    if constexpr (N == 16)
      return _mm256_storeu_epi16(to, _mm512_maskz_cvtps_ph(-1, values, kNearest));
#endif
#pragma omp simd
    for (int i = 0; i < N; ++i) to[i] = static_cast<Float16>(values[i]);
  }
};

template <class To, class From, int N = kVectorBytes / 4>
GNN_INLINE void convert(const From* from, int count, To* to) {
  if constexpr (sizeof(From) + sizeof(To) == 6 && N >= 4) {
    if (count < N) return convert<To, From, N / 2>(from, count, to);
    for (int next = 0; next < count; next += N) {
      const int i = lesser(next, count - N);  // the last vector may repeat some elements
      typename Halves<N>::Floats values;
      if constexpr (sizeof(From) == 2) {
        values = Halves<N>::widen(from + i), std::memcpy(to + i, &values, sizeof values);
      } else {
        std::memcpy(&values, from + i, sizeof values), Halves<N>::narrow(values, to + i);
      }
    }
  } else {
#pragma omp simd
    for (int i = 0; i < count; ++i) to[i] = static_cast<To>(from[i]);
  }
}

// Rounds accumulators to the nearest T. Inside another loop, that would keep it from vectorizing.
template <class T, class A>
GNN_INLINE void round_to(A* values, int count) {
  constexpr int kPart = 256;
  for (int first = 0; sizeof(T) < sizeof(A) && first < count; first += kPart) {
    alignas(64) T rounded[kPart];
    const int part = lesser(kPart, count - first);
    convert(values + first, part, rounded), convert(rounded, part, values + first);
  }
}

template <class A>
GNN_INLINE void fill(A* to, int count, A value) {
#pragma omp simd
  for (int i = 0; i < count; ++i) to[i] = value;
}

template <class T>
GNN_INLINE void prefetch(const T* data, int count) {
  constexpr int kLine = 64 / sizeof(T);
  for (int i = 0; i < count; i += kLine) __builtin_prefetch(data + i);
  asm volatile("");  // or GCC drops the calls of a function that does nothing else
}

}  // namespace gnnlayers::cpu::GNN_ISA
