// gather_graphs. A task owns a run of the graphs.
#include "common/gather_graphs.h"

#include "cpu/parallel.h"

namespace gnnlayers {
namespace {

constexpr int kGraphsAhead = 4;

// A shuffled batch's graphs lie anywhere in the data set, so no hardware foresees them.
GNN_INLINE void prefetch(const Field& field, const Selection& chosen, int graph) {
  constexpr int64_t kLine = 64, kMostBytes = 8 * kLine;
  if (!field.source || graph >= chosen.graphs) return;
  const int64_t row_bytes = field.inner * field.word_bytes;
  const int64_t rows =
      chosen.offset(field.counter, graph + 1) - chosen.offset(field.counter, graph);
  for (int layer = 0; layer < field.outer; ++layer) {
    const int64_t row = layer * field.source_rows + chosen.start(field.counter, graph);
    for (int64_t at = 0; at < lesser(rows * row_bytes, kMostBytes); at += kLine)
      __builtin_prefetch(static_cast<const char*>(field.source) + row * row_bytes + at);
  }
}

}  // namespace

void gather_graphs(const GatherGraphsArgs& args, const Context& context) {
  constexpr int64_t kBytesPerTask = 1 << 19;
  int64_t bytes = 0;
  for (int k = 0; k < args.count; ++k) {
    const Field& field = args.fields[k];
    bytes += field.outer * field.rows * field.inner * field.word_bytes;
  }
  const int64_t graphs = args.chosen.graphs + 1;
  const int tasks = cpu::task_count(bytes, kBytesPerTask, lesser<int64_t>(graphs, 256));
  cpu::parallel_for(tasks, context.threads, [&](int64_t task) {
    for (int k = 0; k < args.count; ++k) {
      const Field field = args.fields[k];
      const int last = graphs * (task + 1) / tasks;
      for (int graph = graphs * task / tasks; graph < last; ++graph) {
        prefetch(field, args.chosen, graph + kGraphsAhead);
        field.write(args.chosen, graph, 0, 1);
      }
    }
  });
}

}  // namespace gnnlayers
