// Small jobs on index vectors: copying, checksums, adding loops, and sorting keys of any size with
// CUB.
#include <cub/device/device_radix_sort.cuh>

#include "common/kernels.h"
#include "cuda/runtime.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kEach = 8;  // elements that a thread has in flight

// Layer y of the grid copies one index.
__global__ void __launch_bounds__(kThreads)
    copy_rows(const __grid_constant__ CopyArgs args, unsigned* ends) {
  const CopiedIndex& index = args.indices[blockIdx.y];
  const int64_t first = int64_t{blockIdx.x} * kEach * kThreads + threadIdx.x;
  int64_t values[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    values[i] = index[lesser<int64_t>(first + i * kThreads, args.length - 1)];
  unsigned end = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (first + i * kThreads < args.length) index.copy[first + i * kThreads] = values[i];
    end = greater(end, end_of(values[i]));
  }
  end = __reduce_max_sync(kAllLanes, end);
  // Few warps raise the maximum, and looking first spares the others an atomic on one address.
  if (threadIdx.x % kWarp == 0 && end > __ldcg(ends + blockIdx.y))
    atomicMax(ends + blockIdx.y, end);
}

template <class Word>
__global__ void __launch_bounds__(kThreads)
    sum_mixed(const Word* data, int64_t words, unsigned long long* total) {
  const int64_t first = int64_t{blockIdx.x} * kEach * kThreads + threadIdx.x;
  unsigned long long sum = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int64_t at = first + i * kThreads;
    if (at < words) sum += mix(data[at], at);
  }
  for (int lanes = kWarp / 2; lanes; lanes /= 2) sum += __shfl_down_sync(kAllLanes, sum, lanes);
  if (threadIdx.x % kWarp == 0) atomicAdd(total, sum);  // integers add alike in any order
}

__global__ void write_looped(const __grid_constant__ LoopArgs args) {
  if (thread_index() < args.count) args.write(thread_index());
}

__global__ void count_up(int32_t* out, int count) {
  if (thread_index() < count) out[thread_index()] = thread_index();
}

template <class Key>
void sort_keys(const SortArgs& args, const Context& context) {
  int32_t* positions = context.workspace<int32_t>(args.count);
  launch(count_up, threads_for(args.count), context, positions, args.count);
  size_t bytes = 0;
  const auto run = [&](void* workspace) {
    check(cub::DeviceRadixSort::SortPairs(workspace, bytes, static_cast<const Key*>(args.keys),
                                          static_cast<Key*>(args.sorted), positions, args.order,
                                          args.count, 0, args.bits, stream_of(context)));
  };
  run(nullptr);
  run(context.allocate(bytes));
}

}  // namespace
}  // namespace cuda

void copy_indices(const CopyArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  unsigned* ends = context.workspace<unsigned>(args.count);
  const size_t bytes = args.count * sizeof *ends;
  check(cudaMemsetAsync(ends, 0, bytes, stream_of(context)));
  launch(copy_rows, {divide_up(args.length, kEach * kThreads), kThreads, 0, args.count}, context,
         args, ends);
  read_back(args.ends, ends, bytes, context);
}

void checksum(const ChecksumArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  auto* total = context.workspace<unsigned long long>(1);
  check(cudaMemsetAsync(total, 0, sizeof *total, stream_of(context)));
  const auto sum = [&](auto word) {
    using Word = decltype(word);
    const int64_t words = args.bytes / sizeof(Word);
    launch(sum_mixed<Word>, {divide_up(words, kEach * kThreads)}, context,
           static_cast<const Word*>(args.data), words, total);
  };
  (reinterpret_cast<uintptr_t>(args.data) | args.bytes) % 8 ? sum(uint8_t{}) : sum(uint64_t{});
  read_back(args.result, total, sizeof *total, context);
}

void add_loops(const LoopArgs& args, const Context& context) {
  cuda::enter(context);
  cuda::launch(cuda::write_looped, cuda::threads_for(args.count), context, args);
}

void sort(const SortArgs& args, const Context& context) {
  cuda::enter(context);
  if (args.count == 0) return;
  args.wide ? cuda::sort_keys<int64_t>(args, context) : cuda::sort_keys<int32_t>(args, context);
}

}  // namespace gnnlayers
