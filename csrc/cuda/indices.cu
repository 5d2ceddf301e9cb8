// Checksums, and sorting keys of any size with CUB.
#include <cub/device/device_radix_sort.cuh>

#include "common/kernels.h"
#include "cuda/runtime.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kEach = 8;  // elements that a thread has in flight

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
                                          static_cast<Key*>(args.sorted), positions, args.perm,
                                          args.count, 0, args.bits, stream_of(context)));
  };
  run(nullptr);
  run(context.allocate(bytes));
}

}  // namespace
}  // namespace cuda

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

void sort(const SortArgs& args, const Context& context) {
  cuda::enter(context);
  if (args.count == 0) return;
  args.wide ? cuda::sort_keys<int64_t>(args, context) : cuda::sort_keys<int32_t>(args, context);
}

}  // namespace gnnlayers
