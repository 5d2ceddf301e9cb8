#include "cuda/matmul/tiling.cuh"

namespace gnnlayers::cuda {
const MatmulVariant kSplitTf32 = kVariant<float, Math::kSplitTf32>;
}
