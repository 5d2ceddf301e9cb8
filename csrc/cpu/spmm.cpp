// SpMM. A task owns a run of whole rows, so results do not depend on the threads.
#include "cpu/column.h"
#include "cpu/isa.h"
#include "cpu/messages.h"
#include "cpu/parallel.h"
#include "cpu/sum_copies.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

// A tile of one row's statistics, each in an array of its own.
template <class A, int kOutputs, int kMost>
struct State {
  alignas(64) A rows[kOutputs][kMost];

  // Replaces the statistics of each column i by next(i, statistics).
  template <class Next>
  GNN_INLINE void update(int width, Next next) {
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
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
__attribute__((flatten)) void reduce_rows(const SpmmArgs& args, int first, int last,
                                          Tile<T, kShort> tile) {
  using A = Accumulator<T>;
  const int32_t* rowptr = args.csr.rowptr;
  const auto empty = empty_stats<Reducer, A>(args.empty_bound);
  MessageReader<T, kShort> reader(args.terms, args.csr.positions);
  State<A, Reducer::kOutputs, Tile<T, kShort>::kMost> state;

  for (int row = first; row < last; ++row) {
    int count = 0;
    state.update(tile.span(), [](int, auto) { return Reducer::template identity<A>(); });
    for (int position = rowptr[row]; position < rowptr[row + 1]; ++position) {
      const auto term = reader.template read<std::is_same_v<Reducer, Sum>>(position, tile);
      if (!term.values) continue;
      ++count;
      state.update(tile.span(), [=](int i, auto stats) {
        return Reducer::merge(stats, Reducer::template term<T>(term.weight, term.values[i]));
      });
    }
    if (count == 0) state.update(tile.span(), [=](int, auto) { return empty; });
    state.update(tile.span(), [](int, auto stats) { return Reducer::finish(stats); });
    if (args.shares) {
      const A divisor = greater(count, 1);
      for (int i = 0; i < tile.span(); ++i) state.rows[0][i] /= divisor;
      static_cast<A*>(args.shares)[row] = 1 / divisor;
    }
    if (args.epilogue.row_scale) {
      for (int i = 0; i < tile.span(); ++i)
        state.rows[0][i] *= static_cast<const A*>(args.epilogue.row_scale)[row];
    }
    if (args.epilogue.addend.data) {
      alignas(64) A buffer[Tile<T, kShort>::kMost];
      const A* addend = reader.load_row(args.epilogue.addend, row, tile, buffer);
      state.update(tile.span(), [=, factor = args.epilogue.addend_factor<T>()](int i, auto stats) {
        return stats.at[0] += factor * addend[i], stats;
      });
    }
    const int64_t at =
        (int64_t{row} * args.terms.outer + tile.outer) * args.terms.inner + tile.inner;
    for (int k = 0; k < Reducer::kOutputs; ++k) {
      k < Reducer::kNarrow ? tile.store(state.rows[k], static_cast<T*>(args.out[k]) + at)
                           : tile.store(state.rows[k], static_cast<A*>(args.out[k]) + at);
    }
  }
}

template <class Reducer, class T>
__attribute__((flatten)) void reduce_column(const SpmmArgs& args, int first, int last, int outer) {
  using A = Accumulator<T>;
  const int32_t* rowptr = args.csr.rowptr;
  const A factor = args.epilogue.addend_factor<T>();
  Column<T> column;
  for (int row = first, begin = 0, end = 0; row < last; ++row) {
    int count = 0;
    auto stats = Reducer::template identity<A>();
    for (int position = rowptr[row]; position < rowptr[row + 1]; ++position) {
      if (position >= end) {
        begin = position, end = begin + lesser(column.kRun, rowptr[last] - begin);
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
      stats.at[0] /= divisor, static_cast<A*>(args.shares)[row] = 1 / divisor;
    }
    if (args.epilogue.row_scale) stats.at[0] *= static_cast<const A*>(args.epilogue.row_scale)[row];
    if (args.epilogue.addend.data)
      stats.at[0] += factor * static_cast<A>(*args.epilogue.addend.at<T>(row, outer, 0));
    const int64_t at = int64_t{row} * args.terms.outer + outer;
    for (int k = 0; k < Reducer::kOutputs; ++k) {
      k < Reducer::kNarrow ? convert(stats.at + k, 1, static_cast<T*>(args.out[k]) + at)
                           : convert(stats.at + k, 1, static_cast<A*>(args.out[k]) + at);
    }
  }
}

}  // namespace

void spmm(const SpmmArgs& args, const Context& context) {
  const Csr& csr = args.csr;
  const int outers = args.terms.outer, inners = args.terms.inner;
  const int64_t lines = (int64_t{csr.positions} + csr.rows) * outers;
  const int tasks = task_count(lines * (inners + kLineCost), kElementsPerTask, 8 * context.threads);
  dispatch_dtype(args.terms.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_for(tasks, context.threads, [&](int64_t task) {
      const int first = first_row(csr, task, tasks);
      const int last = first_row(csr, task + 1, tasks);
      if (sums_copies(args)) return sum_copies<T>(args, first, last);
      dispatch_reducer(args.reducer, [&](auto reducer) {
        for_each_tile<T>(args.terms, [&](auto tile) {
          inners == 1 ? reduce_column<decltype(reducer), T>(args, first, last, tile.outer)
                      : reduce_rows<decltype(reducer)>(args, first, last, tile);
        });
      });
    });
  });
}

}  // namespace gnnlayers::cpu::GNN_ISA
