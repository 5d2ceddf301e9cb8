// Arguments of the norm kernel: a layer norm of narrow rows, perhaps with a ReLU. Torch's gives a
// whole block to each row, and at these widths takes longer than the message passing before it.
#pragma once

#include "common/base.h"

namespace gnnlayers {

constexpr int kWidestNorm = 128;

// Tensors are contiguous. Without `sums`, `out` is the result. With them, `out` is the gradient of
// x, and each part of the rows leaves those of the scale and the shift there.
struct NormArgs {
  DType dtype;
  int rows, width, parts;
  double epsilon;
  bool relu;
  const void *x, *upstream;   // [rows, width]
  const void *scale, *shift;  // [width], in the accumulator's type
  void* out;
  void* sums;  // [parts, 2, width], in the accumulator's type

  GNN_INLINE int first_row(int part) const { return int64_t{rows} * part / parts; }

  // `value` if the ReLU lets `result` through, as it does a NaN.
  template <class A>
  GNN_INLINE A passed(A result, A value) const {
    return (relu & (result <= 0)) ? 0 : value;
  }
};

}  // namespace gnnlayers
