// Arguments of sample_neighbors. See gnnlayers/graph/incoming.py for how the types are joined, and
// gnnlayers/graph/sampling.py for what is drawn.
#pragma once

#include <vector>

#include "common/context.h"

namespace gnnlayers {

// The edges of all relations, with a row for each relation and target.
struct Incoming {
  const int32_t* rowptr;
  const int32_t* col;     // the source at each position, among all nodes
  const int32_t* perm;    // the edge, among its relation's; null if that is the position
  const int64_t* time;    // rises along a row; or null
  const double* weight;   // or null
  const int64_t* hidden;  // rising positions, which this sample must not have
  int hidden_count;
};

// The arrays are on the device, and the vectors on the host.
struct SampleArgs {
  struct Relation {
    int source_type, target_type;
    int row_shift;  // from a target's id among all nodes to its row
    bool is_timed;
  };
  struct Hop {
    std::vector<int64_t> fan_outs;  // of each relation; -1 takes all
    uint64_t key;                   // of its random numbers
  };

  Incoming edges;
  std::vector<int64_t> node_ptr;    // where each type begins among all nodes; last, their number
  std::vector<Relation> relations;  // in the order of their sources' types
  std::vector<Hop> hops;
  bool replace, latest;

  std::vector<int64_t> seed_counts;  // of each type
  const int64_t* seeds;              // ids among all nodes, in the order of their types
  const int64_t* trees;              // of each seed; null if they share their neighbors
  const int64_t* limits;             // each tree's time; or null
  int64_t most;                      // nodes and edges that a hop may come to
};

struct SampleResult {
  // Each is called once, for an output of so many elements.
  std::function<int64_t*(int64_t)> new_nodes;  // each type's ids; then, if any, each type's trees
  std::function<int64_t*(int64_t)> new_edges;  // each relation's sources, targets and ids
  std::vector<std::vector<int64_t>> node_counts;  // [types, 1 + hops]
  std::vector<std::vector<int64_t>> edge_counts;  // [relations, hops]
};

void sample_neighbors(const SampleArgs& args, SampleResult* result, const Context& context);

}  // namespace gnnlayers
