// The map kernel. A team owns one (edge, outer) line, and its lanes stride over the inner axis.
#include "common/kernels.h"
#include "cuda/messages.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

template <class Edge>
__global__ void __launch_bounds__(kThreads)
    map_edges(const __grid_constant__ MapArgs args, int bits) {
  using T = typename Edge::Element;
  using A = typename Edge::A;
  constexpr int V = Edge::kWidth;
  const EdgeTerms& terms = args.terms;
  const int64_t line = thread_index() >> bits;
  const int lane = threadIdx.x & ((1 << bits) - 1);
  const bool exists = line < int64_t{args.edges} * terms.outer;

  A sum = 0;
  if (exists) {
    const int position = terms.outer == 1 ? line : line / terms.outer;
    const int outer = line - int64_t{position} * terms.outer;
    const int dot_row = args.dot.row(position);
    Edge edge;
    const bool counts = edge.find(terms, position) && dot_row >= 0;
    for (int inner = lane * V; inner < terms.inner; inner += V << bits) {
      if (counts) edge.load(terms, outer, inner);
      if (!args.dot.data) {
        Pack<T, V> out;
#pragma unroll
        for (int v = 0; v < V; ++v) out.at[v] = static_cast<T>(counts ? edge.term(terms, v) : A(0));
        *reinterpret_cast<Pack<T, V>*>(static_cast<T*>(args.out) + line * terms.inner + inner) =
            out;
      } else if (counts) {
        const Pack<T, V> other = load_pack<T, V>(args.dot, dot_row, outer, inner);
#pragma unroll
        for (int v = 0; v < V; ++v) sum += edge.term(terms, v) * static_cast<A>(other.at[v]);
      }
    }
  }
  if (!args.dot.data) return;
  for (int step = (1 << bits) / 2; step > 0; step /= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, step);
  }
  if (exists && lane == 0) static_cast<A*>(args.out)[line] = sum;
}

}  // namespace
}  // namespace cuda

void map(const MapArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  dispatch_dtype(args.terms.dtype, [&](auto element) {
    dispatch_edge_value<decltype(element)>(args.terms, args.dot, [&](auto edge) {
      using Edge = decltype(edge);
      const int bits = team_bits(args.terms.inner / Edge::kWidth);
      const int64_t lines = int64_t{args.edges} * args.terms.outer;
      launch(map_edges<Edge>, threads_for(lines << bits), context, args, bits);
    });
  });
}

}  // namespace gnnlayers
