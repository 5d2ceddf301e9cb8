// SpMM's kernels. Chunks of a split row leave partial results, which a second launch merges in
// their order.
#pragma once

#include "cuda/messages.cuh"

namespace gnnlayers::cuda {

constexpr int kBlock = 128;  // threads; few, since a block stays until its longest chunk is done

// Maps a tile's blocks onto (item, lane).
struct Subwarps {
  int bits, items;
  int line_bits, lanes;  // `lanes` of all tiles serve one outer index

  int64_t blocks() const { return divide_up(int64_t{items} << bits, kBlock); }
  int64_t tiles(int outer) const { return divide_up(int64_t{outer} * lanes, 1 << bits); }

  __device__ int lane() const { return threadIdx.x & ((1 << bits) - 1); }

  template <class Span>
  __device__ Column<Span> column(int first_tile, int outers, int inners) const {
    const int number = ((first_tile + blockIdx.y) << bits) + lane();
    const int outer = outers == 1 ? 0 : number / lanes;
    return {outer, Span::first_of(number - outer * lanes, line_bits), line_bits, outers, inners};
  }

  __device__ WorkItem item(const WorkItem* work) const {
    const int i = blockIdx.x * (kBlock >> bits) + (threadIdx.x >> bits);
    return i < items ? work[i] : WorkItem{};
  }
};

template <class A>
struct Partials {
  A* values;        // [slots, outputs, columns]
  int32_t* counts;  // [slots]
};

// A lane's share of one row's statistics.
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

  __device__ void apply_epilogue(const SpmmArgs& args, int row, int column) {
    if (!args.epilogue.row_scale && !args.epilogue.addend.data) return;
    const A scale =
        args.epilogue.row_scale ? __ldg(static_cast<const A*>(args.epilogue.row_scale) + row) : 1;
    const auto addend = args.epilogue.addend.data
                            ? span.read(args.epilogue.addend.at<T>(row, 0, column),
                                        args.epilogue.addend.inner_stride)
                            : Pack<T, V>{};
    const A factor = args.epilogue.addend_factor<T>();
#pragma unroll
    for (int v = 0; v < V; ++v)
      stats[v].at[0] = scale * stats[v].at[0] + factor * static_cast<A>(addend.at[v]);
  }

  __device__ void finish(const SpmmArgs& args, int row, int column, int columns) {
#pragma unroll
    for (auto& mine : stats) {
      mine = Reducer::finish(count ? mine : empty_stats<Reducer, A>(args.empty_bound));
    }
    if (std::is_same_v<Reducer, Sum> && args.shares) {
      const A divisor = greater(count, 1);
#pragma unroll
      for (auto& mine : stats) mine.at[0] /= divisor;
      if (column == 0) static_cast<A*>(args.shares)[row] = 1 / divisor;
    }
    if constexpr (std::is_same_v<Reducer, Sum>) apply_epilogue(args, row, column);
    const int64_t at = int64_t{row} * columns + column;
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
    spmm_chunks(const __grid_constant__ SpmmArgs args, Subwarps subwarps, Partials<A> partials,
                int first_tile) {
  using T = typename Reader::Element;
  const EdgeTerms& terms = args.terms;
  const WorkItem chunk = subwarps.item(args.csr.work);
  using Span = typename Reader::Span;
  const auto place = subwarps.column<Span>(first_tile, terms.outer, terms.inner);
  const Reader reader(terms, place, chunk.row);

  if (std::is_same_v<Reducer, Sum> && chunk.row >= 0) {
    if (args.epilogue.addend.row_bytes)
      prefetch(args.epilogue.addend.at<T>(chunk.row, 0, place.inner));
    if (args.epilogue.row_scale)
      prefetch(static_cast<const A*>(args.epilogue.row_scale) + chunk.row);
  }

  State<T, Span, Reducer> state(place.span);
  const auto add = [&](const auto& rows, Finders finders) {
    const auto values = reader.read(terms, rows, finders);
#pragma unroll
    for (int e = 0; e < Reader::kInFlight; ++e) {
      if (!values.counts[e]) continue;
      ++state.count;
      values.evaluate(terms, e, [&](int v, A weight, A value) {
        state.stats[v] = Reducer::merge(state.stats[v], Reducer::template term<T>(weight, value));
      });
    }
  };
  row_loop<typename Reader::Rows, Reader::kInFlight>(terms, chunk.begin, chunk.end,
                                                     1 << subwarps.bits, add);

  if (chunk.row < 0 || !place.inside) return;
  const int column = place.outer * terms.inner + place.inner, columns = terms.outer * terms.inner;
  if (chunk.slot < 0) return state.finish(args, chunk.row, column, columns);
#pragma unroll
  for (int k = 0; k < Reducer::kOutputs; ++k) {
    const int64_t line = int64_t{chunk.slot} * Reducer::kOutputs + k;
    state.template store<A, false>(k, partials.values, line * columns + column);
  }
  if (column == 0) partials.counts[chunk.slot] = state.count;
}

template <class T, int V, class Reducer, class A = Accumulator<T>>
__global__ void __launch_bounds__(kBlock)
    merge_chunks(const __grid_constant__ SpmmArgs args, Subwarps subwarps, Partials<A> partials,
                 int first_tile) {
  constexpr int kOutputs = Reducer::kOutputs, kInFlight = 8 / kOutputs;
  const WorkItem split = subwarps.item(args.csr.work + args.csr.chunks());
  const int columns = args.terms.outer * args.terms.inner;
  const auto place = subwarps.column<Packed<V>>(first_tile, 1, columns);
  const int column = place.inner;
  if (split.row < 0 || !place.inside) return;

  State<T, Packed<V>, Reducer> state(place.span);
  const int first = args.csr.block_of(split.begin), last = args.csr.block_of(split.end - 1);
#pragma unroll 1
  for (int block = first; block <= last; block += kInFlight) {
    Pack<A, V> parts[kInFlight][kOutputs];
    int counts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int slot = slot_in(lesser(block + i, last), first);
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
  state.finish(args, split.row, column, columns);
}

}  // namespace gnnlayers::cuda
