// The segment matmul's kernels for one element type and Math. Each has a source file of its own, so
// that they compile side by side.
#pragma once

#include "common/segment_matmul.h"

namespace gnnlayers::cuda {

// The first two take at most a Batch of problems; a product's all have their weights laid out
// alike.
struct MatmulVariant {
  void (*product)(const MatmulProblem*, int, const Context&);
  void (*gradient)(const MatmulProblem*, int, const Context&);
  // False if no kernel suits these widths.
  bool (*both_gradients)(const MatmulProblem& gradient, const MatmulProblem& product,
                         const Context&);
};

extern const MatmulVariant kFloat16, kBFloat16, kTf32, kSplitTf32, kFloat32, kFloat64;
extern const MatmulVariant kHopperSplitTf32;  // only in a build for compute capability 9.0

inline bool weight_transposed(const MatmulProblem& p) { return p.n_stride != 1; }

}  // namespace gnnlayers::cuda
