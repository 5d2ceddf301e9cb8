// How a file of bindings adds its kernels to the `Kernels` class.
#pragma once

#include <string_view>

#include "binding/tensors.h"

namespace gnnlayers {

using Name = std::string_view;

// The enumerator whose place in `names` has this name.
template <class Enum, size_t kCount>
Enum named(py::handle given, const Name (&names)[kCount]) {
  const auto name = given.cast<Name>();
  for (size_t i = 0; i < kCount; ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
  }
  throw py::value_error("gnnlayers: no kernel for '" + std::string(name) + "'");
}

template <class Result, class... Given>
void add_method(py::handle kernels, const char* name, Result (*function)(Call&, Given...)) {
  const auto method = [function](const py::tuple& on, Given... given) {
    Call call(on);
    return function(call, given...);
  };
  kernels.attr(name) = py::cpp_function(method, py::name(name), py::is_method(kernels));
}

void bind_batches(py::handle kernels);
void bind_edge_program(py::handle kernels);  // CPU only
void bind_live_rows(py::handle kernels);
void bind_sampling(py::handle kernels);

}  // namespace gnnlayers
