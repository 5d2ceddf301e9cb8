// SpGEMM. No partial product is stored, and every sum has a fixed order.
#include <cub/block/block_scan.cuh>

#include "common/kernels.h"
#include "cuda/runtime.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kSubwarp = 8;  // lanes that read one row of b together

// A block owns a row of c, and marks its columns in a bitmap, one window of them at a time. A
// thread then reads 2^word_bits words back; its summary word says which of those are not empty.
constexpr int kMostWordBits = 5;

__global__ void __launch_bounds__(kThreads)
    find_pattern(const __grid_constant__ PatternArgs args, int word_bits) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ unsigned summaries[kThreads];
  __shared__ int next_window;
  extern __shared__ unsigned words[];  // with a gap after every thread's, against bank conflicts
  const auto [a, b, c, width] = args;
  const int pitch = (1 << word_bits) + 1, window = kThreads * 32 << word_bits;
  for (int i = threadIdx.x; i < kThreads * pitch; i += kThreads) words[i] = 0;
  summaries[threadIdx.x] = 0;
  unsigned* mine = words + threadIdx.x * pitch;

  for (int64_t row = blockIdx.x; row < a.height; row += gridDim.x) {
    int found = 0;
    for (int low = 0; low < width && a.rowptr[row] < a.rowptr[row + 1];) {
      __syncthreads();
      if (threadIdx.x == 0) next_window = width;
      __syncthreads();
      for (int e = a.rowptr[row] + threadIdx.x / kSubwarp; e < a.rowptr[row + 1];
           e += kThreads / kSubwarp) {
        int begin = b.rowptr[a.columns[e]], end = b.rowptr[a.columns[e] + 1];
        if (low > 0) begin = find_column(b.columns, begin, end, low);
        if (width - low > window) {
          const int stop = find_column(b.columns, begin, end, low + window);
          if (stop < end) atomicMin(&next_window, b.columns[stop]);
          end = stop;
        }
#pragma unroll 4
        for (int f = begin + threadIdx.x % kSubwarp; f < end; f += kSubwarp) {
          const int bit = b.columns[f] - low, owner = bit / 32 >> word_bits;
          const int word = bit / 32 - (owner << word_bits);
          if (atomicOr(&words[owner * pitch + word], 1u << bit % 32) == 0) {
            atomicOr(&summaries[owner], 1u << word);
          }
        }
      }
      __syncthreads();

      int count = 0, before, total;
      for (unsigned used = summaries[threadIdx.x]; used; used &= used - 1) {
        count += __popc(mine[__ffs(used) - 1]);
      }
      Scan(scan).ExclusiveSum(count, before, total);
      int at = c.columns ? c.rowptr[row] + found + before : 0;
      for (unsigned used = summaries[threadIdx.x]; used; used &= used - 1) {
        const int word = __ffs(used) - 1, first = low + ((threadIdx.x << word_bits) + word) * 32;
        for (unsigned bits = mine[word]; bits && c.columns; bits &= bits - 1) {
          c.columns[at++] = first + __ffs(bits) - 1;
        }
        mine[word] = 0;
      }
      summaries[threadIdx.x] = 0;
      found += total;
      low = next_window;
    }
    if (!c.columns) {
      if (threadIdx.x == 0) c.rowptr[row + 1] = found;
    } else {
      for (int i = threadIdx.x; i < found; i += kThreads) c.rows[c.rowptr[row] + i] = row;
    }
  }
}

// A warp owns a chunk of a row of c, whose columns and sums it keeps in shared memory. It adds one
// row of b at a time, so no two lanes meet in a sum.
template <class T>
__global__ void __launch_bounds__(kThreads)
    multiply_chunks(const __grid_constant__ SpgemmArgs args) {
  using A = Accumulator<T>;
  __shared__ int32_t all_columns[kThreads / kWarp][kChunk];
  __shared__ A all_sums[kThreads / kWarp][kChunk];
  const SparseMatrix &a = args.a, &b = args.b, &c = args.c;
  if (thread_index() / kWarp >= args.csr.chunks()) return;
  const WorkItem chunk = args.csr.work[thread_index() / kWarp];
  const int lane = threadIdx.x % kWarp, length = chunk.end - chunk.begin;
  if (length == 0) return;
  int32_t* columns = all_columns[threadIdx.x / kWarp];
  A* sums = all_sums[threadIdx.x / kWarp];
  for (int i = lane; i < length; i += kWarp) columns[i] = c.columns[chunk.begin + i], sums[i] = 0;
  __syncwarp();

  const int last = a.rowptr[chunk.row + 1];
  for (int first = a.rowptr[chunk.row]; first < last; first += kWarp) {
    int begin = 0, end = 0;
    A value = 0;
    if (const int e = first + lane; e < last) {
      begin = b.rowptr[a.columns[e]], end = b.rowptr[a.columns[e] + 1];
      value = static_cast<A>(static_cast<const T*>(a.values)[e]);
      if (chunk.slot >= 0) {
        begin = find_column(b.columns, begin, end, columns[0]);
        end = find_column(b.columns, begin, end, columns[length - 1] + 1);
      }
    }
    for (unsigned left = __ballot_sync(kAllLanes, begin < end); left; left &= left - 1) {
      const int finder = __ffs(left) - 1, stop = __shfl_sync(kAllLanes, end, finder);
      const A factor = __shfl_sync(kAllLanes, value, finder);
      for (int f = __shfl_sync(kAllLanes, begin, finder) + lane; f < stop; f += kWarp) {
        sums[first_position(columns, length, b.columns[f])] +=
            factor * static_cast<A>(static_cast<const T*>(b.values)[f]);
      }
      __syncwarp();
    }
  }
  for (int i = lane; i < length; i += kWarp) {
    static_cast<T*>(c.values)[chunk.begin + i] = static_cast<T>(sums[i]);
  }
}

// A sub-warp owns an entry of the unknown factor, and looks up what each of its partners made in c.
template <class T>
__global__ void __launch_bounds__(kThreads)
    differentiate_entries(const __grid_constant__ SpgemmArgs args) {
  using A = Accumulator<T>;
  const bool by_a = args.unknown == Unknown::kA;
  const SparseMatrix &own = by_a ? args.a : args.b, &other = by_a ? args.b : args.a, &c = args.c;
  const int64_t entry = thread_index() / kSubwarp;
  A sum = 0;
  if (entry < own.entries) {
    const int32_t* partners =
        by_a ? other.rowptr + own.columns[entry] : args.csr.rowptr + own.rows[entry];
    for (int p = partners[0] + threadIdx.x % kSubwarp; p < partners[1]; p += kSubwarp) {
      const int partner = by_a ? p : args.perm[p];
      const int i = args.a.rows[by_a ? entry : partner], j = args.b.columns[by_a ? partner : entry];
      const int made = find_column(c.columns, c.rowptr[i], c.rowptr[i + 1], j);
      sum += static_cast<A>(static_cast<const T*>(other.values)[partner]) *
             static_cast<A>(static_cast<const T*>(c.values)[made]);
    }
  }
  for (int gap = kSubwarp / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(kAllLanes, sum, gap);
  if (entry < own.entries && threadIdx.x % kSubwarp == 0) {
    static_cast<T*>(own.values)[entry] = static_cast<T>(sum);
  }
}

}  // namespace
}  // namespace cuda

void spgemm_pattern(const PatternArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  int word_bits = 0;
  while (word_bits < kMostWordBits && kThreads * 32 << word_bits < args.width) ++word_bits;
  // Enough blocks to even out the rows, and few enough that each clears its bitmap for many.
  const int blocks = lesser(args.a.height, 1 << 13);
  const int bytes = kThreads * ((1 << word_bits) + 1) * sizeof(unsigned);
  launch(find_pattern, {blocks, kThreads, bytes}, context, args, word_bits);
}

void spgemm(const SpgemmArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  dispatch_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    if (args.unknown == Unknown::kC) {
      launch(multiply_chunks<T>, threads_for(args.csr.chunks() * kWarp), context, args);
    } else {
      const int64_t entries = (args.unknown == Unknown::kA ? args.a : args.b).entries;
      launch(differentiate_entries<T>, threads_for(entries * kSubwarp), context, args);
    }
  });
}

}  // namespace gnnlayers
