// gather_graphs, which lays some graphs of a packed data set end to end. See
// gnnlayers/graph/packed.py for what a counter, a field and a selection are.
#pragma once

#include "common/context.h"
#include "common/csr.h"

namespace gnnlayers {

// Both tables have a row for each counter, and a column for each graph and one more.
struct Selection {
  const int64_t* offsets;  // where a graph's items begin in the batch; last, their total
  const int64_t* starts;   // where they begin in the data set
  int64_t stride;
  int graphs;

  GNN_INLINE int64_t offset(int counter, int graph) const {
    return offsets[counter * stride + graph];
  }
  GNN_INLINE int64_t start(int counter, int graph) const {
    return starts[counter * stride + graph];
  }
};

// One tensor of the batch, as words [outer, rows, inner]. Rows behind the last graph's count as one
// more graph, whose source is zeros.
struct Field {
  static constexpr int kMostIncrements = 8;
  struct alignas(16) Wide {
    int64_t halves[2];
  };

  const void* source;  // [outer, source_rows, inner]; null for zeros
  void* out;
  int64_t source_rows, rows, inner;
  int outer, word_bytes, counter;
  // The counters whose offsets are added: none, one for all words, or one for each of a row's.
  int increment_count, increments[kMostIncrements];
  bool relative;    // the source holds the data set's own offsets, which are taken off
  bool lists_work;  // the source is a rowptr with no split row, and `out` gets its work list

  // Writes the graph's words `first`, `first + step`, ...
  GNN_INLINE void write(const Selection& chosen, int graph, int64_t first, int64_t step) const {
    const bool is_tail = graph == chosen.graphs;
    const int64_t offset = chosen.offset(counter, graph);
    const int64_t end = is_tail ? rows : chosen.offset(counter, graph + 1);
    const Run run{chosen, graph, chosen.start(counter, graph), offset, (end - offset) * inner,
                  first,  step,  is_tail ? nullptr : source};
    if (lists_work) return list_work(run);
    if (increment_count) return word_bytes == 8 ? add<uint64_t>(run) : add<uint32_t>(run);
    switch (word_bytes) {
      case 16:
        return copy<Wide>(run);
      case 8:
        return copy<uint64_t>(run);
      case 4:
        return copy<uint32_t>(run);
      case 2:
        return copy<uint16_t>(run);
      default:
        return copy<uint8_t>(run);
    }
  }

 private:
  struct Run {
    const Selection& chosen;
    int graph;
    int64_t start, offset, words, first, step;
    const void* source;
  };

  GNN_INLINE int64_t increment(const Run& run, int k) const {
    const int by = increments[k];
    const bool takes_off = relative && run.source;
    return run.chosen.offset(by, run.graph) - (takes_off ? run.chosen.start(by, run.graph) : 0);
  }

  template <class Word>
  GNN_INLINE const Word* from(const Run& run, int layer) const {
    const Word* words = static_cast<const Word*>(run.source);
    return words ? words + (layer * source_rows + run.start) * inner : nullptr;
  }

  template <class Word>
  GNN_INLINE Word* to(const Run& run, int layer) const {
    return static_cast<Word*>(out) + (layer * rows + run.offset) * inner;
  }

  // Writes change(word, i) for each word of a layer. Each loop is simple enough to be vectorized.
  template <class Word, class Change>
  GNN_INLINE void move(const Run run, int layer, Change change) const {
    const Word* __restrict__ given = from<Word>(run, layer);
    Word* __restrict__ written = to<Word>(run, layer);
    if (given) {
      for (int64_t i = run.first; i < run.words; i += run.step) written[i] = change(given[i], i);
    } else {
      for (int64_t i = run.first; i < run.words; i += run.step) written[i] = change(Word{}, i);
    }
  }

  template <class Word>
  GNN_INLINE void copy(const Run run) const {
    for (int layer = 0; layer < outer; ++layer)
      move<Word>(run, layer, [](Word word, int64_t) { return word; });
  }

  template <class Word>
  GNN_INLINE void add(const Run run) const {
    for (int layer = 0; layer < outer; ++layer) {
      const int k = increment_count == 1 ? 0 : layer * inner;
      if (increment_count == 1 || inner == 1) {
        const Word added = increment(run, k);
        move<Word>(run, layer, [=](Word word, int64_t) { return word + added; });
      } else {
        move<Word>(run, layer,
                   [&](Word word, int64_t i) { return word + increment(run, k + i % inner); });
      }
    }
  }

  GNN_INLINE void list_work(const Run run) const {
    const int32_t* rowptr = from<int32_t>(run, 0);
    const int shift = increment(run, 0);
    for (int64_t i = run.first; i < run.words; i += run.step) {
      const int row = run.offset + i;
      to<WorkItem>(run, 0)[i] =
          rowptr ? WorkItem{row, rowptr[i] + shift, rowptr[i + 1] + shift, -1} : WorkItem{};
    }
  }
};

struct GatherGraphsArgs {
  static constexpr int kMostFields = 32;  // which fit into a launch's parameters

  Selection chosen;
  int count;
  Field fields[kMostFields];
};

void gather_graphs(const GatherGraphsArgs& args, const Context& context);

}  // namespace gnnlayers
