// graph_norm. A task owns a run of the graphs, and its loops run along the channels.
#include "common/graph_norm.h"

#include <algorithm>

#include "cpu/elements.h"
#include "cpu/parallel.h"

namespace gnnlayers {
namespace {

template <class A>
struct Thread {
  const GraphNormArgs& args;
  int begin, end;

  template <class Visit>
  GNN_INLINE void each_element(Visit visit) const {
    const int width = args.width;
    for (int position = begin; position < end; ++position) {
      const int64_t row = args.row_at(position);
#pragma omp simd
      for (int c = 0; c < width; ++c) visit(row + c, c);
    }
  }

  template <class Term>
  GNN_INLINE void sum_rows(A* into, Term term) const {
    std::fill_n(into, args.width, 0);
    each_element([=](int64_t at, int c) { into[c] += term(at, c); });
  }

  template <class Visit>
  GNN_INLINE void each_channel(Visit visit) const {
    for (int c = 0; c < args.width; ++c) visit(c);
  }

  template <class Term>
  GNN_INLINE A channel_mean(Term term) const {
    A sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int c = 0; c < args.width; ++c) sum += term(c);
    return sum / args.width;
  }
};

template <class T>
__attribute__((flatten)) void normalize(const GraphNormArgs args, int first, int last) {
  for (int graph = first; graph < last; ++graph) {
    const Thread<Accumulator<T>> team{args, args.rowptr[graph], args.rowptr[graph + 1]};
    const GraphNorm<T> norm(args, graph);
    args.sums ? norm.backward(team) : norm.forward(team);
  }
}

}  // namespace

void graph_norm(const GraphNormArgs& args, const Context& context) {
  using namespace cpu;
  const int64_t graphs = args.graphs;
  const int tasks =
      task_count(int64_t{args.rows} * args.width, kElementsPerTask, 4 * context.threads);
  GNN_ISA::dispatch_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_for(tasks, context.threads, [&](int64_t task) {
      normalize<T>(args, graphs * task / tasks, graphs * (task + 1) / tasks);
    });
    for (int position = args.rowptr[graphs]; position < args.rows; ++position)
      std::fill_n(static_cast<T*>(args.out) + args.row_at(position), args.width, T(0));
  });
}

}  // namespace gnnlayers
