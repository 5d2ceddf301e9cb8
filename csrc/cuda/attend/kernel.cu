// The attend kernel. A team owns one chunk of the work list and one slab of whole heads. Each of
// its lanes finds one edge, and the team then reads those edges a few at a time. Chunks of a split
// group leave their states, which a second launch of the same kernel merges in their order.
#include "common/kernels.h"
#include "cuda/attend/forward.cuh"
#include "cuda/attend/gradients.cuh"
#include "cuda/slabs.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kBlock = 128;

template <class A>
struct Teams {
  int team_bits, line_bits;
  const WorkItem* work;
  int items;
  bool merges;
  A* partials;            // [slots, state, lanes]
  int first_lane, lanes;  // of the slabs whose turn it is
  A* att_sums;            // [blocks, rows, heads, width]; null if not wanted

  int64_t blocks() const { return divide_up(int64_t{items} << team_bits, kBlock); }
};

// Edges that a lane reads at once and blocks on a multiprocessor compete for its registers.
struct Occupancy {
  int edges, blocks;
};

// The float32 choices with four columns are the fastest of a sweep on an H100.
template <class Pass>
constexpr Occupancy occupancy() {
  using Score = typename Pass::Score;
  if (sizeof(typename Pass::A) == 8) return {2, 2};
  if (Pass::kWidth > 4) return {2, Score::kRows ? 4 : 6};
  if (!Score::kRows) return {4, 7};
  if (Pass::kBySource)
    return !Score::kAtt ? Occupancy{2, 6} : Pass::kNamesEdges ? Occupancy{1, 8} : Occupancy{2, 7};
  return {Score::kKeys ? 2 : 4, 7};
}

template <class Pass>
constexpr int kEdgesInFlight = occupancy<Pass>().edges;
template <class Pass>
constexpr int kResident = occupancy<Pass>().blocks;

template <class Pass, class A>
__device__ void add_edges(const AttendArgs& args, Pass& pass, WorkItem chunk, int team,
                          int line_bits, A* state) {
  constexpr int N = kEdgesInFlight<Pass>, kDots = Pass::kDots;
  const bool named = Pass::kNamesEdges && args.names_edges();
  int position = chunk.begin + (threadIdx.x & (team - 1)), next = -1, next_id = 0;
  const auto fetch = [&] {
    next = -1;
    if (position >= chunk.end) return;
    next = __ldg(args.neighbour + position);
    if (named) next_id = args.order ? __ldg(args.order + position) : position;
  };

  fetch();
#pragma unroll 1
  for (int left = __reduce_max_sync(kAllLanes, chunk.end - chunk.begin); left > 0; left -= team) {
    const int id = next_id;
    const bool exists = static_cast<unsigned>(next) < static_cast<unsigned>(args.neighbours());
    const int neighbour = exists && (!named || !args.mask || __ldg(args.mask + id)) ? next : -1;
    position += team;
    fetch();
#pragma unroll 1
    for (int finder = 0; finder < lesser(team, left); finder += N) {
      typename Pass::Edge edges[N];
      bool found[N];
      int ids[N];
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const int row = __shfl_sync(kAllLanes, neighbour, finder + e, team);
        ids[e] = named ? __shfl_sync(kAllLanes, id, finder + e, team) : 0;
        found[e] = row >= 0;
        if (found[e]) pass.read(args, row, ids[e], edges[e]);
      }
      A dots[N][greater(kDots, 1)] = {};
      if constexpr (kDots > 0) {
#pragma unroll
        for (int e = 0; e < N; ++e) {
          if (found[e]) pass.dots(edges[e], dots[e]);
        }
#pragma unroll
        for (int bit = 0; 1 << bit < kWarp && bit < line_bits; ++bit) {
#pragma unroll
          for (int i = 0; i < N * kDots; ++i) {
            A& dot = dots[i / kDots][i % kDots];
            dot += __shfl_xor_sync(kAllLanes, dot, 1 << bit);
          }
        }
      }
      if constexpr (Pass::kRescales) {
        A most = kNoScore<A>;
#pragma unroll
        for (int e = 0; e < N; ++e)
          most = found[e] ? fmax(most, pass.score(edges[e], dots[e])) : most;
        Pass::rescale(most, state);
      }
#pragma unroll
      for (int e = 0; e < N; ++e) {
        if (found[e]) pass.add(args, edges[e], ids[e], dots[e], state);
      }
    }
  }
}

// Adds up the teams' parts of the gradient of `att`.
template <class Pass, class A>
__device__ void leave_att_sums(const AttendArgs& args, const Pass& pass, HeadPlace place, int team,
                               A* att_sums) {
  constexpr int W = Pass::kWidth, kRows = Pass::kAttRows;
  __shared__ A shared[kRows * W][kBlock + 1];
#pragma unroll
  for (int i = 0; i < kRows * W; ++i) shared[i][threadIdx.x] = pass.att_sums[i / W][i % W];
  __syncthreads();
  if (!place.inside) return;
  for (int i = threadIdx.x / team; i < kRows * W; i += kBlock / team) {
    A sum = 0;
    for (int thread = threadIdx.x & (team - 1); thread < kBlock; thread += team)
      sum += shared[i][thread];
    const int64_t row = int64_t{blockIdx.x} * kRows + i / W;
    att_sums[(row * args.heads + place.head) * args.width + place.column + i % W] = sum;
  }
}

template <class Pass, class A = typename Pass::A>
__global__ void __launch_bounds__(kBlock, kResident<Pass>)
    attend_chunks(const __grid_constant__ AttendArgs args, Teams<A> teams, int first_slab) {
  constexpr int kState = Pass::kState;
  const int team = 1 << teams.team_bits;
  const int item = blockIdx.x * (kBlock >> teams.team_bits) + (threadIdx.x >> teams.team_bits);
  const WorkItem chunk = item < teams.items ? teams.work[item] : WorkItem{-1, 0, 0, -1};
  const int lane = ((first_slab + blockIdx.y) << teams.team_bits) + (threadIdx.x & (team - 1));
  const int head = (teams.first_lane + lane) >> teams.line_bits;
  const int column = (lane & ((1 << teams.line_bits) - 1)) * Pass::kWidth;
  const HeadPlace place{head < args.heads ? head : 0, column < args.width ? column : 0,
                        head < args.heads && column < args.width, teams.line_bits};
  if (chunk.begin < chunk.end)
    prefetch(args.neighbour + chunk.begin);  // while the pass reads its own
  Pass pass(args, place, chunk.group);

  const auto partial = [&](int slot, int i) -> A& {
    return teams.partials[(int64_t{slot} * kState + i) * teams.lanes + lane];
  };
  A state[kState] = {};
  Pass::clear(state);
  if (!teams.merges) {
    add_edges(args, pass, chunk, team, teams.line_bits, state);
  } else if (chunk.group >= 0 && place.inside) {
    const int first = chunk.begin / kChunk, last = (chunk.end - 1) / kChunk;
#pragma unroll 4
    for (int block = first; block <= last; ++block) {
      A other[kState];
#pragma unroll
      for (int i = 0; i < kState; ++i) other[i] = partial(2 * block + (block == first), i);
      Pass::merge(other, state);
    }
  }

  if (chunk.group >= 0 && place.inside) {
    if (chunk.slot < 0) {
      pass.finish(args, chunk.group, state);
    } else {
#pragma unroll
      for (int i = 0; i < kState; ++i) partial(chunk.slot, i) = state[i];
    }
  }
  if constexpr (Pass::kAttRows > 0) {
    if (teams.att_sums) leave_att_sums(args, pass, place, team, teams.att_sums);
  }
}

// Layer y of the grid sums its part of the rows into row y of `out`, a warp of columns a block.
template <class A>
__global__ void __launch_bounds__(kThreads)
    sum_rows(const A* in, int64_t rows, int columns, A* out) {
  constexpr int kLines = kThreads / kWarp;
  __shared__ A shared[kLines][kWarp];
  const int lane = threadIdx.x % kWarp, line = threadIdx.x / kWarp,
            column = blockIdx.x * kWarp + lane;
  const int64_t last = column < columns ? rows * (blockIdx.y + 1) / gridDim.y : 0;
  A sum = 0;
#pragma unroll 8
  for (int64_t row = rows * blockIdx.y / gridDim.y + line; row < last; row += kLines) {
    sum += in[row * columns + column];
  }
  shared[line][lane] = sum;
  __syncthreads();
  if (line > 0 || column >= columns) return;
  for (int other = 1; other < kLines; ++other) sum += shared[other][lane];
  out[int64_t{blockIdx.y} * columns + column] = sum;
}

constexpr int kSumParts = 256;

// Logarithms of lanes: those of a head, of a team as wide as is of use, and of one that fits L2.
struct Widths {
  int line_bits, widest, bits;
};

template <class Pass>
Widths widths_of(const AttendArgs& args, int groups, int neighbours, int device) {
  const int line_bits = team_bits(args.width / Pass::kWidth), positions = args.grouping.positions;
  const int widest = team_bits(greater(args.heads << line_bits, kEdgesInFlight<Pass>));
  const int cached = cached_team_bits(widest, neighbours, positions, device);
  // Slabs are fewer if each would fetch the whole sector of an additive score's scalars, or would
  // begin and end short groups for the sake of one table of rows.
  constexpr int kShortGroup = 64;
  constexpr bool kOneTable = !Pass::Score::kKeys && !Pass::kBySource;
  const bool fewer = Pass::kFetchesScalars || (kOneTable && positions / kShortGroup < groups);
  return {line_bits, widest, greater(greater(line_bits, cached), fewer ? lesser(widest, 4) : 0)};
}

template <class Pass>
void launch_pass(const AttendArgs& args, const Context& context) {
  using A = typename Pass::A;
  const Grouping& grouping = args.grouping;
  const auto [line_bits, widest, bits] =
      widths_of<Pass>(args, grouping.groups, args.neighbours(), context.device);
  const int splits = grouping.positions > kChunk ? grouping.blocks() : 0;
  // Where the states of split groups outgrow the result, the slabs take turns with one slab's room.
  const bool in_turns = splits > grouping.groups;
  const int all_lanes = args.heads << line_bits;
  const int lanes = in_turns ? lesser(all_lanes, 1 << bits) : all_lanes;
  Teams<A> chunks{bits, line_bits, grouping.work, static_cast<int>(grouping.chunks()), false};
  Teams<A> merges{in_turns ? bits : widest, line_bits, chunks.work + chunks.items, splits, true};
  const int64_t states = int64_t{2} * splits * Pass::kState * lanes,
                rows = chunks.blocks() + merges.blocks();
  const int columns =
      Pass::kAttRows && args.att_gradient ? Pass::kAttRows * args.heads * args.width : 0;
  const int parts = rows > 4 * kSumParts ? kSumParts : 0;
  if (states + columns > 0) {
    chunks.partials = merges.partials = context.workspace<A>(states + (rows + parts) * columns);
  }
  if (columns) {
    chunks.att_sums = chunks.partials + states;
    merges.att_sums = chunks.att_sums + chunks.blocks() * columns;
  }
  for (int first = 0; first < all_lanes; first += lanes) {
    for (Teams<A> teams : {chunks, merges}) {
      teams.first_lane = first, teams.lanes = lanes;
      const int64_t slabs = divide_up(lanes, 1 << teams.team_bits);
      launch_slabs(attend_chunks<Pass>, {teams.blocks(), kBlock}, slabs, context, args, teams);
    }
  }

  if (!columns) return;
  const int64_t blocks = divide_up(columns, kWarp);
  A* halfway = chunks.att_sums + rows * columns;
  if (parts)
    launch(sum_rows<A>, {blocks, kThreads, 0, parts}, context, chunks.att_sums, rows, columns,
           halfway);
  launch(sum_rows<A>, {blocks}, context, parts ? halfway : chunks.att_sums, parts ? parts : rows,
         columns, static_cast<A*>(args.att_gradient));
}

// A line of lanes owns one head of one target.
template <class Pass>
__global__ void __launch_bounds__(kThreads)
    recall_targets(const __grid_constant__ AttendArgs args, int line_bits) {
  const int64_t line = thread_index() >> line_bits;
  const int column = (threadIdx.x & ((1 << line_bits) - 1)) * Pass::kWidth;
  const int last = args.grouping.groups - 1, target = lesser<int64_t>(line / args.heads, last);
  const bool inside = line / args.heads <= last && column < args.width;
  Pass pass(args, {static_cast<int>(line % args.heads), inside ? column : 0, inside, line_bits},
            target);
  typename Pass::A state[Pass::kState];
  pass.recall(args, target, state);
  pass.finish(args, target, state);
}

template <class Pass>
void launch_recall(const AttendArgs& args, const Context& context) {
  const int line_bits = team_bits(args.width / Pass::kWidth);
  const int64_t lines = int64_t{args.grouping.groups} * args.heads;
  launch(recall_targets<Pass>, threads_for(lines << line_bits), context, args, line_bits);
}

template <class T, int W, class Score, PerEdge kPerEdge>
void launch_step(AttendArgs args, const Context& context) {
  using TargetGradient = TargetGradientPass<T, W, Score, kPerEdge>;
  using SourceGradient = SourceGradientPass<T, W, Score, kPerEdge>;
  if (args.width % W) throw std::logic_error("gnnlayers: a head must be padded to whole lanes");
  if (args.step != AttendStep::kForward) {
    const Widths last =
        widths_of<SourceGradient>(args, args.value.rows, args.upstream.rows, context.device);
    const int heads = 1 << (last.bits - last.line_bits);
    args.slab_heads = args.heads % heads ? args.heads : heads;
  }
  switch (args.step) {
    case AttendStep::kForward:
      if constexpr (!Score::kRows) {
        if (args.digests) return launch_pass<ProjectingPass<T, W, kPerEdge, true>>(args, context);
        if (args.scalars) return launch_pass<ProjectingPass<T, W, kPerEdge, false>>(args, context);
      }
      return launch_pass<ForwardPass<T, W, Score, kPerEdge>>(args, context);
    case AttendStep::kTargetGradient:
      if constexpr (!Score::kRows) {
        if (args.digests) return launch_recall<TargetGradient>(args, context);
      }
      return launch_pass<TargetGradient>(args, context);
    case AttendStep::kSourceGradient:
      return launch_pass<SourceGradient>(args, context);
  }
}

// Of a few edges, a group's time is its warp's wait for them, and wider lanes need fewer warps.
bool has_short_groups(const AttendArgs& args) {
  constexpr int kMeanDegree = 8, kLeastColumns = 64;
  const int64_t nodes = int64_t{args.grouping.groups} + args.neighbours();  // alike in every step
  return args.grouping.positions < nodes * kMeanDegree / 2 &&
         args.heads * args.width >= kLeastColumns;
}

template <class T, int W, class Score>
void launch_without_rows(const AttendArgs& args, const Context& context) {
  args.names_edges() ? launch_step<T, W, Score, PerEdge::kScalars>(args, context)
                     : launch_step<T, W, Score, PerEdge::kNothing>(args, context);
}

template <class T, class Score>
void attend_as(const AttendArgs& args, const Context& context) {
  constexpr int kWide = kWidestHead / kWarp;
  if constexpr (sizeof(T) < 8) {
    const bool wide = args.width > kWarp * kVector<T>;
    if constexpr (!Score::kRows) {
      if (wide || (args.width % kWide == 0 && has_short_groups(args)))
        return launch_without_rows<T, kWide, Score>(args, context);
    }
    if (!wide && !(Score::kRows && args.edge.data))
      return launch_without_rows<T, kVector<T>, Score>(args, context);
  }
  launch_step<T, kWide, Score, Score::kRows ? PerEdge::kRows : PerEdge::kScalars>(args, context);
}

}  // namespace
}  // namespace cuda

void attend(const AttendArgs& given, const Context& context) {
  using namespace cuda;
  enter(context);
  const AttendArgs args = given.reading_scalars();
  dispatch_dtype(args.dtype, [&](auto element) {
    dispatch_score(args.score, [&](auto score) {
      attend_as<decltype(element), decltype(score)>(args, context);
    });
  });
}

}  // namespace gnnlayers
