// The steps of sample_neighbors. Each is a functor that a device calls once for every index, in any
// order, and that serves all types at once.
//
// A task is a node that the last hop found, with one relation into it. A hop's visits are the nodes
// known before it, and then the source of each edge that it draws. Nodes are numbered in the order
// of their first visits, which no race changes.
#pragma once

#include "common/sample_draws.h"

namespace gnnlayers::sampling {

struct alignas(8) Node {
  int32_t id, tree;

  GNN_INLINE uint64_t word() const { return uint64_t(tree) << 32 | uint32_t(id); }
};

// Runs of indices, of which some may be empty, and what each has in common.
template <class Common>
struct Runs {
  const int64_t* starts;
  const Common* common;
  int count;

  GNN_INLINE const Common& at(int index) const {
    return common[first_failing(1, count, [&](int run) { return starts[run] <= index; }) - 1];
  }
};

struct PlaceSeeds {
  const int64_t *seeds, *trees;
  Node* nodes;

  GNN_INLINE void operator()(int i) const {
    nodes[i] = {int32_t(seeds[i]), trees ? int32_t(trees[i]) : 0};
  }
};

// Of the tasks of one relation.
struct TaskRun {
  int to_node;  // from a task to its node's number
  int row_shift, fan_out;
  bool is_timed;
};

struct CountEdges {
  Incoming edges;
  Runs<TaskRun> runs;
  const Node* nodes;
  const int64_t* limits;
  bool replace, latest;
  Span* spans;
  int64_t* counts;

  GNN_INLINE void operator()(int task) const {
    const TaskRun run = runs.at(task);
    const Node node = nodes[task + run.to_node];
    const int row = node.id + run.row_shift, begin = edges.rowptr[row];
    int end = edges.rowptr[row + 1];
    if (run.is_timed) {
      const int64_t limit = limits[node.tree];
      end = first_failing(begin, end, [&](int at) { return edges.time[at] <= limit; });
    }
    int first = rank_of(edges, begin);
    const int past = rank_of(edges, end);
    if (latest && run.is_timed && run.fan_out >= 0) first = greater(first, past - run.fan_out);
    spans[task] = {first, past - first};
    counts[task] = run.fan_out < 0 ? past - first : count(first, past, run.fan_out);
  }

 private:
  GNN_INLINE int count(int first, int past, int fan_out) const {
    int found = edges.weight ? 0 : past - first;
    for (int rank = first; edges.weight && rank < past && found < fan_out; ++rank)
      found += weight_of(edges, rank) > 0;
    return replace && found ? fan_out : lesser(found, fan_out);
  }
};

struct DrawEdges {
  Incoming edges;
  Runs<TaskRun> runs;
  const Span* spans;
  const int64_t* offsets;  // of each task's edges
  uint64_t key;
  bool replace;
  void* scratch;  // 8 bytes for each edge
  int32_t *ranks, *targets;

  GNN_INLINE void operator()(int task) const {
    const int64_t offset = offsets[task];
    const int count = offsets[task + 1] - offset;
    if (count == 0) return;
    const TaskRun run = runs.at(task);
    for (int turn = 0; turn < count; ++turn) targets[offset + turn] = task + run.to_node;

    const Draw draw{spans[task], {key, uint64_t(task)}, count, ranks + offset};
    if (run.fan_out < 0) return draw.all();
    if (edges.weight && replace) return draw.weighted_with_replacement(edges);
    if (edges.weight) return draw.weighted(edges, static_cast<double*>(scratch) + offset);
    if (replace) return draw.uniform_with_replacement();
    if (count == draw.span.size) return draw.all();
    draw.uniform(static_cast<int32_t*>(scratch) + 2 * offset);
  }
};

struct ListVisits {
  Incoming edges;
  const Node* nodes;
  int known;
  const int32_t* targets;
  int32_t* drawn;  // each edge's rank, which becomes its id
  Node* visits;

  GNN_INLINE void operator()(int visit) const {
    if (visit < known) {
      visits[visit] = nodes[visit];
      return;
    }
    const int edge = visit - known, position = position_of(edges, drawn[edge]);
    visits[visit] = {edges.col[position], nodes[targets[edge]].tree};
    drawn[edge] = edges.perm ? edges.perm[position] : position;
  }
};

// A hash table that has, for each node, the earliest of its visits so far.
struct Table {
  static constexpr int32_t kFree = INT32_MAX;

  int32_t* slots;
  uint32_t size;  // more than there are nodes

  // Puts the visit into a free slot, and returns what the slot held.
  GNN_INLINE int32_t claim(uint32_t slot, int32_t visit) const {
#ifdef __CUDA_ARCH__
    return atomicCAS(slots + slot, kFree, visit);
#else
    int32_t held = __atomic_load_n(slots + slot, __ATOMIC_RELAXED);
    if (held == kFree) exchange(slot, held, visit);
    return held;
#endif
  }

  GNN_INLINE void lower(uint32_t slot, int32_t visit) const {
#ifdef __CUDA_ARCH__
    atomicMin(slots + slot, visit);
#else
    int32_t held = __atomic_load_n(slots + slot, __ATOMIC_RELAXED);
    while (visit < held && !exchange(slot, held, visit)) continue;
#endif
  }

#ifndef __CUDA_ARCH__
 private:
  GNN_INLINE bool exchange(uint32_t slot, int32_t& held, int32_t visit) const {
    return __atomic_compare_exchange_n(slots + slot, &held, visit, false, __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED);
  }
#endif
};

struct ClearTable {
  Table table;

  GNN_INLINE void operator()(int64_t slot) const { table.slots[slot] = Table::kFree; }
};

struct EnterVisits {
  const Node* visits;
  Table table;
  uint32_t* found;  // the slot of each visit's node

  GNN_INLINE void operator()(int visit) const {
    const uint64_t word = visits[visit].word();
    uint32_t slot = (mix(word, 0) >> 32) * table.size >> 32;
    int32_t held;
    while ((held = table.claim(slot, visit)) != Table::kFree && visits[held].word() != word)
      slot = slot + 1 < table.size ? slot + 1 : 0;
    if (held != Table::kFree && visit < held) table.lower(slot, visit);
    found[visit] = slot;
  }
};

struct MarkFirstVisits {
  Table table;
  int known;        // these keep their numbers, even a seed that is given twice
  uint32_t* found;  // each visit's slot, which becomes the first visit to its node
  int32_t* is_first;

  GNN_INLINE void operator()(int visit) const {
    const int first = visit < known ? visit : table.slots[found[visit]];
    found[visit] = first;
    is_first[visit] = first == visit;
  }
};

struct NumberNodes {
  const Node* visits;
  const int32_t* numbers;  // how many first visits come before each
  uint32_t* found;         // each visit's first, which becomes its node's number
  Node* nodes;

  GNN_INLINE void operator()(int visit) const {
    const int first = found[visit];
    found[visit] = numbers[first];
    if (first == visit) nodes[numbers[first]] = visits[visit];
  }
};

template <class T>
struct Pick {
  const T* values;
  const int64_t* index;
  int64_t* out;

  GNN_INLINE void operator()(int i) const { out[i] = values[index[i]]; }
};

// Of the nodes of one type that one hop found.
struct NodeRun {
  int64_t to_place;  // from a node's number to its place among its type's
  int64_t out;       // where the type begins in the output
  int64_t first_id;  // and among all nodes
};

struct WriteNodes {
  Runs<NodeRun> runs;
  const Node* nodes;
  int32_t* places;
  int64_t *ids, *trees;

  GNN_INLINE void operator()(int number) const {
    const NodeRun run = runs.at(number);
    const int place = places[number] = number + run.to_place;
    ids[run.out + place] = nodes[number].id - run.first_id;
    if (trees) trees[run.out + place] = nodes[number].tree;
  }
};

// Of the edges of one relation that one hop drew.
struct EdgeRun {
  int64_t to_out;  // from an edge to its source in the output
  int64_t stride;  // from there to its target, and on to its id
};

struct WriteEdges {
  Runs<EdgeRun> runs;
  const uint32_t* sources;
  const int32_t *targets, *ids, *places;
  int64_t* out;

  GNN_INLINE void operator()(int edge) const {
    const EdgeRun run = runs.at(edge);
    int64_t* own = out + (edge + run.to_out);
    own[0] = places[sources[edge]];
    own[run.stride] = places[targets[edge]];
    own[2 * run.stride] = ids[edge];
  }
};

}  // namespace gnnlayers::sampling
