// Attention. A sub-warp's feature tile is made of whole heads. Chunks of a split row leave their
// states, which a second launch of the same kernel merges in their order.
#include "common/kernels.h"
#include "cuda/attention/backward.cuh"
#include "cuda/attention/forward.cuh"
#include "cuda/row_loop.cuh"
#include "cuda/tiles.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kBlock = 128;

template <class A>
struct Subwarps {
  int subwarp_bits, line_bits;
  const WorkItem* work;
  int items;
  bool merges;
  A* partials;            // [slots, state, lanes]
  int first_lane, lanes;  // of the tiles whose turn it is
  A* att_sums;            // [blocks, rows, heads, width]; null if not wanted

  int64_t blocks() const { return divide_up(int64_t{items} << subwarp_bits, kBlock); }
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
  if (Pass::Columns::kWidth > 4) return {2, Score::kRows ? 4 : 6};
  if (!Pass::Columns::kPacked)
    return {Score::kRows ? 2 : 4, Pass::kBySource && Pass::kNamesEdges ? 5 : 6};
  if (!Score::kRows) return {4, 7};
  if (Pass::kBySource)
    return !Score::kAtt ? Occupancy{2, 6} : Pass::kNamesEdges ? Occupancy{1, 8} : Occupancy{2, 7};
  return {Score::kKeys ? 2 : 4, 7};
}

template <class Pass>
constexpr int kEdgesInFlight = occupancy<Pass>().edges;
template <class Pass>
constexpr int kResident = occupancy<Pass>().blocks;

template <class Pass>
int line_bits_of(const AttentionArgs& args) {
  return subwarp_bits(divide_up(args.width, Pass::Columns::kWidth));
}

template <class Pass>
__device__ int first_column(int lane, int line_bits) {
  return Pass::Columns::first_of(lane & ((1 << line_bits) - 1), line_bits);
}

template <class Pass>
struct EdgeRows {
  int neighbor = -1, id = 0;

  __device__ static bool named(const AttentionArgs& args) {
    return Pass::kNamesEdges && args.names_edges();
  }

  __device__ void fetch(const AttentionArgs& args, int position) {
    neighbor = __ldg(args.neighbor + position);
    if (named(args)) id = args.perm ? __ldg(args.perm + position) : position;
  }

  __device__ void check(const AttentionArgs& args, bool exists) {
    exists &= is_below(neighbor, args.neighbors());
    neighbor = exists && (!named(args) || !args.mask || __ldg(args.mask + id)) ? neighbor : -1;
  }
};

template <class Pass, class A>
__device__ void add_edges(const AttentionArgs& args, Pass& pass, WorkItem chunk, int lanes,
                          int line_bits, A* state) {
  using Rows = EdgeRows<Pass>;
  constexpr int N = kEdgesInFlight<Pass>, kDots = Pass::kDots;
  const bool named = Rows::named(args);
  row_loop<Rows, N>(args, chunk.begin, chunk.end, lanes, [&](const Rows& rows, Finders finders) {
    typename Pass::Edge edges[N];
    bool found[N];
    int ids[N];
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const int row = finders.get(e, rows.neighbor);
      ids[e] = named ? finders.get(e, rows.id) : 0;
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
  });
}

// Adds up the sub-warps' parts of the gradient of `att`.
template <class Pass, class A>
__device__ void leave_att_sums(const AttentionArgs& args, const Pass& pass, HeadPlace place,
                               int subwarp, A* att_sums) {
  constexpr int W = Pass::Columns::kWidth, kRows = Pass::kAttRows;
  constexpr bool kPacked = Pass::Columns::kPacked;
  __shared__ A shared[kRows * W][kBlock + 1];
#pragma unroll
  for (int i = 0; i < kRows * W; ++i) shared[i][threadIdx.x] = pass.att_sums[i / W][i % W];
  __syncthreads();
  if (!place.inside) return;
  for (int i = threadIdx.x / subwarp; i < kRows * W; i += kBlock / subwarp) {
    A sum = 0;
    for (int thread = threadIdx.x & (subwarp - 1); thread < kBlock; thread += subwarp)
      sum += shared[i][thread];
    const int64_t row = int64_t{blockIdx.x} * kRows + i / W;
    const int offset = i % W << (kPacked ? 0 : place.line_bits);
    // A packed span is whole, and the test would slow its kernel by up to 4%.
    if (kPacked || place.column + offset < args.width)
      att_sums[(row * args.heads + place.head) * args.width + place.column + offset] = sum;
  }
}

template <class Pass, class A = typename Pass::A>
__global__ void __launch_bounds__(kBlock, kResident<Pass>)
    attention_chunks(const __grid_constant__ AttentionArgs args, Subwarps<A> subwarps,
                     int first_tile) {
  constexpr int kState = Pass::kState;
  const int subwarp = 1 << subwarps.subwarp_bits;
  const int item =
      blockIdx.x * (kBlock >> subwarps.subwarp_bits) + (threadIdx.x >> subwarps.subwarp_bits);
  const WorkItem chunk = item < subwarps.items ? subwarps.work[item] : WorkItem{};
  const int lane =
      ((first_tile + blockIdx.y) << subwarps.subwarp_bits) + (threadIdx.x & (subwarp - 1));
  const int head = (subwarps.first_lane + lane) >> subwarps.line_bits;
  const int column = first_column<Pass>(lane, subwarps.line_bits);
  const HeadPlace place{head < args.heads ? head : 0, column < args.width ? column : 0,
                        head < args.heads && column < args.width, subwarps.line_bits};
  if (chunk.begin < chunk.end)
    prefetch(args.neighbor + chunk.begin);  // while the pass reads its own
  Pass pass(args, place, chunk.row);

  const auto partial = [&](int slot, int i) -> A& {
    return subwarps.partials[(int64_t{slot} * kState + i) * subwarps.lanes + lane];
  };
  A state[kState] = {};
  Pass::clear(state);
  if (!subwarps.merges) {
    add_edges(args, pass, chunk, subwarp, subwarps.line_bits, state);
  } else if (chunk.row >= 0 && place.inside) {
    const int first = args.csr.block_of(chunk.begin), last = args.csr.block_of(chunk.end - 1);
#pragma unroll 4
    for (int block = first; block <= last; ++block) {
      A other[kState];
#pragma unroll
      for (int i = 0; i < kState; ++i) other[i] = partial(slot_in(block, first), i);
      Pass::merge(other, state);
    }
  }

  if (chunk.row >= 0 && place.inside) {
    if (chunk.slot < 0) {
      pass.finish(args, chunk.row, state);
    } else {
#pragma unroll
      for (int i = 0; i < kState; ++i) partial(chunk.slot, i) = state[i];
    }
  }
  if constexpr (Pass::kAttRows > 0) {
    if (subwarps.att_sums) leave_att_sums(args, pass, place, subwarp, subwarps.att_sums);
  }
}

// Layer y of the grid sums its part of the rows into row y of `out`, a warp of columns a block.
// Rows from `written` on count as zeros.
template <class A>
__global__ void __launch_bounds__(kThreads)
    sum_rows(const A* in, int64_t rows, int64_t written, int columns, A* out) {
  constexpr int kLines = kThreads / kWarp;
  __shared__ A shared[kLines][kWarp];
  const int lane = threadIdx.x % kWarp, line = threadIdx.x / kWarp,
            column = blockIdx.x * kWarp + lane;
  const int64_t last = column < columns ? lesser(rows * (blockIdx.y + 1) / gridDim.y, written) : 0;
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

// Logarithms of lanes: those of a head, of a sub-warp as wide as is of use, and of one that fits
// L2.
struct Widths {
  int line_bits, widest, bits;
};

template <class Pass>
Widths widths_of(const AttentionArgs& args, int rows, int neighbors, int device) {
  const int line_bits = line_bits_of<Pass>(args), positions = args.csr.positions;
  const int widest = subwarp_bits(greater(args.heads << line_bits, kEdgesInFlight<Pass>));
  const int cached = cached_subwarp_bits(widest, neighbors, positions, device);
  // Tiles are fewer if each would fetch the whole sector of an additive score's scalars, or would
  // begin and end short rows for the sake of one table of features.
  constexpr int kShortRow = 64;
  constexpr bool kOneTable = !Pass::Score::kKeys && !Pass::kBySource;
  const bool fewer = Pass::kFetchesScalars || (kOneTable && positions / kShortRow < rows);
  return {line_bits, widest, greater(greater(line_bits, cached), fewer ? lesser(widest, 4) : 0)};
}

template <class Pass>
void launch_pass(const AttentionArgs& args, const Context& context) {
  using A = typename Pass::A;
  const Csr& csr = args.csr;
  const auto [line_bits, widest, bits] =
      widths_of<Pass>(args, csr.rows, args.neighbors(), context.device);
  const int splits = csr.positions > csr.chunk() ? csr.blocks() : 0;
  // Where the states of split rows outgrow the result, the tiles take turns with one tile's room.
  const bool in_turns = splits > csr.rows;
  const int all_lanes = args.heads << line_bits;
  const int lanes = in_turns ? lesser(all_lanes, 1 << bits) : all_lanes;
  Subwarps<A> chunks{bits, line_bits, csr.work, static_cast<int>(csr.chunks()), false};
  Subwarps<A> merges{in_turns ? bits : widest, line_bits, chunks.work + chunks.items, splits, true};
  // Whether the host knows that no row is split must not change the order of a sum.
  const int64_t rows = chunks.blocks() + merges.blocks();
  if (!csr.may_split) merges.items = 0;
  const int64_t states = int64_t{2} * merges.items * Pass::kState * lanes,
                written = chunks.blocks() + merges.blocks();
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
    for (Subwarps<A> subwarps : {chunks, merges}) {
      subwarps.first_lane = first, subwarps.lanes = lanes;
      const int64_t tiles = divide_up(lanes, 1 << subwarps.subwarp_bits);
      launch_tiles(attention_chunks<Pass>, {subwarps.blocks(), kBlock}, tiles, context, args,
                   subwarps);
    }
  }

  if (!columns) return;
  const int64_t blocks = divide_up(columns, kWarp);
  A* halfway = chunks.att_sums + rows * columns;
  if (parts)
    launch(sum_rows<A>, {blocks, kThreads, 0, parts}, context, chunks.att_sums, rows, written,
           columns, halfway);
  launch(sum_rows<A>, {blocks}, context, parts ? halfway : chunks.att_sums, parts ? parts : rows,
         parts ? parts : written, columns, static_cast<A*>(args.att_gradient));
}

// A line of lanes owns one head of one target.
template <class Pass>
__global__ void __launch_bounds__(kThreads)
    recall_targets(const __grid_constant__ AttentionArgs args, int line_bits) {
  const int64_t line = thread_index() >> line_bits;
  const int column = first_column<Pass>(threadIdx.x, line_bits);
  const int last = args.csr.rows - 1, target = lesser<int64_t>(line / args.heads, last);
  const bool inside = line / args.heads <= last && column < args.width;
  Pass pass(args, {static_cast<int>(line % args.heads), inside ? column : 0, inside, line_bits},
            target);
  typename Pass::A state[Pass::kState];
  pass.recall(args, target, state);
  pass.finish(args, target, state);
}

template <class Pass>
void launch_recall(const AttentionArgs& args, const Context& context) {
  const int line_bits = line_bits_of<Pass>(args);
  const int64_t lines = int64_t{args.csr.rows} * args.heads;
  launch(recall_targets<Pass>, threads_for(lines << line_bits), context, args, line_bits);
}

template <class T, class Span, class Score, PerEdge kPerEdge>
void launch_step(AttentionArgs args, const Context& context) {
  using BackwardByTarget = BackwardByTargetPass<T, Span, Score, kPerEdge>;
  using BackwardBySource = BackwardBySourcePass<T, Span, Score, kPerEdge>;
  if (Span::kPacked && args.width % Span::kWidth)
    throw std::logic_error("gnnlayers: a head must be padded to whole lanes");
  if (args.step != AttentionStep::kForward) {
    const Widths last =
        widths_of<BackwardBySource>(args, args.value.rows, args.upstream.rows, context.device);
    const int heads = 1 << (last.bits - last.line_bits);
    args.tile_heads = args.heads % heads ? args.heads : heads;
  }
  switch (args.step) {
    case AttentionStep::kForward:
      if constexpr (!Score::kRows) {
        if (args.saved_sums)
          return launch_pass<ProjectingPass<T, Span, kPerEdge, true>>(args, context);
        if (args.scalars)
          return launch_pass<ProjectingPass<T, Span, kPerEdge, false>>(args, context);
      }
      return launch_pass<ForwardPass<T, Span, Score, kPerEdge>>(args, context);
    case AttentionStep::kBackwardByTarget:
      if constexpr (!Score::kRows) {
        if (args.saved_sums) return launch_recall<BackwardByTarget>(args, context);
      }
      return launch_pass<BackwardByTarget>(args, context);
    case AttentionStep::kBackwardBySource:
      return launch_pass<BackwardBySource>(args, context);
  }
}

// Of a few edges, a row's time is its warp's wait for them, and wider lanes need fewer warps.
bool has_short_rows(const AttentionArgs& args) {
  constexpr int kMeanDegree = 8, kLeastColumns = 64;
  const int64_t nodes = int64_t{args.csr.rows} + args.neighbors();  // alike in every step
  return args.csr.positions < nodes * kMeanDegree / 2 && args.heads * args.width >= kLeastColumns;
}

template <class T, class Span, class Score>
void launch_without_rows(const AttentionArgs& args, const Context& context) {
  args.names_edges() ? launch_step<T, Span, Score, PerEdge::kScalars>(args, context)
                     : launch_step<T, Span, Score, PerEdge::kNothing>(args, context);
}

template <class T, class Score>
void attention_as(const AttentionArgs& args, const Context& context) {
  constexpr int kWide = kWidestHead / kWarp;
  if constexpr (sizeof(T) < 8) {
    using Ragged = Spread<4>;
    const bool wide = args.width > kWarp * kVector<T>, has_rows = Score::kRows && args.edge.data;
    if (args.width % (has_rows ? kWide : kVector<T>) && args.width <= kWarp * Ragged::kWidth) {
      if constexpr (Score::kRows) {
        if (has_rows) return launch_step<T, Ragged, Score, PerEdge::kRows>(args, context);
      }
      return launch_without_rows<T, Ragged, Score>(args, context);
    }
    if constexpr (!Score::kRows) {
      if (wide || (args.width % kWide == 0 && has_short_rows(args)))
        return launch_without_rows<T, Packed<kWide>, Score>(args, context);
    }
    if (!wide && !has_rows) return launch_without_rows<T, Packed<kVector<T>>, Score>(args, context);
  }
  launch_step<T, Packed<kWide>, Score, Score::kRows ? PerEdge::kRows : PerEdge::kScalars>(args,
                                                                                          context);
}

}  // namespace
}  // namespace cuda

void attention(const AttentionArgs& given, const Context& context) {
  using namespace cuda;
  enter(context);
  const AttentionArgs args = given.reading_scalars();
  dispatch_dtype(args.dtype, [&](auto element) {
    dispatch_score(args.score, [&](auto score) {
      attention_as<decltype(element), decltype(score)>(args, context);
    });
  });
}

}  // namespace gnnlayers
