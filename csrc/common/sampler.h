// The host's part of sample_neighbors, for both devices. It waits twice a hop, for the numbers of
// edges and of new nodes. A Device is made of a Context, and has:
//
//   for_each(count, step)          calls step(i) for each i below count
//   scan(values, count)            turns them into the count + 1 sums of those before each
//   upload(to, from, bytes)        the host's memory is free again when it returns
//   download(to, from, bytes)      waits for all that came before
#pragma once

#include <numeric>
#include <stdexcept>
#include <string>

#include "common/sample_steps.h"

namespace gnnlayers::sampling {

template <class Device>
class Sampler {
 public:
  Sampler(const SampleArgs& args, SampleResult& result, const Context& context)
      : args_(args), result_(result), context_(context), device_{context} {}

  void run() {
    result_.node_counts.resize(args_.seed_counts.size());
    result_.edge_counts.resize(args_.relations.size());
    add_nodes(args_.seed_counts);
    device_.for_each(known(), PlaceSeeds{args_.seeds, args_.trees, nodes_});
    std::vector<Edges> drawn;
    for (const SampleArgs::Hop& hop : args_.hops) {
      drawn.push_back(draw_edges(hop));
      find_sources(drawn.back());
    }
    write_edges(drawn, write_nodes());
  }

 private:
  using Counts = std::vector<int64_t>;

  // Where each relation's items begin, and last their number, on both sides.
  struct Starts {
    Counts host;
    const int64_t* device;

    int64_t total() const { return host.back(); }
    int64_t size(size_t relation) const { return host[relation + 1] - host[relation]; }
  };

  // Of one hop.
  struct Edges {
    Starts starts;
    int32_t *ids, *targets;
    const uint32_t* sources;
  };

  static int64_t sum(const Counts& counts) {
    return std::accumulate(counts.begin(), counts.end(), int64_t{0});
  }

  int checked(int64_t count) const {
    if (count <= args_.most) return count;
    throw std::length_error("num_neighbors gives a batch more than " + std::to_string(args_.most) +
                            " nodes and edges");
  }

  template <class T>
  T* room(int64_t count) const {
    return context_.workspace<T>(greater<int64_t>(count, 1));
  }

  template <class T>
  const T* uploaded(const std::vector<T>& values) const {
    T* copy = room<T>(values.size());
    if (!values.empty()) device_.upload(copy, values.data(), values.size() * sizeof(T));
    return copy;
  }

  // The sums at these starts.
  template <class T>
  Starts picked(const T* sums, const Starts& at) const {
    Counts host(at.host.size());
    int64_t* out = room<int64_t>(host.size());
    device_.for_each(host.size(), Pick<T>{sums, at.device, out});
    device_.download(host.data(), out, host.size() * sizeof *out);
    return {host, out};
  }

  int known() const { return node_starts_.back(); }

  // Makes room for the known nodes and so many more of each type. The caller writes them all.
  void add_nodes(const Counts& counts) {
    for (size_t type = 0; type < counts.size(); ++type) {
      result_.node_counts[type].push_back(counts[type]);
      node_starts_.push_back(checked(known() + counts[type]));
    }
    nodes_ = room<Node>(known());
  }

  Edges draw_edges(const SampleArgs::Hop& hop) {
    const int64_t* frontier = &node_starts_.back() - args_.seed_counts.size();
    Starts tasks{{0}, nullptr};
    std::vector<TaskRun> common;
    for (size_t r = 0; r < args_.relations.size(); ++r) {
      const SampleArgs::Relation& relation = args_.relations[r];
      const int64_t* own = frontier + relation.target_type;
      const int fan_out = hop.fan_outs[r];
      common.push_back(
          {int(own[0] - tasks.total()), relation.row_shift, fan_out, relation.is_timed});
      tasks.host.push_back(checked(tasks.total() + (fan_out ? own[1] - own[0] : 0)));
    }
    tasks.device = uploaded(tasks.host);
    const Runs<TaskRun> runs{tasks.device, uploaded(common), int(common.size())};

    Span* spans = room<Span>(tasks.total());
    int64_t* offsets = room<int64_t>(tasks.total() + 1);
    device_.for_each(tasks.total(), CountEdges{args_.edges, runs, nodes_, args_.limits,
                                               args_.replace, args_.latest, spans, offsets});
    device_.scan(offsets, tasks.total());
    const Starts starts = picked(offsets, tasks);
    checked(known() + starts.total());
    for (size_t r = 0; r < common.size(); ++r) result_.edge_counts[r].push_back(starts.size(r));

    const Edges edges{starts, room<int32_t>(starts.total()), room<int32_t>(starts.total())};
    device_.for_each(tasks.total(),
                     DrawEdges{args_.edges, runs, spans, offsets, hop.key, args_.replace,
                               room<double>(starts.total()), edges.ids, edges.targets});
    return edges;
  }

  void find_sources(Edges& edges) {
    const int before = known(), count = before + edges.starts.total();
    Node* visits = room<Node>(count);
    device_.for_each(count,
                     ListVisits{args_.edges, nodes_, before, edges.targets, edges.ids, visits});

    const int64_t most_nodes = args_.trees ? count : lesser<int64_t>(count, args_.node_ptr.back());
    const uint32_t slots = 2 * most_nodes + 1;
    const Table table{room<int32_t>(slots), slots};
    uint32_t* found = room<uint32_t>(count);
    int32_t* numbers = room<int32_t>(count + 1);
    device_.for_each(slots, ClearTable{table});
    device_.for_each(count, EnterVisits{visits, table, found});
    device_.for_each(count, MarkFirstVisits{table, before, found, numbers});
    device_.scan(numbers, count);

    // The relations are in the order of their sources' types, and so the new nodes are too.
    const Starts added = picked(numbers + before, edges.starts);
    Counts counts(args_.seed_counts.size());
    for (size_t r = 0; r < args_.relations.size(); ++r)
      counts[args_.relations[r].source_type] += added.size(r);
    add_nodes(counts);
    device_.for_each(count, NumberNodes{visits, numbers, found, nodes_});
    edges.sources = found + before;
  }

  // Returns each node's place among those of its type.
  const int32_t* write_nodes() const {
    const size_t types = args_.seed_counts.size();
    std::vector<NodeRun> common(node_starts_.size() - 1);
    int64_t out = 0;
    for (size_t type = 0; type < types; ++type) {
      int64_t place = 0;
      for (size_t run = type; run < common.size(); run += types) {
        common[run] = {place - node_starts_[run], out, args_.node_ptr[type]};
        place += node_starts_[run + 1] - node_starts_[run];
      }
      out += place;
    }
    const Runs<NodeRun> runs{uploaded(node_starts_), uploaded(common), int(common.size())};
    int64_t* ids = result_.new_nodes(args_.trees ? 2 * out : out);
    int32_t* places = room<int32_t>(out);
    device_.for_each(out, WriteNodes{runs, nodes_, places, ids, args_.trees ? ids + out : nullptr});
    return places;
  }

  void write_edges(const std::vector<Edges>& drawn, const int32_t* places) const {
    const size_t relations = args_.relations.size();
    std::vector<EdgeRun> common(drawn.size() * relations);
    int64_t total = 0;
    for (size_t r = 0; r < relations; ++r) {
      const int64_t stride = sum(result_.edge_counts[r]);
      int64_t at = total;
      for (size_t hop = 0; hop < drawn.size(); ++hop) {
        common[hop * relations + r] = {at - drawn[hop].starts.host[r], stride};
        at += drawn[hop].starts.size(r);
      }
      total += 3 * stride;
    }
    int64_t* out = result_.new_edges(total);
    const EdgeRun* next = uploaded(common);
    for (const Edges& edges : drawn) {
      const Runs<EdgeRun> runs{edges.starts.device, next, int(relations)};
      device_.for_each(edges.starts.total(),
                       WriteEdges{runs, edges.sources, edges.targets, edges.ids, places, out});
      next += relations;
    }
  }

  const SampleArgs& args_;
  SampleResult& result_;
  const Context& context_;
  const Device device_;
  Node* nodes_ = nullptr;  // by their numbers
  Counts node_starts_{0};  // of each hop in turn, where each type's new nodes begin
};

}  // namespace gnnlayers::sampling
