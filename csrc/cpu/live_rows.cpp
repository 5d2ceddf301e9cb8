#include "common/live_rows.h"

#include <algorithm>
#include <stdexcept>

#include "cpu/elements.h"
#include "cpu/parallel.h"

namespace gnnlayers {

void live_index(const LiveIndexArgs& args, const Context&) {
  bool in_range = true;
  for (int64_t i = 0; i < int64_t{args.rows} * args.width; ++i) in_range &= args.write(i);
  if (!in_range) throw std::out_of_range("an index of a captured step is out of range");
}

// A task owns one part of the rows.
void table_sum(const TableSumArgs& args, const Context& context) {
  using namespace cpu;
  const int64_t width = args.width, size = args.entries * width;
  const int threads = task_count(args.rows * width, kElementsPerTask, context.threads);
  GNN_ISA::dispatch_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    using A = Accumulator<T>;
    parallel_for(args.parts, threads, [&](int part) {
      A* table = static_cast<A*>(args.sums) + part * size;
      std::fill_n(table, size, A(0));
      for (int row = args.first_row(part); row < args.first_row(part + 1); ++row) {
        const int entry = guarded_row(args.index, row, args.entries);
        const T* x = static_cast<const T*>(args.x) + row * width;
        for (int i = 0; entry >= 0 && i < width; ++i) table[entry * width + i] += A(x[i]);
      }
    });
  });
}

}  // namespace gnnlayers
