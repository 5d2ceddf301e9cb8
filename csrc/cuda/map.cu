// The map kernel. A team owns one (edge, outer) line, and its lanes stride over the inner axis.
#include "common/kernels.h"
#include "cuda/messages.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

// A lane has kPacks loads of each operand in flight.
template <class Edge, int kPacks>
__global__ void __launch_bounds__(kThreads)
    map_edges(const __grid_constant__ MapArgs args, int bits) {
  using T = typename Edge::Element;
  using A = typename Edge::A;
  constexpr int V = Edge::kWidth;
  const EdgeTerms& terms = args.terms;
  const int64_t line = thread_index() >> bits;
  const int lane = threadIdx.x & ((1 << bits) - 1), step = V << bits;
  const bool exists = line < int64_t{args.edges} * terms.outer;

  A sum = 0;
  if (exists) {
    const int position = terms.outer == 1 ? line : line / terms.outer;
    const int outer = line - int64_t{position} * terms.outer;
    const int factor_row = args.factor.row(position);
    typename Edge::Rows rows;
    rows.find(terms, position);
    if (factor_row < 0) rows.message.lhs = -1;
#pragma unroll 1
    for (int first = lane * V; first < terms.inner; first += kPacks * step) {
      Edge edges[kPacks];
      Pack<T, V> factors[kPacks];
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        const Column column{outer, first + p * step < terms.inner ? first + p * step : first};
        edges[p].load(terms, rows, ThisLane{}, column);
        edges[p].weigh(terms, rows, ThisLane{}, column);
        if (edges[p].counts && args.factor.data) {
          factors[p] = load_pack<T, V>(args.factor, factor_row, column);
        }
      }
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        if (first + p * step >= terms.inner) break;
        Pack<T, V> out{};
        if (edges[p].counts) {
          edges[p].evaluate(terms, [&](int v, A weight, A value) {
            const A factor = args.factor.data ? static_cast<A>(factors[p].at[v]) : A(1);
            sum += weight * value * factor;
            out.at[v] = static_cast<T>(weight * value * factor);
          });
        }
        T* to = static_cast<T*>(args.out) + (line * terms.inner + first + p * step);
        if (!args.summed) *reinterpret_cast<Pack<T, V>*>(to) = out;
      }
    }
  }
  if (!args.summed) return;
  for (int gap = (1 << bits) / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(kAllLanes, sum, gap);
  if (exists && lane == 0) static_cast<A*>(args.out)[line] = sum;
}

template <class Edge>
void launch_map(const MapArgs& args, const Context& context) {
  const int packs = args.terms.inner / Edge::kWidth;
  const auto run = [&](auto kernel, int bits) {
    const int64_t lines = int64_t{args.edges} * args.terms.outer;
    launch(kernel, threads_for(lines << bits), context, args, bits);
  };
  if constexpr (!Edge::kHasGate) {
    const int v = getenv("GNN_V") ? atoi(getenv("GNN_V")) : 0;
    if (v == 1 && packs >= 2) return run(map_edges<Edge, 2>, team_bits(packs / 2));
    if (v == 2 && packs >= 8) return run(map_edges<Edge, 2>, team_bits(packs / 4));
    if (v == 0 && packs >= 8) return run(map_edges<Edge, 4>, team_bits(divide_up(packs, 4)));
  }
  run(map_edges<Edge, 1>, team_bits(packs));
}

}  // namespace
}  // namespace cuda

void map(const MapArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  dispatch_dtype(args.terms.dtype, [&](auto element) {
    dispatch_edge_value<decltype(element)>(
        args.terms, args.factor, [&](auto edge) { launch_map<decltype(edge)>(args, context); });
  });
}

}  // namespace gnnlayers
