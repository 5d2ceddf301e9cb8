// The reduce kernel. A team owns one chunk of the work list and one slab of columns, and a lane its
// Span of those. Chunks of a split group leave partial results, which a second launch merges in
// their order.
#include "common/kernels.h"
#include "cuda/messages.cuh"
#include "cuda/slabs.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kBlock = 128;  // threads; few, since a block stays until its longest chunk is done

// Maps a slab's blocks onto (item, lane).
struct Teams {
  int bits, items;
  int line_bits, lanes;  // `lanes` of all slabs serve one outer index

  Grid grid() const { return {divide_up(int64_t{items} << bits, kBlock), kBlock}; }
  int64_t slabs(int outer) const { return divide_up(int64_t{outer} * lanes, 1 << bits); }

  __device__ int lane() const { return threadIdx.x & ((1 << bits) - 1); }

  template <class Span>
  __device__ Column<Span> column(int first_slab, int outers, int inners) const {
    const int number = ((first_slab + blockIdx.y) << bits) + lane();
    const int outer = outers == 1 ? 0 : number / lanes;
    return {outer, Span::first_of(number - outer * lanes, line_bits), line_bits, outers, inners};
  }

  __device__ WorkItem item(const WorkItem* work) const {
    const int i = blockIdx.x * (kBlock >> bits) + (threadIdx.x >> bits);
    return i < items ? work[i] : WorkItem{-1, 0, 0, -1};
  }
};

template <class A>
struct Partials {
  A* values;        // [slots, outputs, columns]
  int32_t* counts;  // [slots]
};

// A lane's share of one group's statistics.
template <class T, class Span, class Reducer>
struct State {
  using A = Accumulator<T>;
  static constexpr int V = Span::kWidth, kOutputs = Reducer::kOutputs;

  Span span;
  Stats<A, kOutputs> stats[V];
  int count = 0;  // of edges

  __device__ explicit State(Span span) : span(span) {
#pragma unroll
    for (auto& column : stats) column = Reducer::template identity<A>();
  }

  // Writes statistic k to `out` from element `at` on.
  template <class Out, bool kStream = true>
  __device__ void store(int k, void* out, int64_t at) const {
    Pack<Out, V> pack;
#pragma unroll
    for (int v = 0; v < V; ++v) pack.at[v] = static_cast<Out>(stats[v].at[k]);
    span.write(pack, static_cast<Out*>(out) + at, kStream);
  }

  __device__ void scale_and_start(const ReduceArgs& args, int group, int column) {
    if (!args.scale && !args.start.data) return;
    const A scale = args.scale ? __ldg(static_cast<const A*>(args.scale) + group) : 1;
    const auto start = args.start.data
                           ? span.read(args.start.at<T>(group, 0, column), args.start.inner_stride)
                           : Pack<T, V>{};
    const A factor = args.start_factor<T>();
#pragma unroll
    for (int v = 0; v < V; ++v)
      stats[v].at[0] = scale * stats[v].at[0] + factor * static_cast<A>(start.at[v]);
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
    if constexpr (std::is_same_v<Reducer, Sum>) scale_and_start(args, group, column);
    const int64_t at = int64_t{group} * columns + column;
#pragma unroll
    for (int k = 0; k < kOutputs; ++k) {
      k < Reducer::kNarrow ? store<T>(k, args.out[k], at) : store<A>(k, args.out[k], at);
    }
  }
};

template <class Reader, class Reducer>
constexpr int kResident =
    kThreads / kBlock *
    resident_blocks_for<Reader>(sizeof(typename Reader::A) * Reader::kWidth * Reducer::kOutputs);

template <class Reader, class Reducer, class A = typename Reader::A>
__global__ void __launch_bounds__(kBlock, kResident<Reader, Reducer>)
    reduce_chunks(const __grid_constant__ ReduceArgs args, Teams teams, Partials<A> partials,
                  int first_slab) {
  using T = typename Reader::Element;
  const EdgeTerms& terms = args.terms;
  const WorkItem chunk = teams.item(args.grouping.work);
  using Span = typename Reader::Span;
  const auto place = teams.column<Span>(first_slab, terms.outer, terms.inner);
  const Reader reader(terms, place, chunk.group);
  const int team = 1 << teams.bits;

  if (std::is_same_v<Reducer, Sum> && chunk.group >= 0) {
    if (args.start.row_bytes) prefetch(args.start.at<T>(chunk.group, 0, place.inner));
    if (args.scale) prefetch(static_cast<const A*>(args.scale) + chunk.group);
  }

  State<T, Span, Reducer> state(place.span);
  int position = chunk.begin + teams.lane();
  typename Reader::Rows next;
  if (position < chunk.end) next.fetch(terms, position);
#pragma unroll 1
  for (int left = __reduce_max_sync(kAllLanes, chunk.end - chunk.begin); left > 0; left -= team) {
    typename Reader::Rows rows = next;
    rows.check(terms, position < chunk.end);
    position += team;
    if (position < chunk.end) next.fetch(terms, position);
#pragma unroll 1
    for (int first = 0; first < lesser(team, left); first += Reader::kInFlight) {
      const auto values = reader.read(terms, rows, Finders{first, team});
#pragma unroll
      for (int e = 0; e < Reader::kInFlight; ++e) {
        if (!values.counts[e]) continue;
        ++state.count;
        values.evaluate(terms, e, [&](int v, A weight, A value) {
          state.stats[v] = Reducer::merge(state.stats[v], Reducer::template term<T>(weight, value));
        });
      }
    }
  }

  if (chunk.group < 0 || !place.inside) return;
  const int column = place.outer * terms.inner + place.inner, columns = terms.outer * terms.inner;
  if (chunk.slot < 0) return state.finish(args, chunk.group, column, columns);
#pragma unroll
  for (int k = 0; k < Reducer::kOutputs; ++k) {
    const int64_t line = int64_t{chunk.slot} * Reducer::kOutputs + k;
    state.template store<A, false>(k, partials.values, line * columns + column);
  }
  if (column == 0) partials.counts[chunk.slot] = state.count;
}

template <class T, int V, class Reducer, class A = Accumulator<T>>
__global__ void __launch_bounds__(kBlock)
    merge_chunks(const __grid_constant__ ReduceArgs args, Teams teams, Partials<A> partials,
                 int first_slab) {
  constexpr int kOutputs = Reducer::kOutputs, kInFlight = 8 / kOutputs;
  const WorkItem split = teams.item(args.grouping.work + args.grouping.chunks());
  const int columns = args.terms.outer * args.terms.inner;
  const auto place = teams.column<Packed<V>>(first_slab, 1, columns);
  const int column = place.inner;
  if (split.group < 0 || !place.inside) return;

  State<T, Packed<V>, Reducer> state(place.span);
  const int first = split.begin / kChunk, last = (split.end - 1) / kChunk;
#pragma unroll 1
  for (int block = first; block <= last; block += kInFlight) {
    Pack<A, V> parts[kInFlight][kOutputs];
    int counts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int mine = lesser(block + i, last), slot = 2 * mine + (mine == first);
      counts[i] = partials.counts[slot];
#pragma unroll
      for (int k = 0; k < kOutputs; ++k) {
        const int64_t at = int64_t{slot * kOutputs + k} * columns + column;
        parts[i][k] = *reinterpret_cast<const Pack<A, V>*>(partials.values + at);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (block + i > last) continue;
      state.count += counts[i];
#pragma unroll
      for (int v = 0; v < V; ++v) {
        Stats<A, kOutputs> part;
#pragma unroll
        for (int k = 0; k < kOutputs; ++k) part.at[k] = parts[i][k].at[v];
        state.stats[v] = Reducer::merge(state.stats[v], part);
      }
    }
  }
  state.finish(args, split.group, column, columns);
}

template <class Reader, class Reducer>
void launch_reduce(const ReduceArgs& args, const Context& context) {
  using A = typename Reader::A;
  using Span = typename Reader::Span;
  constexpr int V = Span::kWidth;
  const Grouping& grouping = args.grouping;
  const int outer = args.terms.outer, inner = args.terms.inner, columns = outer * inner;
  const bool may_split = grouping.positions > kChunk;
  Partials<A> partials{};
  if (may_split) {
    const int64_t slots = 2 * grouping.blocks(), values = slots * Reducer::kOutputs * columns;
    partials.values = context.workspace<A>(values + slots);
    partials.counts = reinterpret_cast<int32_t*>(partials.values + values);
  }
  const int own_bits = Span::kPacked ? 0 : team_bits(Span::lanes_for(inner));
  const auto lanes_in = [&](int line_bits) -> int {
    return divide_up(inner, V << line_bits) << line_bits;
  };
  // A team has a finder for each edge in flight.
  const int widest = team_bits(greater(outer * lanes_in(own_bits), Reader::kInFlight));
  const int bits = cached_team_bits(widest, args.terms.message, grouping.positions, context.device);
  const int line_bits = lesser(own_bits, bits);
  const Teams chunks{bits, static_cast<int>(grouping.chunks()), line_bits, lanes_in(line_bits)};
  launch_slabs(reduce_chunks<Reader, Reducer>, chunks.grid(), chunks.slabs(outer), context, args,
               chunks, partials);
  if (!may_split) return;
  constexpr int kMerged = Span::kPacked ? kVector<A> : 1;
  const Teams splits{team_bits(columns / kMerged), grouping.blocks(), 0, columns / kMerged};
  launch_slabs(merge_chunks<typename Reader::Element, kMerged, Reducer>, splits.grid(),
               splits.slabs(1), context, args, splits, partials);
}

// Compiles only what the ops ask for, and leaner kernels for the plain copies that layers run on.
template <class Reader, class Reducer>
void choose_reduce(const ReduceArgs& args, const Context& context) {
  using Bare = typename Reader::template With<Extras::kNone>;
  using Weighted = typename Reader::template With<Extras::kWeights>;
  constexpr bool kSums = std::is_same_v<Reducer, Sum>;
  constexpr bool kScores = Reader::kCopies && sizeof(typename Reader::Element) >= 4;
  const Operand &weight = args.terms.message.weight, &mask = args.terms.mask;
  if constexpr ((Reader::kGated && !kSums) || (std::is_same_v<Reducer, Softmax> && !kScores)) {
    throw std::logic_error("gnnlayers: no kernel for this message and reducer");
  } else if constexpr (Reader::kGated && !Reader::kRivals) {
    launch_reduce<Bare, Reducer>(args, context);
  } else {
    if constexpr (Reader::kCopies && (Reader::Span::kPacked || kSums) && Reducer::kNarrow == 1) {
      if (!mask.data && !weight.data) return launch_reduce<Bare, Reducer>(args, context);
      if constexpr (kSums) {
        if (!mask.data && !weight.outer_stride) return launch_reduce<Weighted, Sum>(args, context);
      }
    }
    launch_reduce<Reader, Reducer>(args, context);
  }
}

}  // namespace
}  // namespace cuda

void reduce(const ReduceArgs& given, const Context& context) {
  using namespace cuda;
  enter(context);
  const ReduceArgs args = with_streams(given, given.grouping.positions);
  const EdgeTerms& terms = args.terms;
  const Message& rival = terms.gate.message;
  const bool own_rival = args.keys && rival.lhs.index == args.keys && !rival.weight.data &&
                         !terms.message.weight.data && !terms.mask.data;
  dispatch_dtype(terms.dtype, [&](auto element) {
    dispatch_reader<decltype(element), Gating::kPerGroup, false>(
        terms, args.start, own_rival, [&](auto tag) {
          dispatch_reducer(args.reducer, [&](auto reducer) {
            choose_reduce<typename decltype(tag)::type, decltype(reducer)>(args, context);
          });
        });
  });
}

}  // namespace gnnlayers
