#include "cuda/segment_matmul/tiling.cuh"

namespace gnnlayers::cuda {
const MatmulVariant kFloat64 = kVariant<double, Math::kScalar>;
}
