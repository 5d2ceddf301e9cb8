// SpMM. A task owns a run of whole rows, so results do not depend on the threads.
#include "cpu/isa.h"
#include "cpu/messages.h"
#include "cpu/parallel.h"
#include "cpu/run.h"
#include "cpu/sum_copies.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

constexpr int kWidestRun = 31;

// Their terms are rounded. Here that is done beforehand, in a loop of its own.
template <class Reducer, class T>
constexpr bool kRounds =
    sizeof(T) < sizeof(Accumulator<T>) &&
    (std::is_same_v<Reducer, Counted<Min>> || std::is_same_v<Reducer, Counted<Max>>);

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
#pragma GCC unroll 1  // or a loop of one vector is unrolled first, and stays scalar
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

// Stores a row's sums from element `at` on, as means or with the epilogue if the call has those.
template <class T, class Lane, class A>
GNN_INLINE void finish_sums(const SpmmArgs& args, Lane lane, const A* sums, int row, int count,
                            Tile tile, int64_t at) {
  const Epilogue& epilogue = args.epilogue;
  const A divisor = greater(count, 1), factor = epilogue.addend_factor<T>();
  const bool is_mean = args.shares, broadcasts = epilogue.addend.inner_stride == 0;
  const A scale = epilogue.row_scale ? static_cast<const A*>(epilogue.row_scale)[row] : 1;
  const T* addend =
      epilogue.addend.data ? epilogue.addend.at<T>(row, tile.outer, tile.inner) : nullptr;
  if (is_mean) static_cast<A*>(args.shares)[row] = 1 / divisor;
  lane.for_each_word(tile.width, [=, out = static_cast<T*>(args.out[0]) + at](int column) {
    auto sum =
        scale * (is_mean ? lane.widened(sums + column) / divisor : lane.widened(sums + column));
    if (addend) {
      sum +=
          factor * (broadcasts ? splat<decltype(sum)>(A(*addend)) : lane.widened(addend + column));
    }
    lane.narrow(sum, out + column);
  });
}

// `term_at(position)` is an edge's `Term`, whose values can be read for `span` columns.
template <class Reducer, class T, int kMost, class TermAt>
GNN_INLINE void reduce_rows(const SpmmArgs& args, int first, int last, Tile tile, int span,
                            TermAt term_at) {
  using A = Accumulator<T>;
  const int32_t* rowptr = args.csr.rowptr;
  const auto empty = empty_stats<Reducer, A>(args.empty_bound);
  State<A, Reducer::kOutputs, kMost> state{};

  for (int row = first; row < last; ++row) {
    int count = 0;
    state.update(span, [](int, auto) { return Reducer::template identity<A>(); });
    for (int position = rowptr[row], end = rowptr[row + 1]; position < end; ++position) {
      const Term<A> term = term_at(position);
      if (!term.values) continue;
      ++count;
      state.update(span, [=](int i, auto stats) {
        return Reducer::merge(stats, Reducer::template term<A>(term.weight, term.values[i]));
      });
    }
    if (count == 0) state.update(span, [=](int, auto) { return empty; });
    state.update(span, [](int, auto stats) { return Reducer::finish(stats); });

    const int64_t at =
        (int64_t{row} * args.terms.outer + tile.outer) * args.terms.inner + tile.inner;
    with_widest_lane<A, kMost == 1 ? sizeof(A) : kVectorBytes>(tile.width, [&](auto lane) {
      if constexpr (std::is_same_v<Reducer, Sum>) {
        return finish_sums<T>(args, lane, state.rows[0], row, count, tile, at);
      }
      for (int k = 0; k < Reducer::kOutputs; ++k) {
        k < Reducer::kNarrow
            ? lane.copy_row(state.rows[k], tile.width, static_cast<T*>(args.out[k]) + at)
            : lane.copy_row(state.rows[k], tile.width, static_cast<A*>(args.out[k]) + at);
      }
    });
  }
}

template <class Reducer, class T, class A = Accumulator<T>>
__attribute__((flatten)) void reduce_wide(const SpmmArgs& args, int first, int last, int outer) {
  MessageReader<T> reader(args.terms, args.csr.positions);
  alignas(64) A buffer[kTile];
  for (int inner = 0; inner < args.terms.inner; inner += kTile) {
    const Tile tile{outer, inner, lesser(kTile, args.terms.inner - inner)};
    reduce_rows<Reducer, T, kTile>(args, first, last, tile, tile.width, [&](int position) {
      const Term<A> term = reader.template read<std::is_same_v<Reducer, Sum>>(position, tile);
      return kRounds<Reducer, T> && term.values ? Term<A>{reader.rounded(term, tile, buffer), 1}
                                                : term;
    });
  }
}

// Of at most kMost columns. If those are one vector or scalar, the statistics stay in registers.
template <class Reducer, class T, int kMost, class A = Accumulator<T>>
__attribute__((flatten)) void reduce_narrow(const SpmmArgs& args, int first, int last, int outer) {
  constexpr int kLanes = Run<T>::kLanes;
  const int width = kMost == 1 ? 1 : args.terms.inner;
  const int span = kMost <= kLanes ? kMost : divide_up(width, kLanes) * kLanes;
  Run<T> run(args.terms, args.csr.positions);
  int begin = 0, end = 0;
  reduce_rows<Reducer, T, kMost>(args, first, last, {outer, 0, width}, span, [&](int position) {
    if (position >= end) {
      begin = position, end = begin + lesser(run.most_edges(), args.csr.rowptr[last] - begin);
      run.read(begin, end - begin, outer);
      if (kRounds<Reducer, T>) run.round();
    }
    const int edge = position - begin;
    return Term<A>{run.counts[edge] ? run.values + edge * width : nullptr, run.weights[edge]};
  });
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
        using Reducer = decltype(reducer);
        constexpr int kLanes = Run<T>::kLanes;
        const auto reduce = inners == 1            ? reduce_narrow<Reducer, T, 1>
                            : inners <= kLanes     ? reduce_narrow<Reducer, T, kLanes>
                            : inners <= kWidestRun ? reduce_narrow<Reducer, T, kWidestRun + 1>
                                                   : reduce_wide<Reducer, T>;
        for (int outer = 0; outer < outers; ++outer) reduce(args, first, last, outer);
      });
    });
  });
}

}  // namespace gnnlayers::cpu::GNN_ISA
