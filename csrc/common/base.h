// What every kernel shares: element types and the context of a call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <type_traits>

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

struct Context {
  int device;    // CUDA only
  void* stream;  // CUDA only
  int threads;   // CPU only
  // Gives a workspace of so many bytes from torch's allocator, valid until the call returns.
  std::function<void*(size_t)> allocate;

  template <class T>
  T* workspace(int64_t count) const {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
};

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

}  // namespace gnnlayers
