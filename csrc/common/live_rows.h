// Two kernels for tensors whose rows are partly padding.
#pragma once

#include "common/context.h"

namespace gnnlayers {

// Copies an index, with `fill` in the rows that the mask leaves out.
struct LiveIndexArgs {
  int rows, width;
  const void* index;  // [rows, width], contiguous, as is `out`
  void* out;
  bool wide, wide_out;   // int64, else int32
  const uint8_t* mask;   // [rows], or null
  const int64_t* bound;  // a kept value must lie below it
  bool wraps;            // whether a negative value counts from the bound
  int fill;

  // Returns whether the value was in range.
  GNN_INLINE bool write(int64_t i) const {
    int64_t value =
        wide ? static_cast<const int64_t*>(index)[i] : static_cast<const int32_t*>(index)[i];
    value += wraps && value < 0 ? *bound : 0;
    const bool kept = !mask || mask[i / width], in_range = value >= 0 && value < *bound;
    value = kept && in_range ? value : fill;
    if (wide_out) {
      static_cast<int64_t*>(out)[i] = value;
    } else {
      static_cast<int32_t*>(out)[i] = value;
    }
    return in_range || !kept;
  }
};

// Adds rows up into the few rows of a table, with no sort: the gradient of a small embedding.
struct TableSumArgs {
  DType dtype;
  int rows, width, entries, parts;
  const void* x;         // [rows, width], contiguous
  const int32_t* index;  // [rows]; a row outside [0, entries) is left out
  void* sums;            // [parts, entries, width], in the accumulator's type

  GNN_INLINE int first_row(int part) const { return int64_t{rows} * part / parts; }
};

// On a value out of range, a CPU throws. A GPU fails an assertion, as torch's own lookups do.
void live_index(const LiveIndexArgs& args, const Context& context);
void table_sum(const TableSumArgs& args, const Context& context);

}  // namespace gnnlayers
