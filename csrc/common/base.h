// What every kernel shares: element types, and arithmetic on words.
#pragma once

#ifdef __CUDACC_RTC__
// NVRTC has no standard library. These are all that the row loop's headers take from it.
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
#define INT32_MAX 0x7fffffff
#define FLT_MAX 0x1.fffffep127f
#define DBL_MAX 0x1.fffffffffffffp1023
#define INFINITY __int_as_float(0x7f800000)
// clang-format off
namespace std {
template <class A, class B> constexpr bool is_same_v = false;
template <class A> constexpr bool is_same_v<A, A> = true;
template <bool, class A, class B> struct conditional { using type = A; };
template <class A, class B> struct conditional<false, A, B> { using type = B; };
template <bool k, class A, class B> using conditional_t = typename conditional<k, A, B>::type;
}
// clang-format on
#else
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#endif

// Forced inlining is a matter of safety on the CPU: this code is compiled once per instruction
// set, and the linker could hand an out-of-line AVX-512 copy to a baseline caller.
#ifdef __CUDACC__
#define GNN_INLINE __host__ __device__ __forceinline__
#else
#define GNN_INLINE inline __attribute__((always_inline))
#endif

// Before a short loop of constant length, whose arrays are to be registers.
#ifdef __CUDA_ARCH__
#define GNN_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define GNN_UNROLL
#else
#define GNN_UNROLL _Pragma("GCC unroll 16")
#endif

namespace gnnlayers {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64 };

// The type that sums of T are kept in.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
GNN_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
GNN_INLINE constexpr T greater(T a, T b) {
  return b > a ? b : a;
}

template <class T>
GNN_INLINE constexpr T clamped(T value, T low, T high) {
  return greater(low, lesser(value, high));
}

GNN_INLINE constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The row that `index` (null for the identity) gives at `position`, or -1 if it is not one of the
// `rows` that exist. Every indirect access goes through here, so no index can reach out of bounds.
GNN_INLINE int guarded_row(const int32_t* index, int position, int rows) {
  const int row = index ? index[position] : position;
  return static_cast<unsigned>(row) < static_cast<unsigned>(rows) ? row : -1;
}

// A Word is an accumulator on a GPU and a vector of them on a CPU, so code that both share never
// branches on one.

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
