#include "binding/kernels.h"
#include "binding/tensors.h"
#include "cpu/add_rows.h"
#include "cpu/host.h"
#include "cpu/isa.h"

PYBIND11_MODULE(_cpu, module) {
  using namespace gnnlayers;
  bind_kernels(module);
  module.def("instruction_set", [] { return cpu::active_isa().name; });
  module.def("use_team", [](uintptr_t run) { cpu::use_team(reinterpret_cast<cpu::RunTeam>(run)); });
  module.def("release_freed_memory", cpu::release_freed_memory);
  module.def("add_rows", [](py::handle out, py::handle index, py::handle terms, int threads) {
    const int64_t rows = sizes(out)[0], count = length(index), width = elements(out) / rows;
    const auto run = [&](auto* to) {
      const auto* from = address<std::remove_pointer_t<decltype(to)>>(terms);
      const int64_t* at = address<int64_t>(index);
      const py::gil_scoped_release unlocked;
      cpu::add_rows(to, rows, width, at, from, count, threads);
    };
    element_size(out) == 8 ? run(address<double>(out)) : run(address<float>(out));
  });
  module.def("prefer_huge_pages", [](uintptr_t data, int64_t bytes) {
    cpu::prefer_huge_pages(reinterpret_cast<void*>(data), bytes);
  });
}
