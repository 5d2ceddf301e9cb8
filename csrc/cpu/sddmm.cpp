// SDDMM. A task owns a run of edges.
#include "cpu/isa.h"
#include "cpu/messages.h"
#include "cpu/parallel.h"
#include "cpu/run.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

// A dot product gains less from a run, since it stores no row.
constexpr int kWidestRun = 64, kWidestSummedRun = 48;

// Of a row that can be read in whole vectors.
template <class A>
GNN_INLINE A sum_of(const A* values, int width) {
  using Words = Lane<A, kVectorBytes>;
  typename Words::Word sums{}, numbers;
  for (int i = 0; i < Words::kColumns; ++i) numbers[i] = i;
  for (int i = 0; i < width; i += Words::kColumns) {
    sums += numbers < A(width - i) ? Words::widened(values + i) : typename Words::Word{};
  }
  return Words::sum(sums);
}

template <class T>
__attribute__((flatten)) void sddmm_edges(const SddmmArgs& args, int first, int last) {
  using A = Accumulator<T>;
  const int outers = args.terms.outer, inners = args.terms.inner;
  MessageReader<T> reader(args.terms, args.edges);
  alignas(64) A buffer[kTile] = {}, ones[kTile];
  fill(ones, kTile, A(1));

  for (int edge = first; edge < last; ++edge) {
    for (int outer = 0; outer < outers; ++outer) {
      const int64_t line = int64_t{edge} * outers + outer;
      A sum = 0;
      for (int inner = 0; inner < inners; inner += kTile) {
        const Tile tile{outer, inner, lesser(kTile, inners - inner)};
        reader.look_ahead(args.factor, edge, tile);
        const auto term = reader.read(edge, tile);
        const A* factor = args.factor.data ? reader.load(args.factor, edge, tile, buffer) : ones;
        const bool counts = term.values && factor;
        if (counts) {
#pragma omp simd
          for (int i = 0; i < tile.width; ++i) buffer[i] = term.weight * term.values[i] * factor[i];
        }
        if (args.summed) {
          if (counts) sum += sum_of(buffer, tile.width);
          continue;
        }
        if (!counts) fill(buffer, tile.width, A(0));
        convert(buffer, tile.width, static_cast<T*>(args.out) + line * inners + inner);
      }
      if (args.summed) static_cast<A*>(args.out)[line] = sum;
    }
  }
}

template <class T>
GNN_INLINE void store_rows(Run<T>& run, int count, int width, T* out, int64_t pitch) {
  using A = Accumulator<T>;
  if (std::memchr(run.counts, false, count)) {
    for (int i = 0; i < count; ++i) fill(run.values + i * width, run.counts[i] ? 0 : width, A(0));
  }
  if (pitch == width) return convert(run.values, count * width, out);
  with_widest_lane<A>(width, [&](auto lane) {
    for (int i = 0; i < count; ++i) lane.copy_row(run.values + i * width, width, out + i * pitch);
  });
}

template <class T>
__attribute__((flatten)) void sddmm_runs(const SddmmArgs& args, int first, int last) {
  using A = Accumulator<T>;
  const int64_t outers = args.terms.outer;
  const int width = args.terms.inner;
  Run<T> run(args.terms, args.edges);
  for (int count, most = run.most_edges(); (count = lesser(most, last - first)) > 0;
       first += count) {
    for (int outer = 0; outer < outers; ++outer) {
      run.read(first, count, outer), run.weigh();
      if (args.factor.data) run.multiply(args.factor);
      const int64_t line = first * outers + outer;
      if (!args.summed) {
        store_rows(run, count, width, static_cast<T*>(args.out) + line * width, outers * width);
        continue;
      }
      A* sums = static_cast<A*>(args.out) + line;
      for (int i = 0; i < count; ++i) {
        const A sum = width == 1 ? run.values[i] : sum_of(run.values + i * width, width);
        sums[i * outers] = run.counts[i] ? sum : 0;
      }
    }
  }
}

}  // namespace

void sddmm(const SddmmArgs& args, const Context& context) {
  const int inners = args.terms.inner;
  const int64_t edges = args.edges, elements = edges * args.terms.outer * (inners + kLineCost);
  const int tasks = task_count(elements, kElementsPerTask, 4 * context.threads);
  const bool is_narrow = 0 < inners && inners <= (args.summed ? kWidestSummedRun : kWidestRun);
  dispatch_dtype(args.terms.dtype, [&](auto element) {
    using T = decltype(element);
    const auto run = is_narrow ? sddmm_runs<T> : sddmm_edges<T>;
    parallel_for(tasks, context.threads, [&](int64_t task) {
      run(args, edges * task / tasks, edges * (task + 1) / tasks);
    });
  });
}

}  // namespace gnnlayers::cpu::GNN_ISA
