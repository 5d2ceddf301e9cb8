// SDDMM. A task owns a run of edges.
#include "cpu/column.h"
#include "cpu/isa.h"
#include "cpu/messages.h"
#include "cpu/parallel.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

template <class T, bool kShort>
__attribute__((flatten)) void sddmm_edges(const SddmmArgs& args, int first, int last) {
  using A = Accumulator<T>;
  const int outers = args.terms.outer, inners = args.terms.inner;
  constexpr int kMost = Tile<T, kShort>::kMost;
  MessageReader<T, kShort> reader(args.terms, args.edges);
  alignas(64) A buffer[kMost] = {}, ones[kMost];
  fill(ones, kMost, A(1));

  for (int edge = first; edge < last; ++edge) {
    for (int outer = 0; outer < outers; ++outer) {
      const int64_t line = int64_t{edge} * outers + outer;
      A sum = 0;
      for (int inner = 0; inner < inners; inner += kTile) {
        const Tile<T, kShort> tile{outer, inner, lesser(kTile, inners - inner)};
        reader.look_ahead(args.factor, edge, tile);
        const auto term = reader.read(edge, tile);
        const A* factor = args.factor.data ? reader.load(args.factor, edge, tile, buffer) : ones;
        const bool counts = term.values && factor;
        if (counts) {
#pragma omp simd
          for (int i = 0; i < tile.span(); ++i)
            buffer[i] = term.weight * term.values[i] * factor[i];
        }
        if (args.summed) {
          if (counts) sum += tile.sum(buffer);
          continue;
        }
        if (!counts) fill(buffer, tile.span(), A(0));
        tile.store(buffer, static_cast<T*>(args.out) + line * inners + inner);
      }
      if (args.summed) static_cast<A*>(args.out)[line] = sum;
    }
  }
}

template <class T>
__attribute__((flatten)) void sddmm_columns(const SddmmArgs& args, int first, int last) {
  using A = Accumulator<T>;
  const int64_t outers = args.terms.outer;
  Column<T> column;
  alignas(64) A factors[column.kRun];
  for (int count; (count = lesser(column.kRun, last - first)) > 0; first += count) {
    for (int outer = 0; outer < outers; ++outer) {
      column.read(args.terms, first, count, outer), column.template gather<T>(args.factor, factors);
      const auto write = [&](auto* out) {
        for (int i = 0; i < count; ++i) {
          const A value = column.counts[i] ? column.weights[i] * column.values[i] * factors[i] : 0;
          convert(&value, 1, out + (first + i) * outers + outer);
        }
      };
      args.summed ? write(static_cast<A*>(args.out)) : write(static_cast<T*>(args.out));
    }
  }
}

}  // namespace

void sddmm(const SddmmArgs& args, const Context& context) {
  const int64_t edges = args.edges,
                elements = edges * args.terms.outer * (args.terms.inner + kLineCost);
  const int tasks = task_count(elements, kElementsPerTask, 4 * context.threads);
  dispatch_dtype(args.terms.dtype, [&](auto element) {
    using T = decltype(element);
    const auto run = args.terms.inner == 1     ? sddmm_columns<T>
                     : is_short<T>(args.terms) ? sddmm_edges<T, kMasksLanes>
                                               : sddmm_edges<T, false>;
    parallel_for(tasks, context.threads, [&](int64_t task) {
      run(args, edges * task / tasks, edges * (task + 1) / tasks);
    });
  });
}

}  // namespace gnnlayers::cpu::GNN_ISA
