// Binds the kernels that take a mask of their rows.
#include "common/live_rows.h"

#include "binding/method.h"
#include "common/batch_norm.h"

namespace gnnlayers {
namespace {

void call_batch_norm(Call& call, py::handle given, py::dict buffers) {
  const auto input = [&](py::handle tensor) { return address(call.contiguous(tensor)); };
  const auto buffer = [&](const char* name) {
    return buffers.contains(name) ? input(buffers[name]) : nullptr;
  };
  const Axes size = sizes(GNN_FIELD(given, "x"));
  const auto number = [&](const char* name) { return py::getattr(given, name, py::float_()); };
  call.run(batch_norm,
           BatchNormArgs{call.dtype, checked_count(size[0]), checked_count(size[1]),
                         number("momentum").cast<double>(), number("eps").cast<double>(),
                         GNN_FIELD(given, "relu").cast<bool>(),
                         static_cast<uint8_t*>(input(GNN_FIELD(given, "mask"))),
                         input(GNN_FIELD(given, "x")), buffer("residual"), buffer("upstream"),
                         buffer("out"), input(GNN_FIELD(given, "weight")),
                         input(GNN_FIELD(given, "bias")), buffer("mean"), buffer("invstd"),
                         buffer("running_mean"), buffer("running_var"), buffer("d_weight"),
                         buffer("d_bias")});
}

void call_live_index(Call& call, py::handle given, py::handle out) {
  const py::handle index = call.contiguous(GNN_FIELD(given, "index"));
  const Axes size = sizes(index);
  call.run(live_index, LiveIndexArgs{checked_count(size[0]), checked_count(size[1]), address(index),
                                     address(out), element_size(index) == 8, element_size(out) == 8,
                                     address<uint8_t>(call.contiguous(GNN_FIELD(given, "mask"))),
                                     address<int64_t>(GNN_FIELD(given, "bound")),
                                     GNN_FIELD(given, "wraps").cast<bool>(),
                                     GNN_FIELD(given, "drops").cast<bool>() ? -1 : 0});
}

void call_table_sum(Call& call, py::handle x, py::handle index, py::handle sums) {
  const Axes size = sizes(sums);
  call.run(table_sum,
           TableSumArgs{call.dtype, length(index), checked_count(size[2]), checked_count(size[1]),
                        checked_count(size[0]), address(call.contiguous(x)),
                        address<int32_t>(call.contiguous(index)), address(sums)});
}

}  // namespace

void bind_live_rows(py::handle kernels) {
  add_method(kernels, "batch_norm", call_batch_norm);
  add_method(kernels, "live_index", call_live_index);
  add_method(kernels, "table_sum", call_table_sum);
}

}  // namespace gnnlayers
