// The map kernel. A task owns a run of edges.
#include "cpu/isa.h"
#include "cpu/messages.h"
#include "cpu/parallel.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

template <class T>
void map_edges(const MapArgs& args, int first, int last) {
  using A = Accumulator<T>;
  const int outers = args.terms.outer, inners = args.terms.inner;
  MessageReader<T> reader(args.terms, args.edges);
  alignas(64) A buffer[kSlab], ones[kSlab];
  fill(ones, kSlab, A(1));

  for (int edge = first; edge < last; ++edge) {
    for (int outer = 0; outer < outers; ++outer) {
      const int64_t line = int64_t{edge} * outers + outer;
      A sum = 0;
      for (int inner = 0; inner < inners; inner += kSlab) {
        const Slab slab{outer, inner, lesser(kSlab, inners - inner)};
        const auto term = reader.read(edge, slab);
        const A* factor = args.factor.data ? reader.load(args.factor, edge, slab, buffer) : ones;
        const int width = term.values && factor ? slab.width : 0;
        if (args.summed) {
#pragma omp simd reduction(+ : sum)
          for (int i = 0; i < width; ++i) sum += term.weight * term.values[i] * factor[i];
          continue;
        }
#pragma omp simd
        for (int i = 0; i < width; ++i) buffer[i] = term.weight * term.values[i] * factor[i];
        if (width == 0) fill(buffer, slab.width, A(0));
        convert(buffer, slab.width, static_cast<T*>(args.out) + line * inners + inner);
      }
      if (args.summed) static_cast<A*>(args.out)[line] = sum;
    }
  }
}

}  // namespace

void map(const MapArgs& args, const Context& context) {
  const int64_t edges = args.edges, elements = edges * args.terms.outer * args.terms.inner;
  const int tasks = task_count(elements, kElementsPerTask, 4 * context.threads);
  dispatch_dtype(args.terms.dtype, [&](auto element) {
    parallel_for(tasks, context.threads, [&](int64_t task) {
      map_edges<decltype(element)>(args, edges * task / tasks, edges * (task + 1) / tasks);
    });
  });
}

}  // namespace gnnlayers::cpu::GNN_ISA
