#include "cuda/segment_matmul/tiling.cuh"

namespace gnnlayers::cuda {
const MatmulVariant kFloat16 = kVariant<__half, Math::kHalf>;
}
