// Binds the neighbor sampler.
#include "binding/method.h"
#include "common/sample_neighbors.h"

namespace gnnlayers {
namespace {

// A fan-out may be any Python integer. Beyond the most edges, all mean the same.
std::vector<int64_t> counts(py::handle sequence) {
  std::vector<int64_t> values;
  for (const py::handle value : sequence)
    values.push_back(lesser<int64_t>(PyNumber_AsSsize_t(value.ptr(), nullptr), kMostRows));
  return values;
}

py::list lists(const std::vector<std::vector<int64_t>>& rows) {
  py::list outer;
  for (const std::vector<int64_t>& row : rows) {
    py::list inner;
    for (const int64_t value : row) inner.append(value);
    outer.append(inner);
  }
  return outer;
}

py::tuple call_sample_neighbors(Call& call, py::handle given) {
  const py::object edges = GNN_FIELD(given, "edges"), seeds = GNN_FIELD(given, "seeds");
  const py::object ids = GNN_FIELD(seeds, "ids"), hidden = GNN_FIELD(given, "hidden");
  const auto longs = [&](py::handle tensor) { return address<int64_t>(call.contiguous(tensor)); };
  const auto ints = [&](py::handle tensor) { return address<int32_t>(call.contiguous(tensor)); };

  SampleArgs args;
  args.edges = {ints(GNN_FIELD(edges, "rowptr")),
                ints(GNN_FIELD(edges, "col")),
                ints(GNN_FIELD(edges, "perm")),
                longs(GNN_FIELD(edges, "time")),
                address<double>(call.contiguous(GNN_FIELD(edges, "weight"))),
                longs(hidden),
                hidden.is_none() ? 0 : length(hidden)};
  args.node_ptr = counts(GNN_FIELD(edges, "node_ptr"));
  for (const py::handle relation : GNN_FIELD(edges, "relations")) {
    args.relations.push_back({GNN_FIELD(relation, "source_type").cast<int>(),
                              GNN_FIELD(relation, "target_type").cast<int>(),
                              GNN_FIELD(relation, "row_shift").cast<int>(),
                              GNN_FIELD(relation, "is_timed").cast<bool>()});
  }
  for (const py::handle hop : GNN_FIELD(given, "hops"))
    args.hops.push_back(
        {counts(GNN_FIELD(hop, "fan_outs")), GNN_FIELD(hop, "key").cast<uint64_t>()});
  args.replace = GNN_FIELD(given, "replace").cast<bool>();
  args.latest = GNN_FIELD(given, "latest").cast<bool>();
  args.seed_counts = counts(GNN_FIELD(seeds, "counts"));
  args.seeds = longs(ids);
  args.trees = longs(GNN_FIELD(seeds, "trees"));
  args.limits = longs(GNN_FIELD(seeds, "limits"));
  args.most = kMostRows;

  py::object new_nodes, new_edges;
  const auto allocator = [&ids](py::object& out) {
    return [&ids, &out](int64_t count) {
      const py::gil_scoped_acquire locked;
      out = ids.attr("new_empty")(count);
      return address<int64_t>(out);
    };
  };
  SampleResult result{allocator(new_nodes), allocator(new_edges)};
  call.run(sample_neighbors, args, &result);
  return py::make_tuple(new_nodes, new_edges, lists(result.node_counts), lists(result.edge_counts));
}

}  // namespace

void bind_sampling(py::handle kernels) {
  add_method(kernels, "sample_neighbors", call_sample_neighbors);
}

}  // namespace gnnlayers
