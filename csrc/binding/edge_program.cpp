// Binds the CPU's interpreter of programs.
#include "cpu/edge_program.h"

#include "binding/method.h"

namespace gnnlayers {
namespace {

#define GNN_FUNCTION_NAME(name, value) #name,

constexpr Name kFunctions[] = {GNN_FUNCTIONS(GNN_FUNCTION_NAME)};
constexpr Name kEndings[] = {"", "inner", "sum", "min", "max"};
constexpr Name kDtypes[] = {"torch.float16", "torch.bfloat16", "torch.float32", "torch.float64"};

Table table_of(py::handle tensor, py::handle index) {
  const Axes size = sizes(tensor), stride = strides(tensor);
  const auto step = [&](int axis) { return size[axis] > 1 ? stride[axis] : 0; };
  const py::str dtype(GNN_FIELD(tensor, "dtype"));
  const bool is_mask = dtype.cast<Name>() == "torch.bool";
  return {address(tensor),
          is_mask ? DType{} : named<DType>(dtype, kDtypes),
          is_mask,
          address<int32_t>(index),
          checked_count(size[0]),
          step(0),
          step(1),
          step(2)};
}

Instruction instruction_of(py::handle given) {
  const Axes arguments(GNN_FIELD(given, "arguments"));
  Instruction found{named<Function>(GNN_FIELD(given, "function"), kFunctions),
                    GNN_FIELD(given, "result").cast<int>(),
                    {}};
  for (int k = 0; k < lesser(arguments.count(), 3); ++k) found.arguments[k] = arguments[k];
  return found;
}

void call_edge_program(Call& call, py::handle arrays, py::handle code, int outer, int inner,
                       py::list inputs, py::list outs) {
  check_columns(int64_t{outer} * inner);
  const py::tuple indices = GNN_FIELD(arrays, "indices");
  const py::object rowptr = GNN_FIELD(arrays, "rowptr"), edges = indices[0], keys = indices[1];
  const Csr csr{address<int32_t>(rowptr), nullptr, length(rowptr) - 1, length(keys)};
  ProgramArgs args{call.dtype, outer,
                   inner,      GNN_FIELD(code, "registers").cast<int>(),
                   csr,        address<int32_t>(keys)};
  for (const py::handle input : inputs) {
    const int by = GNN_FIELD(input, "by").cast<int>();
    args.inputs.push_back(table_of(GNN_FIELD(input, "data"), indices[by]));
  }
  for (const py::handle instruction : GNN_FIELD(code, "instructions"))
    args.instructions.push_back(instruction_of(instruction));
  for (const py::handle end : GNN_FIELD(code, "ends")) {
    args.outputs.push_back({table_of(outs[GNN_FIELD(end, "output").cast<size_t>()], edges),
                            GNN_FIELD(end, "register").cast<int>(),
                            named<Ending>(GNN_FIELD(end, "reduce"), kEndings)});
  }
  if (outer > 0 && inner > 0) call.run(edge_program, args);
}

}  // namespace

void bind_edge_program(py::handle kernels) {
  add_method(kernels, "edge_program", call_edge_program);
}

}  // namespace gnnlayers
