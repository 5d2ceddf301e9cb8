#pragma once

#include <pybind11/pybind11.h>

namespace gnnlayers {

// Adds the functions of common/kernels.h to a device's module.
void bind_kernels(pybind11::module_& module);

}  // namespace gnnlayers
