#include "cuda/matmul/tiling.cuh"

namespace gnnlayers::cuda {
const MatmulVariant kFloat64 = kVariant<double, Math::kScalar>;
}
