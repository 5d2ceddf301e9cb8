// The relate kernel. A lane owns four columns, and a team one slab of lanes across the batch. Each
// lane of a team finds the rows of one edge, and the team then reads those edges a few at a time.
// A crew of teams shares one chunk of the work list. Chunks of a split group leave partial results,
// which a second launch of the same kernel merges in a fixed order.
#include "common/kernels.h"
#include "common/relate_passes.h"
#include "cuda/lanes.cuh"
#include "cuda/slabs.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kBlockBits = 7, kBlock = 1 << kBlockBits;

struct Crews {
  int team_bits, crew_bits;  // log2 of the lanes in a team, and of the teams in a crew
  int lanes, lanes_in_row;
  const WorkItem* work;
  int items;
  bool merges;

  Grid grid() const {
    return {divide_up(int64_t{items} << (team_bits + crew_bits), kBlock), kBlock};
  }
  int64_t slabs() const { return divide_up(lanes, 1 << team_bits); }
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

template <class Pass>
__device__ void add_edges(const RelateArgs& args, const Pass& pass, int begin, int end, int team,
                          typename Pass::State& state) {
  using A = typename Pass::A;
  constexpr int N = kEdgesInFlight<Pass>;
  const A* weights = static_cast<const A*>(args.weight);
  int position = begin + (threadIdx.x & (team - 1)), next_first = -1, next_second = -1;
  A next_weight = 1;
  const auto fetch = [&] {
    next_first = -1;
    if (position >= end) return;
    next_first = __ldg(args.first.index + position);
    next_second = __ldg(args.second.index + position);
    if (weights) next_weight = __ldg(weights + position);
  };

  fetch();
#pragma unroll 1
  for (int left = __reduce_max_sync(kAllLanes, end - begin); left > 0; left -= team) {
    const bool counts =
        (static_cast<unsigned>(next_first) < static_cast<unsigned>(args.first.rows)) &
        (static_cast<unsigned>(next_second) < static_cast<unsigned>(args.second.rows));
    const int first = counts ? next_first : -1, second = next_second;
    const A weight = next_weight;
    position += team;
    fetch();
#pragma unroll 1
    for (int finder = 0; finder < lesser(team, left); finder += N) {
      typename Pass::Edge edges[N];
      bool found[N];
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const int a = __shfl_sync(kAllLanes, first, finder + e, team);
        const int b = __shfl_sync(kAllLanes, second, finder + e, team);
        found[e] = a >= 0;
        if (found[e]) edges[e] = pass.read(args, a, b);
      }
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const A mine = weights ? __shfl_sync(kAllLanes, weight, finder + e, team) : 1;
        if (found[e]) pass.add(args, edges[e], mine, state);
      }
    }
  }
}

template <class Pass, class State = typename Pass::State>
__global__ void __launch_bounds__(kBlock, kResident<Pass>)
    relate_chunks(const __grid_constant__ RelateArgs args, Crews crews, State* partials,
                  int first_slab) {
  const int team = 1 << crews.team_bits, bits = crews.team_bits + crews.crew_bits;
  const int item = (blockIdx.x << (kBlockBits - bits)) + (threadIdx.x >> bits);
  const WorkItem chunk = item < crews.items ? crews.work[item] : WorkItem{-1, 0, 0, -1};
  if (bits == kBlockBits && chunk.group < 0) return;

  // A lane beyond the last one still finds edges for its team, and reads the first columns.
  const int lane = ((first_slab + blockIdx.y) << crews.team_bits) + (threadIdx.x & (team - 1));
  const unsigned reader = lane < crews.lanes ? lane : 0, batch = reader / crews.lanes_in_row;
  const int column = (reader - batch * crews.lanes_in_row) * Pass::Lane::kColumns;
  const Pass pass(args, {static_cast<int>(batch), column, args.width}, chunk.group);

  const int start = crews.merges ? chunk.begin / kChunk : chunk.begin;
  const int stop = crews.merges ? (chunk.end - 1) / kChunk + 1 : chunk.end;
  const int member = (threadIdx.x & ((1 << bits) - 1)) >> crews.team_bits;
  const int share = (stop - start + (1 << crews.crew_bits) - 1) >> crews.crew_bits;
  const int begin = start + member * share, end = lesser(begin + share, stop);
  State state;
  state.clear();
  if (crews.merges) {
#pragma unroll(sizeof(State) > 16 ? 1 : 8)
    for (int block = begin; block < end; ++block) {
      state.merge(partials[int64_t{2 * block + (block == start)} * crews.lanes + reader]);
    }
  } else {
    add_edges(args, pass, begin, end, team, state);
  }

  if (crews.crew_bits > 0) {
    State* states = shared_at<State>(0) + threadIdx.x;
    *states = state;
    __syncthreads();
    if (member > 0) return;
#pragma unroll 1
    for (int other = team; other < 1 << bits; other += team) state.merge(states[other]);
  }
  if (chunk.group < 0 || lane >= crews.lanes) return;
  if (chunk.slot < 0) return pass.finish(args, state, chunk.group);
  partials[int64_t{chunk.slot} * crews.lanes + lane] = state;
}

template <class A>
__global__ void arrange_edges(const __grid_constant__ RelateArgs args, int32_t* rows, A* weights) {
  const int64_t position = thread_index();
  if (position < args.grouping.positions) args.arrange(position, rows, weights);
}

template <class A>
RelateArgs arrange(const RelateArgs& args, const Context& context) {
  if (!args.weighs_edges()) return args;
  const int positions = args.grouping.positions;
  A* weights = context.workspace<A>(int64_t{positions} * 2);
  auto* rows = reinterpret_cast<int32_t*>(weights + positions);
  launch(arrange_edges<A>, threads_for(positions), context, args, rows, weights);
  return args.arranged(rows, weights);
}

template <class Pass>
void launch_pass(const RelateArgs& given, const Context& context) {
  using State = typename Pass::State;
  const RelateArgs args = arrange<typename Pass::A>(given, context);
  const Grouping& grouping = args.grouping;
  const int in_row = args.width / Pass::kParts / Pass::Lane::kColumns, lanes = in_row * args.batch;
  const bool may_split = grouping.positions > kChunk;
  State* partials =
      may_split ? context.workspace<State>(int64_t{2} * grouping.blocks() * lanes) : nullptr;
  const auto run = [&](Crews crews) {
    Grid grid = crews.grid();
    grid.shared_bytes = crews.crew_bits > 0 ? kBlock * sizeof(State) : 0;
    launch_slabs(relate_chunks<Pass>, grid, crews.slabs(), context, args, crews, partials);
  };

  // A slab is one cache line of a row, so that the slabs in flight fit L2. Long chunks are few, so
  // without crews many slabs would be in flight at once.
  constexpr int kInLine = 128 / (sizeof(typename Pass::T) * Pass::kCount);
  constexpr int kShare = Pass::kSecondBlocks > 2 ? 16 : 32;  // edges for each team, at least
  const int bits = team_bits(clamped(lanes, kEdgesInFlight<Pass>, kInLine));
  const int length = lesser(grouping.positions / grouping.groups, kChunk);
  int crew_bits = 0;
  while (bits + crew_bits < kBlockBits && 2 * kShare << crew_bits <= length) ++crew_bits;
  run({bits, crew_bits, lanes, in_row, grouping.work, static_cast<int>(grouping.chunks()), false});
  if (!may_split) return;
  const int wide = team_bits(lanes);
  run({wide, kBlockBits - wide, lanes, in_row, grouping.work + grouping.chunks(), grouping.blocks(),
       true});
}

// A team owns one edge, and all of its columns.
template <class Pass>
__global__ void __launch_bounds__(kThreads)
    weigh_edges(const __grid_constant__ RelateArgs args, int bits, int lanes_in_row) {
  const int64_t position = thread_index() >> bits;
  const int last = args.grouping.positions - 1, first = threadIdx.x & ((1 << bits) - 1);
  const WeighedEdge edge(args, lesser<int64_t>(position, last));
  typename Pass::A sum = 0;
#pragma unroll 1
  for (int lane = first; edge.counts && lane < lanes_in_row * args.batch; lane += 1 << bits) {
    sum +=
        edge.gradient<Pass>(args, lane / lanes_in_row, lane % lanes_in_row * Pass::Lane::kColumns);
  }
  sum = team_sum(sum, bits);
  if (first == 0 && position <= last) static_cast<typename Pass::A*>(args.out)[edge.edge] = sum;
}

// Calls body with the widest lane that the operands allow, then the relation and the aggregate.
template <class T, class Body>
void dispatch_lane(const RelateArgs& args, Body body) {
  constexpr int kLaneBytes = 4 * sizeof(T);
  bool aligned = args.width % 4 == 0;
  for (const Operand* operand :
       {&args.first, &args.second, &args.own, &args.start, &args.upstream}) {
    const auto address = reinterpret_cast<uintptr_t>(operand->data);
    aligned &= (address | operand->row_bytes | operand->outer_stride * sizeof(T)) % kLaneBytes == 0;
  }
  dispatch_relation(args, [&](auto relation, auto aggregate) {
    if constexpr (sizeof(T) < 8) {
      if (aligned) return body(Lane<T, 4 / decltype(relation)::kParts>{}, relation, aggregate);
    }
    body(Lane<T, 1>{}, relation, aggregate);
  });
}

template <class T>
void relate_as(const RelateArgs& args, const Context& context) {
  dispatch_lane<T>(args, [&](auto lane, auto relation, auto aggregate) {
    using Lane = decltype(lane);
    using Relation = decltype(relation);
    using Aggregate = decltype(aggregate);
    using Gradient = GradientPass<Lane, Relation, Aggregate>;
    if (args.step == RelateStep::kAggregate) {
      return launch_pass<AggregatePass<Lane, Relation, Aggregate>>(args, context);
    }
    if constexpr (std::is_same_v<Aggregate, Principal> && Lane::kColumns > 1) {
      // From about this mean degree on, few enough messages are extremes.
      constexpr int64_t kLateDegree = 24;
      using Late = GradientPass<Lane, Relation, Aggregate,
                                std::integral_constant<int, Aggregate::kExtremes>>;
      const bool late = args.grouping.positions >= kLateDegree * args.second.rows;
      if (args.step == RelateStep::kGradient && late) return launch_pass<Late>(args, context);
    }
    if (args.step == RelateStep::kGradient) return launch_pass<Gradient>(args, context);
    const int in_row = args.width / Gradient::kParts / Gradient::Lane::kColumns;
    const int bits = team_bits(in_row * args.batch);
    launch(weigh_edges<Gradient>, threads_for(int64_t{args.grouping.positions} << bits), context,
           args, bits, in_row);
  });
}

}  // namespace
}  // namespace cuda

void relate(const RelateArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  dispatch_dtype(args.dtype, [&](auto element) { relate_as<decltype(element)>(args, context); });
}

}  // namespace gnnlayers
