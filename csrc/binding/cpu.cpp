#include "binding/kernels.h"
#include "cpu/host.h"
#include "cpu/isa.h"

PYBIND11_MODULE(_cpu, module) {
  using namespace gnnlayers;
  bind_kernels(module);
  module.def("instruction_set", [] { return cpu::active_isa().name; });
  module.def("threaded", cpu::threaded);
  module.def("checksum", [](uintptr_t data, int64_t bytes, int threads) {
    pybind11::gil_scoped_release unlocked;
    return cpu::checksum(reinterpret_cast<const void*>(data), bytes, threads);
  });
  module.def("prefer_huge_pages", [](uintptr_t data, int64_t bytes) {
    cpu::prefer_huge_pages(reinterpret_cast<void*>(data), bytes);
  });
}
