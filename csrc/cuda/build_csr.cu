// build_csr and join_edges. One launch copies the edges. A second makes a radix sort, the row
// pointers and the work list, for one index in each layer of the grid. It is cooperative, since on
// a small graph the host's time for CUB's dozens of calls is many times the GPU's. Nothing here
// syncs.
#include "common/kernels.h"
#include "cuda/device.h"
#include "cuda/radix_pass.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

using WidePass = RadixPass<8>;
using NarrowPass = RadixPass<7>;
static_assert(sizeof(NarrowPass::Shared) <= 64 << 10, "which is all that Turing has");

constexpr int kBlock = WidePass::kBlock, kRankBits = 8;

// The whole block has to take part.
__device__ void report(bool in_range, Report* reports, int64_t ticket) {
  if (__syncthreads_or(!in_range) && threadIdx.x == 0 && reports)
    reports[ticket % kReports].out_of_range = ticket;
}

__global__ void copy_edges(const __grid_constant__ EdgeCopy copy, Report* reports, int64_t ticket) {
  report(thread_index() >= copy.written || copy.write(thread_index()), reports, ticket);
}

__global__ void move_edges(const __grid_constant__ JoinEdgesArgs args, int64_t ticket) {
  const int64_t edge = thread_index();
  report(edge >= args.edges || args.write(edge, args.block_of(edge)), args.reports, ticket);
}

struct Plan {
  int passes;
  int digit_bits[kMostSorts];
  int32_t* counters[kMostSorts];
  int32_t* any_split;  // a flag for each sort
  int64_t ticket;
  int32_t* spare[kMostSorts];  // the keys, the order and the other index between two passes
};

// The arrays that a pass reads or writes.
struct Sorted {
  int32_t *keys, *perm, *other;
};

template <class Pass>
__device__ void sort_by_radix(const IndexSort& job, const Plan& plan,
                              typename Pass::Shared& shared) {
  const int count = job.csr.positions, bits = plan.digit_bits[blockIdx.y];
  const auto written_by = [&](int pass) {
    if (pass < 0) return Sorted{job.index, nullptr, job.other};
    if ((plan.passes - pass) % 2) return Sorted{job.keys, job.perm, job.col};
    int32_t* spare = plan.spare[blockIdx.y];
    return Sorted{spare, spare + count, job.other ? spare + 2 * int64_t{count} : nullptr};
  };
#pragma unroll 1
  for (int turn = 0; turn < plan.passes; ++turn) {
    const Sorted from = written_by(turn - 1), to = written_by(turn);
    const auto key_of = [&](int i) { return from.keys[i]; };
    const auto store = [&](int i, int key, typename Pass::Values values) {
      to.keys[i] = key, to.perm[i] = values.at[0];
      if (job.other) to.other[i] = values.at[1];
    };
    Pass(shared, plan.counters[blockIdx.y], count, turn * bits, bits)
        .run(key_of, {{from.perm, from.other}}, store);
  }
}

// As `first_position`, with several searches in flight.
__device__ void find_rowptr(const int32_t* keys, const Csr& csr) {
  constexpr int kSearches = 4;
  const unsigned count = csr.positions, threads = gridDim.x * kBlock;
  for (unsigned first = blockIdx.x * kBlock + threadIdx.x; first <= csr.rows;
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
      if (first + i * threads <= csr.rows) csr.rowptr[first + i * threads] = low[i];
    }
  }
}

// The items of the work list, before they are sorted: each row's first chunk, and then for each
// block of positions the later chunk that begins at its start.
struct Chunks {
  const int32_t* keys;
  const Csr& csr;

  __device__ WorkItem split_row_at(int position) const {
    const int row = guarded_row(keys, position, csr.rows);
    if (row < 0) return WorkItem{};
    const WorkItem whole{row, csr.rowptr[row], csr.rowptr[row + 1], -1};
    return whole.end - whole.begin > csr.chunk() ? whole : WorkItem{};
  }

  // A split row has at most one chunk that begins inside a block and one at its start, and no
  // other split row does, which names their slots.
  __device__ WorkItem operator[](int item) const {
    if (item < csr.rows) {
      const int begin = csr.rowptr[item], end = csr.rowptr[item + 1];
      if (end - begin <= csr.chunk()) return {item, begin, end, -1};
      const int block = csr.block_of(begin);
      return {item, begin, (block + 1) * csr.chunk(), 2 * block + 1};
    }
    const int block = item - csr.rows, start = block * csr.chunk();
    const WorkItem whole = split_row_at(start);
    if (whole.row < 0 || whole.begin >= start) return WorkItem{};
    return {whole.row, start, lesser(whole.end, start + csr.chunk()), 2 * block};
  }

  // Chunks that run job by job should be about equally long, and long ones should start first.
  // Short ones are only sorted within windows, since their indices and results then share cache
  // lines.
  __device__ int rank_of(int item) const {
    constexpr int kStep = 4, kShort = 32, kLeastWindow = 2048;
    constexpr int kLongRanks = (kChunk - kShort) / kStep, kShortRanks = kShort / kStep;
    constexpr int kWindows = ((1 << kRankBits) - kLongRanks) / kShortRanks;
    const WorkItem chunk = (*this)[item];
    const int length = chunk.end - chunk.begin;
    if (length > kShort) return (kChunk - length) / kStep;
    const int window = item / greater<int>(divide_up(csr.chunks(), kWindows), kLeastWindow);
    return kLongRanks + window * kShortRanks + (kShort - greater(length, 1)) / kStep;
  }
};

template <class Pass>
__device__ void list_work(Chunks chunks, int32_t* counters, int32_t* any_split,
                          typename Pass::Shared& shared) {
  const Csr& csr = chunks.csr;
  for (int block = blockIdx.x * kBlock + threadIdx.x; block < csr.blocks();
       block += gridDim.x * kBlock) {
    const int start = block * csr.chunk();
    const WorkItem last = chunks.split_row_at(lesser(start + csr.chunk(), csr.positions) - 1);
    csr.work[csr.chunks() + block] = last.begin >= start ? last : WorkItem{};
    if (last.row >= 0) *any_split = 1;
  }
  const auto store = [&](int at, int, typename Pass::Values items) {
    csr.work[at] = chunks[items.at[0]];
  };
  Pass(shared, counters, csr.chunks(), 0, kRankBits)
      .run([&](int item) { return chunks.rank_of(item); }, {}, store);
}

template <class Pass>
__global__ void __launch_bounds__(kBlock, 2)
    sort_indices(const __grid_constant__ BuildCsrArgs args, const __grid_constant__ Plan plan) {
  auto& shared = *shared_at<typename Pass::Shared>(0);
  const IndexSort& job = args.sorts[blockIdx.y];
  const bool leads = blockIdx.x == 0 && threadIdx.x == 0;
  int32_t* any_split = plan.any_split + blockIdx.y;
  if (leads) *any_split = 0;
  sort_by_radix<Pass>(job, plan, shared);
  const int32_t* keys = plan.passes ? job.keys : job.index;
  find_rowptr(keys, job.csr);
  cooperative_groups::this_grid().sync();
  list_work<Pass>({keys, job.csr}, plan.counters[blockIdx.y], any_split, shared);
  const int64_t ticket = plan.ticket + blockIdx.y;
  if (leads && args.reports && !__ldcg(any_split)) args.reports[ticket % kReports].unsplit = ticket;
}

template <class Pass>
void launch_sorts(const BuildCsrArgs& args, int64_t ticket, const Context& context) {
  constexpr int kLeastBlocks = (1 << Pass::kMostBits) / Pass::kWarps;
  constexpr int kBytes = sizeof(typename Pass::Shared), kFew = 1 << 19;
  // More digits leave shorter runs to write, which costs more than a pass unless positions are few.
  const int positions = args.sorts[0].csr.positions;
  const int most_bits = Pass::kMostBits - (positions > kFew);

  Plan plan{};
  int64_t items = positions;
  for (int i = 0; i < args.count; ++i) {
    const IndexSort& job = args.sorts[i];
    items = greater(items, job.csr.chunks());
    if (job.perm) plan.passes = greater<int>(plan.passes, divide_up(job.bits(), most_bits));
  }
  const int room = resident_blocks<sort_indices<Pass>>(kBlock, kBytes, context.device) / args.count;
  const int blocks = lesser<int>(greater<int>(divide_up(items, Pass::kTile), kLeastBlocks), room);

  const int64_t counters = Pass::counters(blocks);
  const int64_t size =
      counters + (plan.passes > 1) * (args.sorts[0].other ? 3 : 2) * int64_t{positions};
  int32_t* workspace = context.workspace<int32_t>(args.count * (size + 1));
  plan.any_split = workspace + args.count * size, plan.ticket = ticket;
  for (int i = 0; i < args.count; ++i) {
    plan.digit_bits[i] = divide_up(args.sorts[i].bits(), greater(plan.passes, 1));
    plan.counters[i] = workspace + i * size, plan.spare[i] = plan.counters[i] + counters;
  }
  void* arguments[] = {const_cast<BuildCsrArgs*>(&args), &plan};
  // The caller's context may own only some of the device's processors.
  for (int launched = blocks;; launched /= 2) {
    const cudaError_t status = cudaLaunchCooperativeKernel(
        reinterpret_cast<const void*>(sort_indices<Pass>), dim3(launched, args.count), kBlock,
        arguments, kBytes, stream_of(context));
    if (status != cudaErrorCooperativeLaunchTooLarge || launched == 1) return check(status);
    cudaGetLastError();
  }
}

}  // namespace
}  // namespace cuda

void build_csr(const BuildCsrArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  const int64_t ticket = *args.ticket = args.reports ? new_ticket(args.reports) : 0;
  const bool checks = args.reports && args.copy.indices[0].checked;
  launch(copy_edges, threads_for(args.copy.written), context, args.copy,
         checks ? args.reports : nullptr, ticket);
  if (checks) record_check(ticket, context);
  if (args.count == 0) return;

  const bool has_room = sizeof(WidePass::Shared) <= traits_of(context.device).shared_bytes;
  (has_room ? launch_sorts<WidePass> : launch_sorts<NarrowPass>)(args, ticket, context);
}

void join_edges(const JoinEdgesArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  const int64_t ticket = *args.ticket = args.reports ? new_ticket(args.reports) : 0;
  launch(move_edges, threads_for(args.edges), context, args, ticket);
  if (args.reports) record_check(ticket, context);
}

}  // namespace gnnlayers
