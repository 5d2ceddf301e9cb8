// Where a kernel call runs.
#pragma once

#include <cstddef>
#include <functional>

#include "common/base.h"

namespace gnnlayers {

struct Context {
  int device;    // CUDA only
  void* stream;  // CUDA only
  int threads;   // CPU only
  // Gives a workspace of so many bytes from torch's allocator, valid until the call returns.
  std::function<void*(size_t)> allocate;

  template <class T>
  T* workspace(int64_t count) const {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
};

}  // namespace gnnlayers
