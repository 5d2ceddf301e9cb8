// The reduce kernel. A task owns a run of whole groups, so results do not depend on the threads.
#include "cpu/column.h"
#include "cpu/isa.h"
#include "cpu/messages.h"
#include "cpu/parallel.h"
#include "cpu/sum_copies.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

// A slab of one group's statistics, each in a row of its own.
template <class A, int kOutputs, int kMost>
struct State {
  alignas(64) A rows[kOutputs][kMost];

  // Replaces the statistics of each column i by next(i, statistics).
  template <class Next>
  GNN_INLINE void update(int width, Next next) {
#pragma GCC ivdep
    for (int i = 0; i < width; ++i) {
      Stats<A, kOutputs> stats;
#pragma GCC unroll 4
      for (int k = 0; k < kOutputs; ++k) stats.at[k] = rows[k][i];
      stats = next(i, stats);
#pragma GCC unroll 4
      for (int k = 0; k < kOutputs; ++k) rows[k][i] = stats.at[k];
    }
  }
};

template <class Reducer, class T, bool kShort>
__attribute__((flatten)) void reduce_groups(const ReduceArgs& args, int first, int last,
                                            Slab<T, kShort> slab) {
  using A = Accumulator<T>;
  const int32_t* offsets = args.grouping.offsets;
  const auto empty = empty_stats<Reducer, A>(args.empty_bound);
  MessageReader<T, kShort> reader(args.terms, args.grouping.positions);
  State<A, Reducer::kOutputs, Slab<T, kShort>::kMost> state;

  for (int group = first; group < last; ++group) {
    int count = 0;
    state.update(slab.span(), [](int, auto) { return Reducer::template identity<A>(); });
    for (int position = offsets[group]; position < offsets[group + 1]; ++position) {
      const auto term = reader.read(position, slab);
      if (!term.values) continue;
      ++count;
      state.update(slab.span(), [=](int i, auto stats) {
        return Reducer::merge(stats, Reducer::template term<T>(term.weight, term.values[i]));
      });
    }
    if (count == 0) state.update(slab.span(), [=](int, auto) { return empty; });
    state.update(slab.span(), [](int, auto stats) { return Reducer::finish(stats); });
    if (args.shares) {
      const A divisor = greater(count, 1);
      for (int i = 0; i < slab.span(); ++i) state.rows[0][i] /= divisor;
      static_cast<A*>(args.shares)[group] = 1 / divisor;
    }
    if (args.scale) {
      for (int i = 0; i < slab.span(); ++i)
        state.rows[0][i] *= static_cast<const A*>(args.scale)[group];
    }
    if (args.start.data) {
      alignas(64) A buffer[Slab<T, kShort>::kMost];
      const A* start = reader.load_row(args.start, group, slab, buffer);
      state.update(slab.span(), [=, factor = args.start_factor<T>()](int i, auto stats) {
        return stats.at[0] += factor * start[i], stats;
      });
    }
    const int64_t at =
        (int64_t{group} * args.terms.outer + slab.outer) * args.terms.inner + slab.inner;
    for (int k = 0; k < Reducer::kOutputs; ++k) {
      k < Reducer::kNarrow ? slab.store(state.rows[k], static_cast<T*>(args.out[k]) + at)
                           : slab.store(state.rows[k], static_cast<A*>(args.out[k]) + at);
    }
  }
}

template <class Reducer, class T>
__attribute__((flatten)) void reduce_column(const ReduceArgs& args, int first, int last,
                                            int outer) {
  using A = Accumulator<T>;
  const int32_t* offsets = args.grouping.offsets;
  const A factor = args.start_factor<T>();
  Column<T> column;
  for (int group = first, begin = 0, end = 0; group < last; ++group) {
    int count = 0;
    auto stats = Reducer::template identity<A>();
    for (int position = offsets[group]; position < offsets[group + 1]; ++position) {
      if (position >= end) {
        begin = position, end = begin + lesser(column.kRun, offsets[last] - begin);
        column.read(args.terms, begin, end - begin, outer);
      }
      const int i = position - begin;
      if (!column.counts[i]) continue;
      ++count;
      stats = Reducer::merge(stats, Reducer::template term<T>(column.weights[i], column.values[i]));
    }
    stats = Reducer::finish(count ? stats : empty_stats<Reducer, A>(args.empty_bound));
    if (args.shares) {
      const A divisor = greater(count, 1);
      stats.at[0] /= divisor, static_cast<A*>(args.shares)[group] = 1 / divisor;
    }
    if (args.scale) stats.at[0] *= static_cast<const A*>(args.scale)[group];
    if (args.start.data) stats.at[0] += factor * static_cast<A>(*args.start.at<T>(group, outer, 0));
    const int64_t at = int64_t{group} * args.terms.outer + outer;
    for (int k = 0; k < Reducer::kOutputs; ++k) {
      k < Reducer::kNarrow ? convert(stats.at + k, 1, static_cast<T*>(args.out[k]) + at)
                           : convert(stats.at + k, 1, static_cast<A*>(args.out[k]) + at);
    }
  }
}

}  // namespace

void reduce(const ReduceArgs& args, const Context& context) {
  const Grouping& grouping = args.grouping;
  const int outers = args.terms.outer, inners = args.terms.inner;
  const int64_t lines = (int64_t{grouping.positions} + grouping.groups) * outers;
  const int tasks = task_count(lines * (inners + kLineCost), kElementsPerTask, 8 * context.threads);
  dispatch_dtype(args.terms.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_for(tasks, context.threads, [&](int64_t task) {
      const int first = first_group(grouping, task, tasks);
      const int last = first_group(grouping, task + 1, tasks);
      if (sums_copies(args)) return sum_copies<T>(args, first, last);
      dispatch_reducer(args.reducer, [&](auto reducer) {
        for_each_slab<T>(args.terms, [&](auto slab) {
          inners == 1 ? reduce_column<decltype(reducer), T>(args, first, last, slab.outer)
                      : reduce_groups<decltype(reducer)>(args, first, last, slab);
        });
      });
    });
  });
}

}  // namespace gnnlayers::cpu::GNN_ISA
