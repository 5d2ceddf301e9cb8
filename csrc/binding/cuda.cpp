#include "binding/kernels.h"
#include "cuda/device.h"

PYBIND11_MODULE(_cuda, module) {
  using namespace gnnlayers;
  bind_kernels(module);
  module.def("build", cuda::build);
  module.def("why_unserved", cuda::why_unserved);
  module.def("capability", [](int device) { return cuda::traits_of(device).capability; });
  module.def("splits_float32", [](int device) { return cuda::traits_of(device).splits_float32; });
  module.def("syncs", cuda::syncs);
}
