// Reads torch tensors through their Python attributes, which needs no link to torch. Doing so here
// instead of in Python saves a small call most of its host time.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "common/kernels.h"

namespace gnnlayers {

namespace py = pybind11;

// A Python string that is made once.
#define GNN_NAME(text)                                        \
  [] {                                                        \
    static PyObject* name = PyUnicode_InternFromString(text); \
    return name;                                              \
  }()

// Rows and edges are counted in int32, with room for the work list's extra items.
constexpr int64_t kMostRows = (int64_t{1} << 31) - (1 << 24);

inline int checked_count(int64_t count) {
  if (count <= kMostRows) return count;
  throw py::value_error("gnnlayers takes at most " + std::to_string(kMostRows) +
                        " rows or edges, got " + std::to_string(count));
}

inline void check_columns(int64_t count) {
  if (count <= kMostColumns) return;
  throw py::value_error("gnnlayers takes at most 2^28 elements in a row, got " +
                        std::to_string(count));
}

inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

#define GNN_FIELD(object, name) owned(PyObject_GetAttr(py::handle(object).ptr(), GNN_NAME(name)))

inline py::object call(py::handle tensor, PyObject* method) {
  return owned(PyObject_CallMethodNoArgs(tensor.ptr(), method));
}

inline int64_t elements(py::handle tensor) {
  return call(tensor, GNN_NAME("numel")).cast<int64_t>();
}

// Null for None, and for a tensor without elements.
template <class T = void>
T* address(py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  void* data = PyLong_AsVoidPtr(call(tensor, GNN_NAME("data_ptr")).ptr());
  if (!data && elements(tensor) > 0) {
    throw std::runtime_error("gnnlayers: a tensor has no memory; its storage may have been freed");
  }
  return static_cast<T*>(data);
}

inline int64_t element_size(py::handle tensor) {
  return call(tensor, GNN_NAME("element_size")).cast<int64_t>();
}

inline int length(py::handle tensor) { return checked_count(elements(tensor)); }

// A tensor's sizes or strides. A negative axis counts from the last.
class Axes {
 public:
  explicit Axes(py::object tuple) : tuple_(std::move(tuple)) {}

  int count() const { return PyTuple_GET_SIZE(tuple_.ptr()); }

  int64_t operator[](int axis) const {
    const int at = axis < 0 ? axis + count() : axis;
    if (at < 0 || at >= count()) throw py::value_error("gnnlayers: a tensor has too few axes");
    return PyLong_AsLongLong(PyTuple_GET_ITEM(tuple_.ptr(), at));
  }

 private:
  py::object tuple_;
};

inline Axes sizes(py::handle tensor) { return Axes(GNN_FIELD(tensor, "shape")); }

inline Axes strides(py::handle tensor) { return Axes(call(tensor, GNN_NAME("stride"))); }

// One kernel call, on the device of the tensor `like`. It keeps the copies and workspaces that it
// makes alive until it ends.
class Call {
 public:
  // Of a `Kernels`. Its guard is None, or a context manager that makes the device the current one.
  enum Field { kLike, kDtype, kDevice, kStream, kThreadCount, kGuard };

  explicit Call(const py::tuple& on)
      : dtype(static_cast<DType>(on[kDtype].cast<int>())),
        like_(on[kLike]),
        guard_(on[kGuard]),
        context_{on[kDevice].cast<int>(), reinterpret_cast<void*>(on[kStream].cast<uintptr_t>()),
                 on[kThreadCount].cast<int>(), [this](size_t bytes) { return allocate(bytes); }} {
    if (!guard_.is_none()) guard_.attr("__enter__")();
  }
  Call(const Call&) = delete;

  ~Call() {
    if (guard_.is_none()) return;
    const py::error_scope raised;  // by the kernel, and on its way to the caller
    Py_XDECREF(PyObject_CallMethod(guard_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  }

  const DType dtype;

  int bytes() const { return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2; }

  py::handle contiguous(py::handle tensor) {
    return tensor.is_none() ? tensor : keep(call(tensor, GNN_NAME("contiguous")));
  }

  // A contiguous copy, which lies at the start of an allocation.
  py::handle copy(py::handle tensor) { return contiguous(keep(call(tensor, GNN_NAME("clone")))); }

  // Runs kernel(arguments..., context) without the GIL.
  template <class Kernel, class... Arguments>
  void run(Kernel kernel, const Arguments&... arguments) {
    py::gil_scoped_release unlocked;
    kernel(arguments..., context_);
  }

 private:
  py::handle keep(py::object tensor) { return kept_.emplace_back(std::move(tensor)); }

  void* allocate(size_t bytes) {
    py::gil_scoped_acquire locked;
    const py::int_ count(divide_up(bytes, element_size(like_)));
    return address(
        keep(owned(PyObject_CallMethodOneArg(like_.ptr(), GNN_NAME("new_empty"), count.ptr()))));
  }

  py::object like_, guard_;
  Context context_;
  std::vector<py::object> kept_;
};

}  // namespace gnnlayers
