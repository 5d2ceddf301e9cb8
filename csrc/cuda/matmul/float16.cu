#include "cuda/matmul/tiling.cuh"

namespace gnnlayers::cuda {
const MatmulVariant kFloat16 = kVariant<__half, Math::kHalf>;
}
