// The reduce kernel. A task owns a run of whole groups, so results do not depend on the threads.
#include "cpu/isa.h"
#include "cpu/messages.h"
#include "cpu/parallel.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

template <class T, class Reducer>
void reduce_groups(const ReduceArgs& args, int first, int last, Slab slab) {
  using A = Accumulator<T>;
  constexpr int kOutputs = Reducer::kOutputs;
  const int32_t* offsets = args.grouping.offsets;
  MessageReader<T> reader(args.terms, args.grouping.positions);
  alignas(64) A state[kOutputs][kSlab];

  for (int group = first; group < last; ++group) {
    bool seen = false;
    for (int position = offsets[group]; position < offsets[group + 1]; ++position) {
      const auto term = reader.read(position, slab);
      if (!term.values) continue;
#pragma GCC unroll 4
      for (int k = 0; k < kOutputs; ++k) {
#pragma omp simd
        for (int i = 0; i < slab.width; ++i) {
          const A so_far = seen ? state[k][i] : Reducer::template identity<A>(k);
          state[k][i] = Reducer::merge(k, so_far, Reducer::term(k, term.weight, term.values[i]));
        }
      }
      seen = true;
    }
    const int64_t at =
        (int64_t{group} * args.terms.outer + slab.outer) * args.terms.inner + slab.inner;
    for (int k = 0; k < kOutputs; ++k) {
      if (!seen) fill(state[k], slab.width, empty_value<Reducer, A>(k, args.empty_bound));
      convert(state[k], slab.width, static_cast<T*>(args.out[k]) + at);
    }
  }
}

// The first group of `task`, when an edge and a group each cost one unit.
int first_group(const Grouping& grouping, int64_t task, int tasks) {
  const int64_t target =
      (int64_t{grouping.offsets[grouping.groups]} + grouping.groups) * task / tasks;
  int low = 0;
  for (int high = grouping.groups; low < high;) {
    const int middle = low + (high - low) / 2;
    if (int64_t{grouping.offsets[middle]} + middle < target) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace

void reduce(const ReduceArgs& args, const Context& context) {
  const Grouping& grouping = args.grouping;
  const int outers = args.terms.outer, inners = args.terms.inner;
  const int64_t elements = (int64_t{grouping.positions} + grouping.groups) * outers * inners;
  const int tasks = task_count(elements, kElementsPerTask, 8 * context.threads);
  dispatch_dtype(args.terms.dtype, [&](auto element) {
    dispatch_reducer(args.reducer, [&](auto reducer) {
      parallel_for(tasks, context.threads, [&](int64_t task) {
        const int first = first_group(grouping, task, tasks);
        const int last = first_group(grouping, task + 1, tasks);
        for (int outer = 0; outer < outers; ++outer) {
          for (int inner = 0; inner < inners; inner += kSlab) {
            const Slab slab{outer, inner, lesser(kSlab, inners - inner)};
            reduce_groups<decltype(element), decltype(reducer)>(args, first, last, slab);
          }
        }
      });
    });
  });
}

}  // namespace gnnlayers::cpu::GNN_ISA
