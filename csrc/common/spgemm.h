// Arguments of SpGEMM's kernels.
#pragma once

#include "common/csr.h"

namespace gnnlayers {

// Entries sorted by row and then by column, none twice. The library has made the indices itself.
struct SparseMatrix {
  int32_t* rowptr;  // [height + 1]
  int32_t *rows, *columns;
  void* values;
  int height, entries;
};

// The pattern of a @ b. Without c.columns, it writes each row's number of entries to
// c.rowptr[row + 1]; with them, it takes c.rowptr as given and writes c.rows and c.columns.
struct PatternArgs {
  SparseMatrix a, b, c;
  int width;  // of b and c
};

// The sum over (i, k, j) of a[i, k] * b[k, j] * c[i, j], where c has the pattern of a @ b. Its
// derivative by c is the product's values, and those by a and b are the product's gradients.
enum class Unknown { kA, kB, kC };

// Writes the unknown matrix's values, as that derivative.
struct SpgemmArgs {
  SparseMatrix a, b, c;
  int width;
  DType dtype;
  Unknown unknown;
  // CUDA only. For b, the entries of a by column; for c, its own by row.
  Csr csr;
  const int32_t* perm;
};

// The first position in [low, high) whose column is not below `column`.
GNN_INLINE int find_column(const int32_t* columns, int low, int high, int column) {
  return low + first_position(columns + low, high - low, column);
}

}  // namespace gnnlayers
