// The reduce kernel. A team owns one chunk of the work list and one slab of columns, and a lane V
// of those columns. Each lane finds one of the next edges, and the team then reads them in turn.
// Chunks of a split group leave partial results, which a second launch merges in their order.
#include "common/kernels.h"
#include "cuda/messages.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

// Maps the grid onto (slab, item, lane). The slab is the slow dimension, so that the columns being
// gathered stay in L2.
struct Teams {
  int bits;
  int columns;  // outer * inner
  int64_t items;
  unsigned blocks;  // for each slab

  Teams(int bits, int columns, int64_t items)
      : bits(bits), columns(columns), items(items), blocks(divide_up(items << bits, kThreads)) {}

  Grid grid(int width) const { return {blocks * divide_up(columns, width << bits)}; }

  __device__ int lane() const { return threadIdx.x & ((1 << bits) - 1); }
  __device__ int column(int width) const {
    return ((blockIdx.x / blocks << bits) + lane()) * width;
  }

  __device__ WorkItem item(const WorkItem* work) const {
    const int64_t i = (int64_t{blockIdx.x % blocks} * kThreads + threadIdx.x) >> bits;
    return i < items ? work[i] : WorkItem{-1, 0, 0, -1};
  }
};

template <class A>
struct Partials {
  A* values;        // [slots, outputs, columns]
  int32_t* counts;  // [slots]
};

// A lane's share of one group's statistics.
template <class T, int V, class Reducer>
struct State {
  using A = Accumulator<T>;
  static constexpr int kOutputs = Reducer::kOutputs;

  Stats<A, kOutputs> stats[V];
  int count = 0;  // of edges

  __device__ State() {
#pragma unroll
    for (auto& column : stats) column = Reducer::template identity<A>();
  }

  // Writes statistic k to `out` from element `at` on.
  template <class Out>
  __device__ void store(int k, void* out, int64_t at) const {
    Pack<Out, V> pack;
#pragma unroll
    for (int v = 0; v < V; ++v) pack.at[v] = static_cast<Out>(stats[v].at[k]);
    *reinterpret_cast<Pack<Out, V>*>(static_cast<Out*>(out) + at) = pack;
  }

  __device__ void finish(const ReduceArgs& args, int group, int column, int columns) {
#pragma unroll
    for (auto& mine : stats) {
      mine = Reducer::finish(count ? mine : empty_stats<Reducer, A>(args.empty_bound));
    }
    if (std::is_same_v<Reducer, Sum> && args.shares) {
      const A divisor = greater(count, 1);
#pragma unroll
      for (auto& mine : stats) mine.at[0] /= divisor;
      if (column == 0) static_cast<A*>(args.shares)[group] = 1 / divisor;
    }
    const int64_t at = int64_t{group} * columns + column;
#pragma unroll
    for (int k = 0; k < kOutputs; ++k) {
      k < Reducer::kNarrow ? store<T>(k, args.out[k], at) : store<A>(k, args.out[k], at);
    }
  }
};

// Short groups are bound by latency, which only more resident warps hide. The plain reductions can
// spare the registers for that.
template <class Edge, class Reducer>
constexpr int kLeastBlocks =
    Edge::kCopies && !Edge::kHasGate && Edge::kWidth <= 4 && Reducer::kOutputs == 1 ? 5 : 2;

template <class Edge, class Reducer, int kInFlight = Edge::kInFlight,
          int kBlocks = kLeastBlocks<Edge, Reducer>, class A = typename Edge::A>
__global__ void __launch_bounds__(kThreads, kBlocks)
    reduce_chunks(const __grid_constant__ ReduceArgs args, Teams teams, Partials<A> partials) {
  using T = typename Edge::Element;
  const EdgeTerms& terms = args.terms;
  const WorkItem chunk = teams.item(args.grouping.work);
  // A lane beyond the last column still finds edges for its team, and reads the first column.
  const int column = teams.column(Edge::kWidth), read = column < teams.columns ? column : 0;
  const Column place =
      terms.outer == 1 ? Column{0, read} : Column{read / terms.inner, read % terms.inner};
  const int team = 1 << teams.bits, length = chunk.end - chunk.begin;
  const int longest = __reduce_max_sync(kAllLanes, length);

  State<T, Edge::kWidth, Reducer> state;
#pragma unroll 1
  for (int done = 0; done < longest; done += team) {
    typename Edge::Rows rows;
    if (done + teams.lane() < length) rows.find(terms, chunk.begin + done + teams.lane());
#pragma unroll 1
    for (int first = 0; first < lesser(team, longest - done); first += kInFlight) {
      Edge edges[kInFlight];
#pragma unroll
      for (int e = 0; e < kInFlight; ++e) {
        edges[e].load(terms, rows, TeamLane{first + e, team}, place);
      }
#pragma unroll
      for (int e = 0; e < kInFlight; ++e) {
        edges[e].weigh(terms, rows, TeamLane{first + e, team}, place);
      }
#pragma unroll
      for (const Edge& edge : edges) {
        if (!edge.counts) continue;
        ++state.count;
        edge.evaluate(terms, [&](int v, A weight, A value) {
          state.stats[v] = Reducer::merge(state.stats[v], Reducer::template term<T>(weight, value));
        });
      }
    }
  }

  if (chunk.group < 0 || column >= teams.columns) return;
  if (chunk.slot < 0) return state.finish(args, chunk.group, column, teams.columns);
#pragma unroll
  for (int k = 0; k < Reducer::kOutputs; ++k) {
    const int64_t line = int64_t{chunk.slot} * Reducer::kOutputs + k;
    state.template store<A>(k, partials.values, line * teams.columns + column);
  }
  if (column == 0) partials.counts[chunk.slot] = state.count;
}

// One column to a lane, since a hub's long chain of partial results wants many lanes.
template <class T, class Reducer, class A = Accumulator<T>>
__global__ void __launch_bounds__(kThreads)
    merge_chunks(const __grid_constant__ ReduceArgs args, Teams teams, Partials<A> partials) {
  const WorkItem split = teams.item(args.grouping.work + args.grouping.chunks());
  const int column = teams.column(1);
  if (split.group < 0 || column >= teams.columns) return;

  State<T, 1, Reducer> state;
  const int first = split.begin / kChunk, last = (split.end - 1) / kChunk;
#pragma unroll 16
  for (int block = first; block <= last; ++block) {
    const int64_t slot = 2 * block + (block == first);
    Stats<A, Reducer::kOutputs> part;
#pragma unroll
    for (int k = 0; k < Reducer::kOutputs; ++k) {
      part.at[k] = partials.values[(slot * Reducer::kOutputs + k) * teams.columns + column];
    }
    state.stats[0] = Reducer::merge(state.stats[0], part);
    state.count += partials.counts[slot];
  }
  state.finish(args, split.group, column, teams.columns);
}

// A team is as wide as the columns, unless a narrower slab of the rows that are read again and
// again would fit L2.
template <class Edge>
int slab_bits(const ReduceArgs& args, int columns, const Context& context) {
  constexpr int kLeastBits = Edge::kInFlight == 4 ? 2 : 1;  // a lane to find each edge in flight
  const int widest = greater(team_bits(columns / Edge::kWidth), kLeastBits);
  if (const char* forced = getenv("GNN_BITS")) return lesser(widest, atoi(forced));
  const Operand& lhs = args.terms.message.lhs;
  const bool reread = lhs.index && args.grouping.positions / 4 > lhs.rows;
  if (widest <= kLineBits || Edge::kWidth == 1 || !reread) return widest;

  int cache;
  check(cudaDeviceGetAttribute(&cache, cudaDevAttrL2CacheSize, context.device));
  const int64_t lane_bytes = int64_t{16} * lhs.rows * (1 + Edge::kHasGate);
  if (lane_bytes << kLineBits > 2 * cache) return widest;
  int bits = widest;
  while (bits > kLineBits && lane_bytes << bits > cache / 2) --bits;
  return bits;
}

template <class Edge, class Reducer>
void launch_reduce(const ReduceArgs& args, const Context& context) {
  using A = typename Edge::A;
  const int columns = args.terms.outer * args.terms.inner;
  const bool may_split = args.grouping.positions > kChunk;
  Partials<A> partials{};
  if (may_split) {
    const int64_t slots = 2 * args.grouping.blocks(), values = slots * Reducer::kOutputs * columns;
    partials.values = context.workspace<A>(values + slots);
    partials.counts = reinterpret_cast<int32_t*>(partials.values + values);
  }
  const Teams chunks(slab_bits<Edge>(args, columns, context), columns, args.grouping.chunks());
  auto kernel = reduce_chunks<Edge, Reducer>;
  if constexpr (std::is_same_v<typename Edge::Element, float> && Edge::kWidth == 4 &&
                Edge::kCopies &&
                (std::is_same_v<Reducer, Sum> || std::is_same_v<Reducer, Counted<Max>>)) {
    const int v = getenv("GNN_V") ? atoi(getenv("GNN_V")) : 0;
    if constexpr (!Edge::kHasGate) {
      if (v == 1) kernel = reduce_chunks<Edge, Reducer, 4, 4>;
      if (v == 2 && chunks.bits >= 3) kernel = reduce_chunks<Edge, Reducer, 8, 3>;
      if (v == 3) kernel = reduce_chunks<Edge, Reducer, 2, 6>;
    } else {
      if (v == 1) kernel = reduce_chunks<Edge, Reducer, 2, 4>;
      if (v == 2) kernel = reduce_chunks<Edge, Reducer, 4, 3>;
      if (v == 3) kernel = reduce_chunks<Edge, Reducer, 2, 3>;
    }
  }
  launch(kernel, chunks.grid(Edge::kWidth), context, args, chunks, partials);
  if (!may_split) return;
  const Teams splits(team_bits(columns), columns, args.grouping.blocks());
  launch(merge_chunks<typename Edge::Element, Reducer>, splits.grid(1), context, args, splits,
         partials);
}

}  // namespace
}  // namespace cuda

void reduce(const ReduceArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  dispatch_dtype(args.terms.dtype, [&](auto element) {
    using T = decltype(element);
    dispatch_edge_value<T>(args.terms, Operand{}, [&](auto edge) {
      dispatch_reducer(args.reducer, [&](auto reducer) {
        using Edge = decltype(edge);
        using Reducer = decltype(reducer);
        // Only what the ops ask for is compiled.
        constexpr bool kScores = Edge::kCopies && sizeof(T) >= 4;
        if constexpr ((Edge::kHasGate && !std::is_same_v<Reducer, Sum>) ||
                      (std::is_same_v<Reducer, Softmax> && !kScores)) {
          throw std::logic_error("gnnlayers: no kernel for this message and reducer");
        } else {
          launch_reduce<Edge, Reducer>(args, context);
        }
      });
    });
  });
}

}  // namespace gnnlayers
