// The batch norm. A block owns one part of the rows and one tile of the columns. Eight neighboring
// lanes read one row of the tile.
#include "common/batch_norm.h"
#include "cuda/runtime.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kLanes = 8, kRows = kThreads / kLanes, kInFlight = 4;

// Of all threads that have the same columns, in each of them.
template <class Sums>
__device__ Sums merged_in_block(Sums sums) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ Sums shared[kWarps][kLanes];
#pragma unroll
  for (int gap = kLanes; gap < kWarp; gap *= 2) {
    Sums more;
    more.count = __shfl_down_sync(kAllLanes, sums.count, gap);
#pragma unroll
    for (int v = 0; v < sizeof sums.first / sizeof sums.count; ++v) {
      more.first[v] = __shfl_down_sync(kAllLanes, sums.first[v], gap);
      more.second[v] = __shfl_down_sync(kAllLanes, sums.second[v], gap);
    }
    sums.merge(more);
  }
  if (threadIdx.x % kWarp < kLanes) shared[threadIdx.x / kWarp][threadIdx.x % kLanes] = sums;
  __syncthreads();
  sums = shared[0][threadIdx.x % kLanes];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) sums.merge(shared[warp][threadIdx.x % kLanes]);
  return sums;
}

// The first pass, or with kWrites the second. `parts` is [gridDim.y, width / V].
template <class Columns, int V, bool kWrites>
__global__ void __launch_bounds__(kThreads)
    batch_norm_pass(const __grid_constant__ BatchNormArgs args, typename Columns::Sums* parts) {
  const int groups = args.width / V, own = blockIdx.x * kLanes + threadIdx.x % kLanes;
  const int group = lesser(own, groups - 1), slot = threadIdx.x / kLanes;
  const int64_t first = int64_t{args.rows} * blockIdx.y / gridDim.y;
  const int64_t last = int64_t{args.rows} * (blockIdx.y + 1) / gridDim.y;
  Columns columns(args, group * V);
  typename Columns::Sums sums{};
  typename Columns::Row rows[kInFlight];
  const auto fetch = [&](int64_t row) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (row + i * kRows < last) rows[i] = columns.read(row + i * kRows, kWrites);
    }
  };

  fetch(first + slot);  // under way while the parts are merged
  if constexpr (kWrites) {
#pragma unroll 4
    for (int part = slot; part < gridDim.y; part += kRows) sums.merge(parts[part * groups + group]);
    sums = merged_in_block(sums);
    columns.finish(sums, blockIdx.y == 0 && slot == 0 && own < groups);
  }
  for (int64_t row = first + slot; row < last && own < groups; fetch(row += kInFlight * kRows)) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (row + i * kRows >= last) break;
      kWrites ? columns.write(sums, rows[i], row + i * kRows) : columns.add(sums, rows[i]);
    }
  }
  if constexpr (!kWrites) {
    sums = merged_in_block(sums);
    if (slot == 0 && own < groups) parts[blockIdx.y * groups + group] = sums;
  }
}

template <class T, int V, bool kBackward>
void launch_passes(const BatchNormArgs& args, const Context& context) {
  using Columns = BatchNormColumns<T, V, kBackward>;
  // Every block of the second pass reads the sums of all parts.
  constexpr int kMostParts = 128;
  const int parts = clamped<int>(divide_up(args.rows, kInFlight * kRows), 1, kMostParts);
  auto* sums = context.workspace<typename Columns::Sums>(int64_t{parts} * (args.width / V));
  const Grid grid{divide_up(args.width / V, kLanes), kThreads, 0, parts};
  launch(batch_norm_pass<Columns, V, false>, grid, context, args, sums);
  launch(batch_norm_pass<Columns, V, true>, grid, context, args, sums);
}

}  // namespace
}  // namespace cuda

void batch_norm(const BatchNormArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  dispatch_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int V = 4;
    const bool packed = args.width % V == 0 && vector_aligned<T>(args.x) &&
                        vector_aligned<T>(args.residual) && vector_aligned<T>(args.upstream);
    const auto forward = packed ? launch_passes<T, V, false> : launch_passes<T, 1, false>;
    const auto backward = packed ? launch_passes<T, V, true> : launch_passes<T, 1, true>;
    (args.upstream ? backward : forward)(args, context);
  });
}

}  // namespace gnnlayers
