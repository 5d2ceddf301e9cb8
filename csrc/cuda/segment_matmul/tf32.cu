#include "cuda/segment_matmul/tiling.cuh"

namespace gnnlayers::cuda {
const MatmulVariant kTf32 = kVariant<float, Math::kTf32>;
}
