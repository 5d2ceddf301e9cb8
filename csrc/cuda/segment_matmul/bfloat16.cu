#include "cuda/segment_matmul/tiling.cuh"

namespace gnnlayers::cuda {
const MatmulVariant kBFloat16 = kVariant<__nv_bfloat16, Math::kHalf>;
}
