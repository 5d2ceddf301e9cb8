// join_edges, which moves the edges of several relations to their places among all nodes. See
// `Block` in gnnlayers/graph/hetero.py.
#pragma once

#include "common/build_csr.h"

namespace gnnlayers {

struct JoinEdgesArgs {
  // The table's rows. Each has an entry for each block, and one more.
  enum Field { kFirstEdge, kRelation, kSourceStart, kTargetStart, kSources, kTargets };

  const int32_t* table;
  int blocks, edges;
  const int64_t* given;  // [2, edges]; null for a loop at each of a block's nodes
  int32_t *source, *target, *relation;
  Report* reports;  // as in `BuildCsrArgs`, as is the ticket
  int64_t* ticket;

  GNN_INLINE int at(Field field, int block) const { return table[field * (blocks + 1) + block]; }

  GNN_INLINE int block_of(int edge) const { return first_position(table + 1, blocks, edge + 1); }

  // An edge that is out of range becomes -1 in every index. Returns whether it was in range.
  GNN_INLINE bool write(int edge, int block) const {
    const uint64_t own = edge - at(kFirstEdge, block);
    const uint64_t from = given ? given[edge] : own,
                   to = given ? given[int64_t{edges} + edge] : own;
    const bool in_range = from < static_cast<uint64_t>(at(kSources, block)) &&
                          to < static_cast<uint64_t>(at(kTargets, block));
    source[edge] = in_range ? static_cast<int>(from + at(kSourceStart, block)) : -1;
    target[edge] = in_range ? static_cast<int>(to + at(kTargetStart, block)) : -1;
    relation[edge] = in_range ? at(kRelation, block) : -1;
    return in_range;
  }
};

}  // namespace gnnlayers
