// The relate kernel. A task owns a run of whole groups in one member of the batch, and walks a
// group's edges once for each cache line of columns, which it sums in registers. Half types arrive
// as float32, since a row is read many times.
#include <stdexcept>

#include "common/relate_passes.h"
#include "cpu/isa.h"
#include "cpu/lanes.h"
#include "cpu/parallel.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

template <class Pass>
__attribute__((flatten)) void run_groups(const RelateArgs args, int batch, int first, int last) {
  using A = typename Pass::A;
  constexpr int kColumns = Pass::Lane::kColumns, kLookAhead = 8;
  const int32_t* offsets = args.grouping.offsets;
  const A* weights = static_cast<const A*>(args.weight);
  const int columns = args.width / Pass::kParts, far = args.grouping.positions - 1;

  for (int group = first; group < last; ++group) {
    for (int next = 0; next < columns; next += kColumns) {
      // The last lane overlaps the one before it, and writes the same values there.
      const typename Pass::Place place{batch, lesser(next, columns - kColumns), args.width};
      const Pass pass(args, place, group);
      typename Pass::State state;
      state.clear();
      for (int position = offsets[group]; position < offsets[group + 1]; ++position) {
        const int ahead = lesser(position + kLookAhead, far);
        __builtin_prefetch(place.template in<A>(args.first, args.first.index[ahead]));
        const A* slopes = place.template in<A>(args.second, args.second.index[ahead]);
        for (int k = 0; k < Pass::kSecondBlocks; ++k) __builtin_prefetch(slopes + k * args.width);

        const int a = args.first.row(position), b = args.second.row(position);
        if ((a | b) < 0) continue;
        pass.add(args, pass.read(args, a, b), weights ? weights[position] : 1, state);
      }
      pass.finish(args, state, group);
    }
  }
}

// Calls body with the widest lane that fits a part of a row, then the relation and the aggregate.
template <class Body>
void dispatch_lane(const RelateArgs& args, Body body) {
  const auto with = [&](auto element) {
    using A = decltype(element);
    dispatch_relation(args, [&](auto relation, auto aggregate) {
      constexpr int kParts = decltype(relation)::kParts;
      using Wide = Lane<A, kVectorBytes, greater(64 / kVectorBytes / kParts, 1)>;
      const int columns = args.width / kParts;
      if (columns >= Wide::kColumns) return body(Wide{}, relation, aggregate);
      if constexpr (sizeof(A) == 4) {
        if (columns >= 4) return body(Lane<A, 16>{}, relation, aggregate);
      }
      body(ScalarLane<A>{}, relation, aggregate);
    });
  };
  if (args.dtype == DType::kFloat32) return with(0.f);
  if (args.dtype == DType::kFloat64) return with(0.);
  throw std::logic_error("gnnlayers: the CPU relates float32 and float64 only");
}

template <class A>
RelateArgs arrange(const RelateArgs& args, const Context& context) {
  if (!args.weighs_edges()) return args;
  const int64_t positions = args.grouping.positions;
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
void run(const RelateArgs& given, const Context& context) {
  const RelateArgs args = given.dtype == DType::kFloat64 ? arrange<double>(given, context)
                                                         : arrange<float>(given, context);
  const Grouping& grouping = args.grouping;
  const int64_t elements = (int64_t{grouping.positions} + grouping.groups) * args.width;
  const int runs = task_count(elements, kElementsPerTask, 8 * context.threads);
  const int threads = task_count(elements * args.batch, kElementsPerTask, context.threads);
  dispatch_lane(args, [&](auto... parts) {
    parallel_for(int64_t{runs} * args.batch, threads, [&](int64_t task) {
      run_groups<Pass<decltype(parts)...>>(args, task / runs,
                                           first_group(grouping, task % runs, runs),
                                           first_group(grouping, task % runs + 1, runs));
    });
  });
}

template <class Lane, class Relation, class Aggregate>
__attribute__((flatten)) void weigh_edges(const RelateArgs& args, int first, int last) {
  using A = typename Lane::Scalar;
  using Whole = GradientPass<Lane, Relation, Aggregate>;
  using Rest = GradientPass<ScalarLane<A>, Relation, Aggregate>;
  const int columns = args.width / Relation::kParts;
  for (int position = first; position < last; ++position) {
    const WeighedEdge edge(args, position);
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

void relate(const RelateArgs& args, const Context& context) {
  if (args.step == RelateStep::kAggregate) return run<AggregatePass>(args, context);
  if (args.step == RelateStep::kGradient) return run<GradientPass>(args, context);
  const int64_t positions = args.grouping.positions;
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
