// rspmm. A lane owns four columns, and a sub-warp one feature tile across the batch. Several
// sub-warps may split a chunk of the work list among them. Chunks of a split row leave partial
// results, which a second launch of the same kernel merges in a fixed order.
#include "common/kernels.h"
#include "common/rspmm_passes.h"
#include "cuda/lanes.cuh"
#include "cuda/row_loop.cuh"
#include "cuda/tiles.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kBlockBits = 7, kBlock = 1 << kBlockBits;

struct Subwarps {
  int subwarp_bits, split_bits;  // log2 of the lanes in a sub-warp, and of those that split a chunk
  int lanes, lanes_in_row;
  const WorkItem* work;
  int items;
  bool merges;

  Grid grid() const {
    return {divide_up(int64_t{items} << (subwarp_bits + split_bits), kBlock), kBlock};
  }
  int64_t tiles() const { return divide_up(lanes, 1 << subwarp_bits); }
};

// More edges in flight cost resident warps, and were no faster.
template <class Pass>
constexpr int kEdgesInFlight = Pass::kSecondBlocks > 2 ? 1 : 2;

// As many blocks as fit a multiprocessor without spilling.
template <class Pass>
constexpr int kResident = sizeof(typename Pass::A) == 8                                  ? 5
                          : Pass::kSecondBlocks > 2                                      ? 7
                          : Pass::kSecondBlocks > 1 || sizeof(typename Pass::State) > 16 ? 8
                                                                                         : 9;

template <class A>
struct EdgeRows {
  int first = -1, second = -1;
  A weight = 1;

  __device__ void fetch(const RspmmArgs& args, int position) {
    first = __ldg(args.first.index + position), second = __ldg(args.second.index + position);
    if (args.weight) weight = __ldg(static_cast<const A*>(args.weight) + position);
  }

  __device__ void check(const RspmmArgs& args, bool exists) {
    if (!(exists & is_below(first, args.first.rows) & is_below(second, args.second.rows)))
      first = -1;
  }
};

template <class Pass, class A = typename Pass::A>
__device__ void add_edges(const RspmmArgs& args, const Pass& pass, int begin, int end, int lanes,
                          typename Pass::State& state) {
  constexpr int N = kEdgesInFlight<Pass>;
  row_loop<EdgeRows<A>, N>(args, begin, end, lanes, [&](const EdgeRows<A>& rows, Finders finders) {
    typename Pass::Edge edges[N];
    bool found[N];
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const int first = finders.get(e, rows.first), second = finders.get(e, rows.second);
      found[e] = first >= 0;
      if (found[e]) edges[e] = pass.read(args, first, second);
    }
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const A weight = args.weight ? finders.get(e, rows.weight) : 1;
      if (found[e]) pass.add(args, edges[e], weight, state);
    }
  });
}

template <class Pass, class State = typename Pass::State>
__global__ void __launch_bounds__(kBlock, lesser(kResident<Pass>, kMostResident / kBlock))
    rspmm_chunks(const __grid_constant__ RspmmArgs args, Subwarps subwarps, State* partials,
                 int first_tile) {
  const int subwarp = 1 << subwarps.subwarp_bits,
            bits = subwarps.subwarp_bits + subwarps.split_bits;
  const int item = (blockIdx.x << (kBlockBits - bits)) + (threadIdx.x >> bits);
  const WorkItem chunk = item < subwarps.items ? subwarps.work[item] : WorkItem{};
  if (bits == kBlockBits && chunk.row < 0) return;

  // A lane beyond the last one still finds edges for its sub-warp, and reads the first columns.
  const int lane =
      ((first_tile + blockIdx.y) << subwarps.subwarp_bits) + (threadIdx.x & (subwarp - 1));
  const unsigned reader = lane < subwarps.lanes ? lane : 0, batch = reader / subwarps.lanes_in_row;
  const int column = (reader - batch * subwarps.lanes_in_row) * Pass::Lane::kColumns;
  const Pass pass(args, {static_cast<int>(batch), column, args.width}, chunk.row);

  const int start = subwarps.merges ? args.csr.block_of(chunk.begin) : chunk.begin;
  const int stop = subwarps.merges ? args.csr.block_of(chunk.end - 1) + 1 : chunk.end;
  const int member = (threadIdx.x & ((1 << bits) - 1)) >> subwarps.subwarp_bits;
  const int share = (stop - start + (1 << subwarps.split_bits) - 1) >> subwarps.split_bits;
  const int begin = start + member * share, end = lesser(begin + share, stop);
  State state;
  state.clear();
  if (subwarps.merges) {
#pragma unroll(sizeof(State) > 16 ? 1 : 8)
    for (int block = begin; block < end; ++block) {
      state.merge(partials[int64_t{slot_in(block, start)} * subwarps.lanes + reader]);
    }
  } else {
    add_edges(args, pass, begin, end, subwarp, state);
  }

  if (subwarps.split_bits > 0) {
    State* states = shared_at<State>(0) + threadIdx.x;
    *states = state;
    __syncthreads();
    if (member > 0) return;
#pragma unroll 1
    for (int other = subwarp; other < 1 << bits; other += subwarp) state.merge(states[other]);
  }
  if (chunk.row < 0 || lane >= subwarps.lanes) return;
  if (chunk.slot < 0) return pass.finish(args, state, chunk.row);
  partials[int64_t{chunk.slot} * subwarps.lanes + lane] = state;
}

template <class A>
__global__ void arrange_edges(const __grid_constant__ RspmmArgs args, int32_t* rows, A* weights) {
  const int64_t position = thread_index();
  if (position < args.csr.positions) args.arrange(position, rows, weights);
}

template <class A>
RspmmArgs arrange(const RspmmArgs& args, const Context& context) {
  if (!args.weighs_edges()) return args;
  const int positions = args.csr.positions;
  A* weights = context.workspace<A>(int64_t{positions} * 2);
  auto* rows = reinterpret_cast<int32_t*>(weights + positions);
  launch(arrange_edges<A>, threads_for(positions), context, args, rows, weights);
  return args.arranged(rows, weights);
}

template <class Pass>
void launch_pass(const RspmmArgs& given, const Context& context) {
  using State = typename Pass::State;
  const RspmmArgs args = arrange<typename Pass::A>(given, context);
  const Csr& csr = args.csr;
  const int in_row = args.width / Pass::kParts / Pass::Lane::kColumns, lanes = in_row * args.batch;
  State* partials =
      csr.may_split ? context.workspace<State>(int64_t{2} * csr.blocks() * lanes) : nullptr;
  const auto run = [&](Subwarps subwarps) {
    Grid grid = subwarps.grid();
    grid.shared_bytes = subwarps.split_bits > 0 ? kBlock * sizeof(State) : 0;
    launch_tiles(rspmm_chunks<Pass>, grid, subwarps.tiles(), context, args, subwarps, partials);
  };

  // A tile is one cache line of a row, so that the tiles in flight fit L2. Long chunks are few, so
  // without splitting them many tiles would be in flight at once.
  constexpr int kInLine = 128 / (sizeof(typename Pass::T) * Pass::kCount);
  constexpr int kShare = Pass::kSecondBlocks > 2 ? 16 : 32;  // edges for each sub-warp, at least
  const int bits = subwarp_bits(clamped(lanes, kEdgesInFlight<Pass>, kInLine));
  const int length = lesser(csr.positions / csr.rows, csr.chunk());
  int split_bits = 0;
  while (bits + split_bits < kBlockBits && 2 * kShare << split_bits <= length) ++split_bits;
  run({bits, split_bits, lanes, in_row, csr.work, static_cast<int>(csr.chunks()), false});
  if (!csr.may_split) return;
  const int wide = subwarp_bits(lanes);
  run({wide, kBlockBits - wide, lanes, in_row, csr.work + csr.chunks(), csr.blocks(), true});
}

// A sub-warp owns one edge, and all of its columns.
template <class Pass>
__global__ void __launch_bounds__(kThreads)
    weigh_edges(const __grid_constant__ RspmmArgs args, int bits, int lanes_in_row) {
  const int64_t position = thread_index() >> bits;
  const int last = args.csr.positions - 1, first = threadIdx.x & ((1 << bits) - 1);
  const WeightedEdge edge(args, lesser<int64_t>(position, last));
  typename Pass::A sum = 0;
#pragma unroll 1
  for (int lane = first; edge.counts && lane < lanes_in_row * args.batch; lane += 1 << bits) {
    sum +=
        edge.gradient<Pass>(args, lane / lanes_in_row, lane % lanes_in_row * Pass::Lane::kColumns);
  }
  sum = subwarp_sum(sum, bits);
  if (first == 0 && position <= last) static_cast<typename Pass::A*>(args.out)[edge.edge] = sum;
}

// Calls body with the widest lane that the operands allow, then the combine and the aggregate.
template <class T, class Body>
void dispatch_lane(const RspmmArgs& args, Body body) {
  constexpr int kLaneBytes = 4 * sizeof(T);
  bool aligned = args.width % 4 == 0;
  for (const Operand* operand :
       {&args.first, &args.second, &args.own, &args.addend, &args.upstream}) {
    const auto address = reinterpret_cast<uintptr_t>(operand->data);
    aligned &= (address | operand->row_bytes | operand->outer_stride * sizeof(T)) % kLaneBytes == 0;
  }
  dispatch_rspmm(args, [&](auto combine, auto aggregate) {
    if constexpr (sizeof(T) < 8) {
      if (aligned) return body(Lane<T, 4 / decltype(combine)::kParts>{}, combine, aggregate);
    }
    body(Lane<T, 1>{}, combine, aggregate);
  });
}

template <class T>
void rspmm_as(const RspmmArgs& args, const Context& context) {
  dispatch_lane<T>(args, [&](auto lane, auto combine, auto aggregate) {
    using Lane = decltype(lane);
    using Combine = decltype(combine);
    using Aggregate = decltype(aggregate);
    using Backward = BackwardPass<Lane, Combine, Aggregate>;
    if (args.step == RspmmStep::kForward) {
      return launch_pass<ForwardPass<Lane, Combine, Aggregate>>(args, context);
    }
    if constexpr (std::is_same_v<Aggregate, Principal> && Lane::kColumns > 1) {
      // From about this mean degree on, few enough messages are extremes.
      constexpr int64_t kLateDegree = 24;
      using Late =
          BackwardPass<Lane, Combine, Aggregate, std::integral_constant<int, Aggregate::kExtremes>>;
      const bool late = args.csr.positions >= kLateDegree * args.second.rows;
      if (args.step == RspmmStep::kBackward && late) return launch_pass<Late>(args, context);
    }
    if (args.step == RspmmStep::kBackward) return launch_pass<Backward>(args, context);
    const int in_row = args.width / Backward::kParts / Backward::Lane::kColumns;
    const int bits = subwarp_bits(in_row * args.batch);
    launch(weigh_edges<Backward>, threads_for(int64_t{args.csr.positions} << bits), context, args,
           bits, in_row);
  });
}

}  // namespace
}  // namespace cuda

void rspmm(const RspmmArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  dispatch_dtype(args.dtype, [&](auto element) { rspmm_as<decltype(element)>(args, context); });
}

}  // namespace gnnlayers
