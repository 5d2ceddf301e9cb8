// The group kernel: a radix sort, the offsets and the work list, for one side of the edges in each
// layer of the grid. It is a single cooperative launch, since on a small graph the host's time for
// CUB's dozens of calls is many times the GPU's. Nothing here syncs.
#include "common/kernels.h"
#include "cuda/radix_pass.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kBlock = RadixPass::kBlock, kRankBits = 8;
constexpr WorkItem kUnused{-1, 0, 0, -1};

struct Plan {
  int passes;
  int digit_bits[kMostSides];
  int32_t* counters[kMostSides];
  int32_t* spare[kMostSides];  // the keys, the order and the other index between two passes
};

// The arrays that a pass reads or writes.
struct Sorted {
  int32_t *keys, *order, *other;
};

__device__ void sort_side(const GroupSide& side, const Plan& plan, RadixPass::Shared& shared) {
  const int count = side.grouping.positions, bits = plan.digit_bits[blockIdx.y];
  const auto written_by = [&](int pass) {
    if (pass < 0) return Sorted{side.index, nullptr, side.other};
    if ((plan.passes - pass) % 2) return Sorted{side.keys, side.order, side.sorted_other};
    int32_t* spare = plan.spare[blockIdx.y];
    return Sorted{spare, spare + count, side.other ? spare + 2 * int64_t{count} : nullptr};
  };
#pragma unroll 1
  for (int turn = 0; turn < plan.passes; ++turn) {
    const Sorted from = written_by(turn - 1), to = written_by(turn);
    const auto key_of = [&](int i) { return from.keys[i]; };
    const auto store = [&](int i, int key, RadixPass::Values values) {
      to.keys[i] = key, to.order[i] = values.at[0];
      if (side.other) to.other[i] = values.at[1];
    };
    RadixPass(shared, plan.counters[blockIdx.y], count, turn * bits, bits)
        .run(key_of, {{from.order, from.other}}, store);
  }
}

// As `first_position`, with several searches in flight.
__device__ void find_offsets(const int32_t* keys, const Grouping& grouping) {
  constexpr int kSearches = 4;
  const unsigned count = grouping.positions, threads = gridDim.x * kBlock;
  for (unsigned first = blockIdx.x * kBlock + threadIdx.x; first <= grouping.groups;
       first += kSearches * threads) {
    unsigned low[kSearches] = {};
    for (unsigned step = count ? 1u << (31 - __clz(count)) : 0; step; step /= 2) {
#pragma unroll
      for (int i = 0; i < kSearches; ++i) {
        const unsigned key = keys[lesser(low[i] + step, count) - 1];
        if (low[i] + step <= count && key < first + i * threads) low[i] += step;
      }
    }
#pragma unroll
    for (int i = 0; i < kSearches; ++i) {
      if (first + i * threads <= grouping.groups) grouping.offsets[first + i * threads] = low[i];
    }
  }
}

// The items of the work list, before they are sorted: each group's first chunk, and then for each
// block of positions the later chunk that begins at its start.
struct Chunks {
  const int32_t* keys;
  const Grouping& grouping;

  __device__ WorkItem split_group_at(int position) const {
    const int group = guarded_row(keys, position, grouping.groups);
    if (group < 0) return kUnused;
    const WorkItem whole{group, grouping.offsets[group], grouping.offsets[group + 1], -1};
    return whole.end - whole.begin > kChunk ? whole : WorkItem(kUnused);
  }

  // A split group has at most one chunk that begins inside a block and one at its start, and no
  // other split group does, which names their slots.
  __device__ WorkItem operator[](int item) const {
    if (item < grouping.groups) {
      const int begin = grouping.offsets[item], end = grouping.offsets[item + 1];
      if (end - begin <= kChunk) return {item, begin, end, -1};
      return {item, begin, (begin / kChunk + 1) * kChunk, begin / kChunk * 2 + 1};
    }
    const int block = item - grouping.groups, start = block * kChunk;
    const WorkItem whole = split_group_at(start);
    if (whole.group < 0 || whole.begin >= start) return kUnused;
    return {whole.group, start, lesser(whole.end, start + kChunk), 2 * block};
  }

  // Chunks that run side by side should be about equally long, and long ones should start first.
  // Short ones are only sorted within windows, since their indices and results then share cache
  // lines.
  __device__ int rank_of(int item) const {
    constexpr int kStep = 4, kShort = 32, kLeastWindow = 2048;
    constexpr int kLongRanks = (kChunk - kShort) / kStep, kShortRanks = kShort / kStep;
    constexpr int kWindows = ((1 << kRankBits) - kLongRanks) / kShortRanks;
    const WorkItem chunk = (*this)[item];
    const int length = chunk.end - chunk.begin;
    if (length > kShort) return (kChunk - length) / kStep;
    const int window = item / greater<int>(divide_up(grouping.chunks(), kWindows), kLeastWindow);
    return kLongRanks + window * kShortRanks + (kShort - greater(length, 1)) / kStep;
  }
};

__device__ void list_work(Chunks chunks, int32_t* counters, RadixPass::Shared& shared) {
  const Grouping& grouping = chunks.grouping;
  for (int block = blockIdx.x * kBlock + threadIdx.x; block < grouping.blocks();
       block += gridDim.x * kBlock) {
    const int start = block * kChunk;
    const WorkItem last = chunks.split_group_at(lesser(start + kChunk, grouping.positions) - 1);
    grouping.work[grouping.chunks() + block] = last.begin >= start ? last : WorkItem(kUnused);
  }
  const auto store = [&](int at, int, RadixPass::Values items) {
    grouping.work[at] = chunks[items.at[0]];
  };
  RadixPass(shared, counters, grouping.chunks(), 0, kRankBits)
      .run([&](int item) { return chunks.rank_of(item); }, {}, store);
}

__global__ void __launch_bounds__(kBlock, 2)
    group_sides(const __grid_constant__ GroupArgs args, const __grid_constant__ Plan plan) {
  auto& shared = *shared_at<RadixPass::Shared>(0);
  const GroupSide& side = args.sides[blockIdx.y];
  sort_side(side, plan, shared);
  const int32_t* keys = plan.passes ? side.keys : side.index;
  find_offsets(keys, side.grouping);
  cooperative_groups::this_grid().sync();
  list_work({keys, side.grouping}, plan.counters[blockIdx.y], shared);
}

}  // namespace
}  // namespace cuda

void group(const GroupArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  constexpr int kLeastBlocks = (1 << RadixPass::kMostBits) / RadixPass::kWarps;
  constexpr int kBytes = sizeof(RadixPass::Shared), kFew = 1 << 19;
  // More digits leave shorter runs to write, which costs more than a pass unless positions are few.
  const int positions = args.sides[0].grouping.positions;
  const int most_bits = RadixPass::kMostBits - (positions > kFew);

  Plan plan{};
  int64_t items = positions;
  for (int i = 0; i < args.count; ++i) {
    const GroupSide& side = args.sides[i];
    items = greater(items, side.grouping.chunks());
    if (side.order) plan.passes = greater<int>(plan.passes, divide_up(side.bits(), most_bits));
  }
  const int room = resident_blocks<group_sides>(kBlock, kBytes, context.device) / args.count;
  const int blocks =
      lesser<int>(greater<int>(divide_up(items, RadixPass::kTile), kLeastBlocks), room);

  const int64_t counters = RadixPass::counters(blocks);
  const int64_t size =
      counters + (plan.passes > 1) * (args.sides[0].other ? 3 : 2) * int64_t{positions};
  int32_t* workspace = context.workspace<int32_t>(args.count * size);
  for (int i = 0; i < args.count; ++i) {
    plan.digit_bits[i] = divide_up(args.sides[i].bits(), greater(plan.passes, 1));
    plan.counters[i] = workspace + i * size, plan.spare[i] = plan.counters[i] + counters;
  }
  void* arguments[] = {const_cast<GroupArgs*>(&args), &plan};
  // The caller's context may own only some of the device's processors.
  for (int launched = blocks;; launched /= 2) {
    const cudaError_t status = cudaLaunchCooperativeKernel(
        group_sides, dim3(launched, args.count), kBlock, arguments, kBytes, stream_of(context));
    if (status != cudaErrorCooperativeLaunchTooLarge || launched == 1) return check(status);
    cudaGetLastError();
  }
}

}  // namespace gnnlayers
