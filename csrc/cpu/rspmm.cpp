// The rspmm kernel. A task owns a run of whole rows in one member of the batch, and walks a
// row's edges once for each cache line of columns, which it sums in registers. Half types arrive
// as float32, since a row is read many times.
#include <stdexcept>

#include "common/rspmm_passes.h"
#include "cpu/isa.h"
#include "cpu/lanes.h"
#include "cpu/parallel.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

template <class Pass>
__attribute__((flatten)) void run_rows(const RspmmArgs args, int batch, int first, int last) {
  using A = typename Pass::A;
  constexpr int kColumns = Pass::Lane::kColumns, kLookAhead = 8;
  const int32_t* rowptr = args.csr.rowptr;
  const A* weights = static_cast<const A*>(args.weight);
  const int columns = args.width / Pass::kParts, far = args.csr.positions - 1;

  for (int row = first; row < last; ++row) {
    for (int next = 0; next < columns; next += kColumns) {
      // The last lane overlaps the one before it, and writes the same values there.
      const typename Pass::Place place{batch, lesser(next, columns - kColumns), args.width};
      const Pass pass(args, place, row);
      typename Pass::State state;
      state.clear();
      for (int position = rowptr[row]; position < rowptr[row + 1]; ++position) {
        const int ahead = lesser(position + kLookAhead, far);
        __builtin_prefetch(place.template in<A>(args.first, args.first.index[ahead]));
        const A* coefficients = place.template in<A>(args.second, args.second.index[ahead]);
        for (int k = 0; k < Pass::kSecondBlocks; ++k)
          __builtin_prefetch(coefficients + k * args.width);

        const int a = args.first.row(position), b = args.second.row(position);
        if ((a | b) < 0) continue;
        pass.add(args, pass.read(args, a, b), weights ? weights[position] : 1, state);
      }
      pass.finish(args, state, row);
    }
  }
}

// Calls body with the widest lane that fits a part of a row, then the combine and the aggregate.
template <class Body>
void dispatch_lane(const RspmmArgs& args, Body body) {
  const auto with = [&](auto element) {
    using A = decltype(element);
    dispatch_rspmm(args, [&](auto combine, auto aggregate) {
      constexpr int kParts = decltype(combine)::kParts;
      using Wide = Lane<A, kVectorBytes, greater(64 / kVectorBytes / kParts, 1)>;
      const int columns = args.width / kParts;
      if (columns >= Wide::kColumns) return body(Wide{}, combine, aggregate);
      if constexpr (sizeof(A) == 4) {
        if (columns >= 4) return body(Lane<A, 16>{}, combine, aggregate);
      }
      body(ScalarLane<A>{}, combine, aggregate);
    });
  };
  if (args.dtype == DType::kFloat32) return with(0.f);
  if (args.dtype == DType::kFloat64) return with(0.);
  throw std::logic_error("gnnlayers: the CPU's rspmm takes float32 and float64 only");
}

template <class A>
RspmmArgs arrange(const RspmmArgs& args, const Context& context) {
  if (!args.weighs_edges()) return args;
  const int64_t positions = args.csr.positions;
  int32_t* rows = args.mask ? context.workspace<int32_t>(positions) : nullptr;
  A* weights = args.weight ? context.workspace<A>(positions) : nullptr;
  const int tasks = task_count(positions, kElementsPerTask, context.threads);
  parallel_for(tasks, context.threads, [&](int64_t task) {
    for (int at = positions * task / tasks; at < positions * (task + 1) / tasks; ++at) {
      args.arrange(at, rows, weights);
    }
  });
  return args.arranged(rows, weights);
}

template <template <class...> class Pass>
void run(const RspmmArgs& given, const Context& context) {
  const RspmmArgs args = given.dtype == DType::kFloat64 ? arrange<double>(given, context)
                                                        : arrange<float>(given, context);
  const Csr& csr = args.csr;
  const int64_t elements = (int64_t{csr.positions} + csr.rows) * args.width;
  const int runs = task_count(elements, kElementsPerTask, 8 * context.threads);
  const int threads = task_count(elements * args.batch, kElementsPerTask, context.threads);
  dispatch_lane(args, [&](auto... parts) {
    parallel_for(int64_t{runs} * args.batch, threads, [&](int64_t task) {
      run_rows<Pass<decltype(parts)...>>(args, task / runs, first_row(csr, task % runs, runs),
                                         first_row(csr, task % runs + 1, runs));
    });
  });
}

template <class Lane, class Combine, class Aggregate>
__attribute__((flatten)) void weigh_edges(const RspmmArgs& args, int first, int last) {
  using A = typename Lane::Scalar;
  using Whole = BackwardPass<Lane, Combine, Aggregate>;
  using Rest = BackwardPass<ScalarLane<A>, Combine, Aggregate>;
  const int columns = args.width / Combine::kParts;
  for (int position = first; position < last; ++position) {
    const WeightedEdge edge(args, position);
    typename Lane::Word sums{};
    A rest = 0;
    for (int batch = 0; edge.counts && batch < args.batch; ++batch) {
      int column = 0;
      for (; column + Lane::kColumns <= columns; column += Lane::kColumns) {
        sums += edge.gradient<Whole>(args, batch, column);
      }
      for (; column < columns; ++column) rest += edge.gradient<Rest>(args, batch, column);
    }
    static_cast<A*>(args.out)[edge.edge] = Lane::sum(sums) + rest;
  }
}

}  // namespace

void rspmm(const RspmmArgs& args, const Context& context) {
  if (args.step == RspmmStep::kForward) return run<ForwardPass>(args, context);
  if (args.step == RspmmStep::kBackward) return run<BackwardPass>(args, context);
  const int64_t positions = args.csr.positions;
  const int tasks =
      task_count(positions * args.batch * args.width, kElementsPerTask, 4 * context.threads);
  dispatch_lane(args, [&](auto... parts) {
    parallel_for(tasks, context.threads, [&](int64_t task) {
      weigh_edges<decltype(parts)...>(args, positions * task / tasks,
                                      positions * (task + 1) / tasks);
    });
  });
}

}  // namespace gnnlayers::cpu::GNN_ISA
