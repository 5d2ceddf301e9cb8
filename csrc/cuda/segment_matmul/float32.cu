#include "cuda/segment_matmul/tiling.cuh"

namespace gnnlayers::cuda {
const MatmulVariant kFloat32 = kVariant<float, Math::kScalar>;
}
