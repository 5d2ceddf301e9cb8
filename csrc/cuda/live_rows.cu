#undef NDEBUG
#include <cassert>

#include "common/live_rows.h"
#include "cuda/runtime.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kWarps = kThreads / kWarp, kEntries = 16, kInFlight = 8;

__global__ void copy_live_index(const __grid_constant__ LiveIndexArgs args) {
  if (thread_index() >= int64_t{args.rows} * args.width) return;
  const bool in_range = args.write(thread_index());
  assert(in_range && "an index of a captured step is out of range");
}

// A block owns one part of the rows, a warp's width of columns and kEntries rows of the table. Each
// warp sums into a table of its own, a lane for each column, so that nothing is atomic.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_into_table(const __grid_constant__ TableSumArgs args) {
  using A = Accumulator<T>;
  __shared__ A tables[kWarps][kEntries][kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, part = blockIdx.y;
  const int tiles = divide_up(args.width, kWarp), column = blockIdx.x % tiles * kWarp + lane;
  const int base = blockIdx.x / tiles * kEntries, entries = lesser(kEntries, args.entries - base);
  const bool exists = column < args.width;
  for (int entry = 0; entry < entries; ++entry) tables[warp][entry][lane] = 0;

  const int last = args.first_row(part + 1);
  for (int first = args.first_row(part) + warp; first < last; first += kWarps * kInFlight) {
    unsigned entry[kInFlight];
    A value[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = first + i * kWarps;
      entry[i] = row < last && exists ? unsigned(args.index[row]) - base : entries;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t at = int64_t{first + i * kWarps} * args.width + column;
      if (entry[i] < entries) value[i] = static_cast<A>(static_cast<const T*>(args.x)[at]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (entry[i] < entries) tables[warp][entry[i]][lane] += value[i];
    }
  }
  __syncthreads();
  for (int entry = warp; entry < entries && exists; entry += kWarps) {
    A sum = 0;
    for (int other = 0; other < kWarps; ++other) sum += tables[other][entry][lane];
    const int64_t row = int64_t{part} * args.entries + base + entry;
    static_cast<A*>(args.sums)[row * args.width + column] = sum;
  }
}

}  // namespace
}  // namespace cuda

void live_index(const LiveIndexArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  launch(copy_live_index, threads_for(int64_t{args.rows} * args.width), context, args);
}

void table_sum(const TableSumArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  const int64_t blocks = divide_up(args.width, kWarp) * divide_up(args.entries, kEntries);
  dispatch_dtype(args.dtype, [&](auto element) {
    launch(sum_into_table<decltype(element)>, {blocks, kThreads, 0, args.parts}, context, args);
  });
}

}  // namespace gnnlayers
