// The reduce kernel. A team owns one chunk of the work list and one slab of columns, and a lane V
// of those columns. The slab is the slow grid dimension, so the gathered columns stay in L2.
// Chunks of a split group leave partial results, which a second launch merges in their order.
#include "common/kernels.h"
#include "cuda/messages.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

// Maps the grid onto (slab, item, lane).
struct Teams {
  int bits;
  int slabs;  // for each outer index
  int64_t items;
  unsigned blocks;  // for each slab

  Teams(const EdgeTerms& terms, int width, int64_t items)
      : bits(team_bits(terms.inner / width)),
        slabs(divide_up(terms.inner, width << bits)),
        items(items),
        blocks(divide_up(items << bits, kThreads)) {}

  Grid grid(const EdgeTerms& terms) const { return {int64_t{blocks} * slabs * terms.outer}; }

  struct Place {
    int64_t item;
    int outer, inner;
  };

  __device__ Place place(int width) const {
    const int slab = blockIdx.x / blocks, lane = threadIdx.x & ((1 << bits) - 1);
    const int64_t item = (int64_t{blockIdx.x % blocks} * kThreads + threadIdx.x) >> bits;
    return {item, slab / slabs, (((slab % slabs) << bits) + lane) * width};
  }
};

template <class A>
struct Partials {
  A* values;      // [slots, outputs, outer, inner]
  int32_t* seen;  // [slots]: whether any edge counted
};

// A lane's share of one group's statistics.
template <class T, int V, class Reducer>
struct State {
  using A = Accumulator<T>;
  static constexpr int kOutputs = Reducer::kOutputs;

  Pack<A, V> values[kOutputs];
  bool seen = false;

  __device__ State() {
    update([](int k, int, A) { return Reducer::template identity<A>(k); });
  }

  template <class Next>
  __device__ void update(Next next) {
#pragma unroll
    for (int k = 0; k < kOutputs; ++k) {
#pragma unroll
      for (int v = 0; v < V; ++v) values[k].at[v] = next(k, v, values[k].at[v]);
    }
  }

  __device__ static int64_t offset(const EdgeTerms& terms, int64_t row, Teams::Place place) {
    return (row * terms.outer + place.outer) * terms.inner + place.inner;
  }

  __device__ static Pack<A, V>& partial(const EdgeTerms& terms, Partials<A> partials, int slot,
                                        int k, Teams::Place place) {
    const int64_t at = offset(terms, int64_t{slot} * kOutputs + k, place);
    return *reinterpret_cast<Pack<A, V>*>(partials.values + at);
  }

  __device__ void finish(const ReduceArgs& args, int group, Teams::Place place) {
    if (!seen) update([&](int k, int, A) { return empty_value<Reducer, A>(k, args.empty_bound); });
#pragma unroll
    for (int k = 0; k < kOutputs; ++k) {
      Pack<T, V> out;
#pragma unroll
      for (int v = 0; v < V; ++v) out.at[v] = static_cast<T>(values[k].at[v]);
      T* to = static_cast<T*>(args.out[k]) + offset(args.terms, group, place);
      *reinterpret_cast<Pack<T, V>*>(to) = out;
    }
  }
};

// Short groups are bound by latency, which only more resident warps hide. The plain reductions can
// spare the registers for that.
template <class Edge, class Reducer>
constexpr int kLeastBlocks = Edge::kLight && Reducer::kOutputs == 1 ? 5 : 1;

template <class Edge, class Reducer, class A = typename Edge::A>
__global__ void __launch_bounds__(kThreads, kLeastBlocks<Edge, Reducer>)
    reduce_chunks(const __grid_constant__ ReduceArgs args, Teams teams, Partials<A> partials) {
  const EdgeTerms& terms = args.terms;
  const Teams::Place place = teams.place(Edge::kWidth);
  if (place.item >= teams.items || place.inner >= terms.inner) return;
  const WorkItem chunk = args.grouping.work[place.item];
  if (chunk.group < 0) return;

  State<typename Edge::Element, Edge::kWidth, Reducer> state;
  const auto take = [&](int first, auto count) {
    constexpr int kCount = decltype(count)::value;
    Edge edges[kCount];
    bool counts[kCount];
#pragma unroll
    for (int e = 0; e < kCount; ++e) counts[e] = edges[e].find(terms, first + e);
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      if (counts[e]) edges[e].load(terms, place.outer, place.inner);
    }
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      if (!counts[e]) continue;
      state.seen = true;
      state.update([&](int k, int v, A so_far) {
        return Reducer::merge(k, so_far, edges[e].template term<Reducer>(terms, v, k));
      });
    }
  };
  int position = chunk.begin;
#pragma unroll 1
  for (; chunk.end - position >= Edge::kInFlight; position += Edge::kInFlight) {
    take(position, std::integral_constant<int, Edge::kInFlight>{});
  }
#pragma unroll 1
  for (; position < chunk.end; ++position) take(position, std::integral_constant<int, 1>{});

  if (chunk.slot < 0) return state.finish(args, chunk.group, place);
#pragma unroll
  for (int k = 0; k < Reducer::kOutputs; ++k) {
    state.partial(terms, partials, chunk.slot, k, place) = state.values[k];
  }
  if (place.outer == 0 && place.inner == 0) partials.seen[chunk.slot] = state.seen;
}

// One column to a lane, since a hub's long chain of partial results wants many lanes.
template <class T, class Reducer, class A = Accumulator<T>>
__global__ void __launch_bounds__(kThreads)
    merge_chunks(const __grid_constant__ ReduceArgs args, Teams teams, Partials<A> partials) {
  const Teams::Place place = teams.place(1);
  if (place.item >= teams.items || place.inner >= args.terms.inner) return;
  const WorkItem split = args.grouping.work[args.grouping.chunks() + place.item];
  if (split.group < 0) return;

  State<T, 1, Reducer> state;
  const int first = split.begin / kChunk, last = (split.end - 1) / kChunk;
#pragma unroll 16
  for (int block = first; block <= last; ++block) {
    const int slot = 2 * block + (block == first);
    state.seen |= partials.seen[slot];
    state.update([&](int k, int, A so_far) {
      return Reducer::merge(k, so_far, state.partial(args.terms, partials, slot, k, place).at[0]);
    });
  }
  state.finish(args, split.group, place);
}

template <class Edge, class Reducer>
void launch_reduce(const ReduceArgs& args, const Context& context) {
  using A = typename Edge::A;
  const EdgeTerms& terms = args.terms;
  const bool may_split = args.grouping.positions > kChunk;
  Partials<A> partials{};
  if (may_split) {
    const int64_t slots = 2 * args.grouping.blocks();
    const int64_t values = slots * Reducer::kOutputs * terms.outer * terms.inner;
    partials.values = context.workspace<A>(values + slots);
    partials.seen = reinterpret_cast<int32_t*>(partials.values + values);
  }
  const Teams chunks(terms, Edge::kWidth, args.grouping.chunks());
  launch(reduce_chunks<Edge, Reducer>, chunks.grid(terms), context, args, chunks, partials);
  if (!may_split) return;
  const Teams splits(terms, 1, args.grouping.blocks());
  launch(merge_chunks<typename Edge::Element, Reducer>, splits.grid(terms), context, args, splits,
         partials);
}

}  // namespace
}  // namespace cuda

void reduce(const ReduceArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  dispatch_dtype(args.terms.dtype, [&](auto element) {
    dispatch_edge_value<decltype(element)>(args.terms, Operand{}, [&](auto edge) {
      using Edge = decltype(edge);
      if constexpr (Edge::kHasGate) {
        launch_reduce<Edge, Sum>(args, context);
      } else {
        dispatch_reducer(args.reducer, [&](auto reducer) {
          launch_reduce<Edge, decltype(reducer)>(args, context);
        });
      }
    });
  });
}

}  // namespace gnnlayers
