#include "cuda/segment_matmul/tiling.cuh"

namespace gnnlayers::cuda {
const MatmulVariant kSplitTf32 = kVariant<float, Math::kSplitTf32>;
}
