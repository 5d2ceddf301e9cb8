#include "binding/kernels.h"
#include "cpu/host.h"
#include "cpu/isa.h"

PYBIND11_MODULE(_cpu, module) {
  using namespace gnnlayers;
  bind_kernels(module);
  module.def("instruction_set", [] { return cpu::active_isa().name; });
  module.def("threaded", cpu::threaded);
  module.def("release_freed_memory", cpu::release_freed_memory);
  module.def("prefer_huge_pages", [](uintptr_t data, int64_t bytes) {
    cpu::prefer_huge_pages(reinterpret_cast<void*>(data), bytes);
  });
}
