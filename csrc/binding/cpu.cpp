#include "binding/kernels.h"
#include "binding/method.h"
#include "cpu/host.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"

PYBIND11_MODULE(_cpu, module) {
  using namespace gnnlayers;
  bind_kernels(module);
  bind_edge_program(module.attr("Kernels"));
  module.def("instruction_set", [] { return cpu::active_isa().name; });
  module.def("use_team", [](uintptr_t run) { cpu::use_team(reinterpret_cast<cpu::RunTeam>(run)); });
  module.def("release_freed_memory", cpu::release_freed_memory);
  module.def("prefer_huge_pages", [](uintptr_t data, int64_t bytes) {
    cpu::prefer_huge_pages(reinterpret_cast<void*>(data), bytes);
  });
}
