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

template <class To, class From>
GNN_INLINE void convert(const From* from, int count, To* to) {
  int i = 0;
#ifdef __F16C__
  if constexpr (std::is_same_v<From, Float16>) {
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
    }
  } else if constexpr (std::is_same_v<To, Float16>) {
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
    }
  }
#endif
#pragma omp simd
  for (int j = i; j < count; ++j) to[j] = static_cast<To>(from[j]);
}

// Whether a part of a vector moves as quickly as a whole one.
constexpr bool kMasksLanes = kVectorBytes == 64;

// Copies `count` elements that are at most a vector. With kPads the rest of `to`'s gets zeros, and
// otherwise `from` is a whole one.
template <bool kPads, class T>
GNN_INLINE void copy_few(const T* from, int count, T* to) {
#ifdef __AVX512F__
  const __mmask32 mask = (uint64_t{1} << count * sizeof(T) / 2) - 1;
  // Even the lanes that are left out fetch their cache line.
  if (count * sizeof(T) <= 32) {
    kPads ? _mm512_storeu_si512(to, _mm512_zextsi256_si512(_mm256_maskz_loadu_epi16(mask, from)))
          : _mm256_mask_storeu_epi16(to, mask, _mm256_loadu_epi16(from));
  } else {
    kPads ? _mm512_storeu_si512(to, _mm512_maskz_loadu_epi16(mask, from))
          : _mm512_mask_storeu_epi16(to, mask, _mm512_loadu_si512(from));
  }
#else
  if (kPads) std::memset(static_cast<void*>(to), 0, kVectorBytes);
  std::memcpy(to, from, count * sizeof(T));
#endif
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
