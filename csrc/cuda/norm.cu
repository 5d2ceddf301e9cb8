// The norm kernel. A block owns one part of the rows, a sub-warp one row at a time, and a lane four
// columns.
#include "common/kernels.h"
#include "cuda/lanes.cuh"
#include "cuda/tiles.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int V = kWidestNorm / kWarp;

// A lane's first `count` columns, and zeros. `whole` says that all lanes have V aligned ones or
// none.
template <class T, class A = Accumulator<T>>
__device__ Pack<A, V> read(const void* data, int64_t at, int count, bool whole) {
  const T* from = static_cast<const T*>(data) + at;
  Pack<T, V> pack{};
  if (whole && count > 0) pack = *reinterpret_cast<const Pack<T, V>*>(from);
  Pack<A, V> values;
#pragma unroll
  for (int v = 0; v < V; ++v)
    values.at[v] = static_cast<A>(!whole && v < count ? from[v] : pack.at[v]);
  return values;
}

template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    normalize_part(const __grid_constant__ NormArgs args, int bits, bool whole) {
  using A = Accumulator<T>;
  const int column = (threadIdx.x & ((1 << bits) - 1)) * V, last = args.first_row(blockIdx.x + 1);
  const auto scale = read<A>(args.scale, column, args.width - column, false);
  const auto shift = read<A>(args.shift, column, args.width - column, false);
  const auto mean_of = [&, share = A(1) / args.width](auto term) {
    A sum = 0;
#pragma unroll
    for (int v = 0; v < V; ++v) sum += term(v);
    return subwarp_sum(sum, bits) * share;
  };

  A sums[2][V] = {};
  for (int first = args.first_row(blockIdx.x); first < last; first += kThreads >> bits) {
    const int row = first + (threadIdx.x >> bits), count = row < last ? args.width - column : 0;
    const int64_t at = int64_t{row} * args.width + column;
    Pack<A, V> x = read<T>(args.x, at, count, whole), grad;
    if constexpr (kBackward) grad = read<T>(args.upstream, at, count, whole);
    const A mean = mean_of([&](int v) { return x.at[v]; });
    const A variance = mean_of([&](int v) {
      x.at[v] = v < count ? x.at[v] - mean : 0;
      return x.at[v] * x.at[v];
    });
    const A gain = rsqrt(variance + static_cast<A>(args.epsilon));

    Pack<T, V> out;
#pragma unroll
    for (int v = 0; v < V; ++v) {
      x.at[v] = v < count ? x.at[v] * gain : 0;
      const A result = x.at[v] * scale.at[v] + shift.at[v];
      const A passed = args.passed(result, kBackward ? grad.at[v] : result);
      out.at[v] = static_cast<T>(passed);
      sums[0][v] += passed * x.at[v], sums[1][v] += passed;
      grad.at[v] = passed * scale.at[v];
    }
    if constexpr (kBackward) {
      const A level = mean_of([&](int v) { return grad.at[v]; });
      const A tilt = mean_of([&](int v) { return grad.at[v] * x.at[v]; });
#pragma unroll
      for (int v = 0; v < V; ++v)
        out.at[v] = static_cast<T>(gain * (grad.at[v] - level - x.at[v] * tilt));
    }
    T* to = static_cast<T*>(args.out) + at;
    if (whole && count > 0) *reinterpret_cast<Pack<T, V>*>(to) = out;
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (!whole && v < count) to[v] = out.at[v];
    }
  }

  if constexpr (kBackward) {
    __shared__ A shared[2][kThreads * V];
#pragma unroll
    for (int v = 0; v < V; ++v) {
      shared[0][threadIdx.x * V + v] = sums[0][v], shared[1][threadIdx.x * V + v] = sums[1][v];
    }
    __syncthreads();
    const int k = threadIdx.x / kWidestNorm, mine = threadIdx.x % kWidestNorm;
    if (mine >= args.width) return;
    A sum = 0;
    for (int i = mine; i < kThreads * V; i += V << bits) sum += shared[k][i];
    static_cast<A*>(args.sums)[(2 * blockIdx.x + k) * args.width + mine] = sum;
  }
}

static_assert(kThreads == 2 * kWidestNorm, "a thread finishes one of the sums");

}  // namespace
}  // namespace cuda

void layer_norm(const NormArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  dispatch_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    const bool whole =
        args.width % V == 0 && vector_aligned<T>(args.x) && vector_aligned<T>(args.upstream);
    launch(args.sums ? normalize_part<T, true> : normalize_part<T, false>, {args.parts}, context,
           args, subwarp_bits(divide_up(args.width, V)), whole);
  });
}

}  // namespace gnnlayers
