// graph_norm. A block owns one graph, and 32 of its channels unless a statistic needs them all. Its
// warps take the rows in turn. The blocks behind the graphs' clear the dropped rows.
#include "common/graph_norm.h"
#include "cuda/runtime.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kMostThreads = 1024, kLongGraph = 128, kClearers = 16, kMostLayers = 1024;

template <class A>
struct Block {
  const GraphNormArgs& args;
  int begin, end;
  A* shared;  // a value for each thread

  // Calls visit(c) in all threads alike, so `c` may lie behind the last channel.
  template <class Visit>
  __device__ void each_tile(Visit visit) const {
    for (int first = blockIdx.y * kWarp; first < args.width; first += gridDim.y * kWarp)
      visit(first + threadIdx.x % kWarp);
  }

  template <class Visit>
  __device__ void own_rows(int c, Visit visit) const {
    if (c >= args.width) return;
#pragma unroll 4
    for (int position = begin + threadIdx.x / kWarp; position < end; position += blockDim.x / kWarp)
      visit(args.row_at(position) + c, c);
  }

  template <class Visit>
  __device__ void each_element(Visit visit) const {
    each_tile([&](int c) { own_rows(c, visit); });
  }

  template <class Term>
  __device__ void sum_rows(A* into, Term term) const {
    each_tile([&](int c) {
      A sum = 0;
      own_rows(c, [&](int64_t at, int) { sum += term(at, c); });
      shared[threadIdx.x] = sum;
      __syncthreads();
      if (threadIdx.x < kWarp && c < args.width) {
        for (int other = threadIdx.x + kWarp; other < blockDim.x; other += kWarp)
          sum += shared[other];
        into[c] = sum;
      }
      __syncthreads();
    });
  }

  template <class Visit>
  __device__ void each_channel(Visit visit) const {
    const int64_t tile = blockIdx.y + threadIdx.x / kWarp * gridDim.y;
    for (int64_t c = tile * kWarp + threadIdx.x % kWarp; c < args.width;
         c += gridDim.y * blockDim.x)
      visit(c);
    __syncthreads();
  }

  // Each warp finds it for itself.
  template <class Term>
  __device__ A channel_mean(Term term) const {
    A sum = 0;
    for (int c = threadIdx.x % kWarp; c < args.width; c += kWarp) sum += term(c);
    for (int step = kWarp / 2; step; step /= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    __syncthreads();
    return sum / args.width;
  }
};

template <class T, bool kBackward>
__global__ void __launch_bounds__(kMostThreads)
    normalize(const __grid_constant__ GraphNormArgs args) {
  using A = Accumulator<T>;
  __shared__ A shared[kMostThreads];
  const int graph = blockIdx.x;
  if (graph >= args.graphs) {
    const int first = args.rowptr[args.graphs];
    const auto bound = [&](int64_t k) -> int {
      return first + (args.rows - first) * k / kClearers;
    };
    const Block<A> team{args, bound(graph - args.graphs), bound(graph - args.graphs + 1), shared};
    team.each_element(
        [&](int64_t at, int) { static_cast<T*>(args.out)[at] = static_cast<T>(0.f); });
    return;
  }
  const Block<A> team{args, args.rowptr[graph], args.rowptr[graph + 1], shared};
  if constexpr (kBackward) {
    GraphNorm<T>(args, graph).backward(team);
  } else {
    GraphNorm<T>(args, graph).forward(team);
  }
}

}  // namespace
}  // namespace cuda

void graph_norm(const GraphNormArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  const bool pools = args.pools_mean || args.pools_variance;
  const int layers = pools ? 1 : clamped<int>(divide_up(args.width, kWarp), 1, kMostLayers);
  const int threads = args.rows > int64_t{kLongGraph} * args.graphs ? kMostThreads : kThreads;
  dispatch_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    launch(args.sums ? normalize<T, true> : normalize<T, false>,
           {args.graphs + kClearers, threads, 0, layers}, context, args);
  });
}

}  // namespace gnnlayers
