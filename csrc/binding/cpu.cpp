#include "binding/kernels.h"
#include "binding/tensors.h"
#include "cpu/host.h"
#include "cpu/isa.h"

PYBIND11_MODULE(_cpu, module) {
  using namespace gnnlayers;
  bind_kernels(module);
  module.def("instruction_set", [] { return cpu::active_isa().name; });
  module.def("threaded", cpu::threaded);
  module.def("checksum", [](py::handle tensor, int threads) {
    const py::object dense = call(tensor, GNN_NAME("contiguous"));
    const void* data = address(dense);
    const auto bytes = dense.attr("nbytes").cast<int64_t>();
    py::gil_scoped_release unlocked;
    return cpu::checksum(data, bytes, threads);
  });
  module.def("prefer_huge_pages", [](uintptr_t data, int64_t bytes) {
    cpu::prefer_huge_pages(reinterpret_cast<void*>(data), bytes);
  });
}
