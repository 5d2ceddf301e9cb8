// Binds the kernels that make batches of graphs, and that normalize them.
#include "binding/method.h"
#include "common/gather_graphs.h"
#include "common/graph_norm.h"

namespace gnnlayers {
namespace {

int64_t product(const py::tuple& shape) {
  int64_t count = 1;
  for (const py::handle size : shape) count *= size.cast<int64_t>();
  return count;
}

Field field_of(py::handle given, py::handle out) {
  const py::object source = GNN_FIELD(given, "source");
  const py::tuple before = GNN_FIELD(given, "before"), increments = GNN_FIELD(given, "increments");
  if (increments.size() > Field::kMostIncrements)
    throw py::value_error("gnnlayers: a field has too many increments");
  Field field{address(source), address(out)};
  field.source_rows = source.is_none() ? 0 : sizes(source)[before.size()];
  field.rows = sizes(out)[before.size()];
  field.outer = checked_count(product(before)), field.inner = product(GNN_FIELD(given, "after"));
  field.word_bytes = element_size(out), field.counter = GNN_FIELD(given, "counter").cast<int>();
  for (const py::handle counter : increments)
    field.increments[field.increment_count++] = counter.cast<int>();
  field.relative = GNN_FIELD(given, "relative").cast<bool>();
  field.lists_work = GNN_FIELD(given, "lists_work").cast<bool>();
  if (field.lists_work) field.rows /= sizeof(WorkItem) / field.word_bytes;
  if (field.increment_count) return field;

  // What is only copied moves in the widest words that are aligned.
  const int64_t row_bytes = field.inner * field.word_bytes;
  const uintptr_t bits = reinterpret_cast<uintptr_t>(field.source) |
                         reinterpret_cast<uintptr_t>(field.out) | row_bytes | sizeof(Field::Wide);
  field.word_bytes = bits & -bits, field.inner = row_bytes / field.word_bytes;
  return field;
}

void call_gather_graphs(Call& call, py::handle tables, int64_t first_column, int graphs,
                        py::list fields, py::list outs) {
  const Axes stride = strides(tables);
  const int64_t* offsets = address<int64_t>(tables) + first_column;
  GatherGraphsArgs args;
  args.chosen = {offsets, offsets + stride[0], stride[1], graphs};
  for (size_t next = 0; next < fields.size();) {
    for (args.count = 0; args.count < args.kMostFields && next < fields.size(); ++next)
      args.fields[args.count++] = field_of(fields[next], outs[next]);
    call.run(gather_graphs, args);
  }
}

void call_graph_norm(Call& call, py::handle arrays, py::handle given, py::handle upstream,
                     py::handle out, py::handle statistics, py::handle sums) {
  const auto input = [&](py::handle tensor) { return address(call.contiguous(tensor)); };
  const py::object rowptr = GNN_FIELD(arrays, "rowptr");
  const Axes size = sizes(out);
  call.run(
      graph_norm,
      GraphNormArgs{
          call.dtype, length(rowptr) - 1, checked_count(size[0]), checked_count(size[1]),
          address<int32_t>(rowptr), address<int32_t>(py::tuple(GNN_FIELD(arrays, "indices"))[0]),
          GNN_FIELD(given, "pools_mean").cast<bool>(),
          GNN_FIELD(given, "pools_variance").cast<bool>(), GNN_FIELD(given, "divides").cast<bool>(),
          GNN_FIELD(given, "scale").cast<double>(), GNN_FIELD(given, "eps").cast<double>(),
          input(GNN_FIELD(given, "x")), input(upstream), input(GNN_FIELD(given, "weight")),
          input(GNN_FIELD(given, "bias")), input(GNN_FIELD(given, "mean_scale")), address(out),
          input(statistics), address(sums)});
}

}  // namespace

void bind_batches(py::handle kernels) {
  add_method(kernels, "gather_graphs", call_gather_graphs);
  add_method(kernels, "graph_norm", call_graph_norm);
}

}  // namespace gnnlayers
