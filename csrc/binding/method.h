// How a file of bindings adds its kernels to the `Kernels` class.
#pragma once

#include "binding/tensors.h"

namespace gnnlayers {

template <class Result, class... Given>
void add_method(py::handle kernels, const char* name, Result (*function)(Call&, Given...)) {
  const auto method = [function](const py::tuple& on, Given... given) {
    Call call(on);
    return function(call, given...);
  };
  kernels.attr(name) = py::cpp_function(method, py::name(name), py::is_method(kernels));
}

void bind_batches(py::handle kernels);
void bind_live_rows(py::handle kernels);
void bind_sampling(py::handle kernels);

}  // namespace gnnlayers
