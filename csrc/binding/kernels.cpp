// Turns Python tuples into the kernels' argument structs. A tuple lists a struct's fields in their
// order, with addresses as integers; gnnlayers/_backend/kernels.py is the other half.
#include "binding/kernels.h"

#include <vector>

#include "common/kernels.h"

namespace py = pybind11;

namespace gnnlayers {
namespace {

// Reads a tuple's items in turn, each as the type that it initialises. Braced lists evaluate left
// to right, so `Struct{next(), next()}` is well defined.
class Fields {
 public:
  explicit Fields(py::handle tuple) : tuple_(tuple.cast<py::tuple>()) {}

  struct Item {
    py::object value;

    template <class T, class = std::enable_if_t<std::is_scalar_v<T>>>
    operator T() const {
      if constexpr (std::is_pointer_v<T>) {
        return reinterpret_cast<T>(value.cast<uintptr_t>());
      } else if constexpr (std::is_enum_v<T>) {
        return static_cast<T>(value.cast<int>());
      } else {
        return value.cast<T>();
      }
    }
  };

  Item operator()() { return {tuple_[at_++]}; }
  Fields nested() { return Fields((*this)().value); }
  bool empty() const { return at_ == tuple_.size(); }

 private:
  py::tuple tuple_;
  size_t at_ = 0;
};

// An empty tuple is an absent operand, message or gate.
Operand operand(Fields f) { return f.empty() ? Operand{} : Operand{f(), f(), f(), f(), f(), f()}; }

Message message(Fields f) {
  return {f(), operand(f.nested()), operand(f.nested()), operand(f.nested())};
}

Gate gate(Fields f) { return f.empty() ? Gate{} : Gate{message(f.nested()), operand(f.nested())}; }

EdgeTerms terms(Fields f) {
  return {f(), f(), f(), message(f.nested()), gate(f.nested()), operand(f.nested())};
}

Grouping grouping(Fields f) { return {f(), f(), f(), f()}; }
IndexedRows indexed_rows(Fields f) { return {f(), f(), f(), f()}; }
Segments segments(Fields f) { return {f(), f(), f(), f()}; }

MatmulProblem problem(Fields f) {
  const IndexedRows x = indexed_rows(f.nested()), y = indexed_rows(f.nested());
  return {x, y, segments(f.nested()), f(), f(), f(), f(), f(), f(), f(), f(), f()};
}

// Runs `kernel` without the GIL. `where` is (device, stream, threads, allocate), and `allocate`
// makes a tensor of so many bytes.
template <class Kernel>
void run(Fields where, Kernel kernel) {
  Context context{where(), where(), where(), nullptr};
  const py::object allocate = where().value;
  std::vector<py::object> workspaces;
  context.allocate = [&](size_t bytes) {
    py::gil_scoped_acquire locked;
    workspaces.push_back(allocate(bytes));
    return reinterpret_cast<void*>(workspaces.back().attr("data_ptr")().cast<uintptr_t>());
  };
  py::gil_scoped_release unlocked;
  kernel(context);
}

template <void (*kKernel)(const MatmulArgs&, const Context&)>
void call_matmul(py::tuple where, py::tuple arguments) {
  Fields f(arguments);
  MatmulArgs args{f(), f(), nullptr, 0};
  std::vector<MatmulProblem> problems;
  while (!f.empty()) problems.push_back(problem(f.nested()));
  args.problems = problems.data();
  args.count = problems.size();
  run(Fields(where), [&](const Context& context) { kKernel(args, context); });
}

}  // namespace

void bind_kernels(py::module_& module) {
  module.attr("CHUNK") = kChunk;
  module.def("sort", [](py::tuple where, py::tuple arguments) {
    Fields f(arguments);
    const SortArgs args{f(), f(), f(), f(), f(), f()};
    run(Fields(where), [&](const Context& context) { sort(args, context); });
  });
  module.def("segment", [](py::tuple where, py::tuple arguments) {
    Fields f(arguments);
    const int32_t* sorted = f();
    const Grouping result = grouping(f.nested());
    run(Fields(where), [&](const Context& context) { segment(sorted, result, context); });
  });
  module.def("reduce", [](py::tuple where, py::tuple arguments) {
    Fields f(arguments);
    ReduceArgs args{terms(f.nested()), f(), grouping(f.nested()), f(), {}};
    for (int k = 0; k < kMaxOutputs && !f.empty(); ++k) args.out[k] = f();
    run(Fields(where), [&](const Context& context) { reduce(args, context); });
  });
  module.def("map", [](py::tuple where, py::tuple arguments) {
    Fields f(arguments);
    const MapArgs args{terms(f.nested()), operand(f.nested()), f(), f()};
    run(Fields(where), [&](const Context& context) { map(args, context); });
  });
  module.def("typed_matmul", call_matmul<typed_matmul>);
  module.def("weight_gradient", call_matmul<weight_gradient>);
}

}  // namespace gnnlayers
