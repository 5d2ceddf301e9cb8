// The segment matmul's entry points: pick the variant, and cut the problems into batches.
#include "common/kernels.h"
#include "cuda/segment_matmul/schedule.cuh"
#include "cuda/segment_matmul/variants.h"

namespace gnnlayers {
namespace cuda {
namespace {

const MatmulVariant& float32_variant(bool allow_tf32, const Traits& traits) {
  if (allow_tf32 && traits.capability >= 80) return kTf32;
#ifdef GNN_HOPPER
  if (traits.capability == 90) return kHopperSplitTf32;
#endif
  return traits.splits_float32 ? kSplitTf32 : kFloat32;
}

const MatmulVariant& variant_of(const MatmulArgs& args, int device) {
  if (args.dtype == DType::kFloat32) return float32_variant(args.allow_tf32, traits_of(device));
  if (args.dtype == DType::kFloat64) return kFloat64;
  return args.dtype == DType::kFloat16 ? kFloat16 : kBFloat16;
}

template <class Launch>
void launch_batches(const MatmulArgs& args, const Context& context, Launch launch) {
  enter(context);
  for (const bool transposed : {false, true}) {
    MatmulProblem batch[Batch::kCapacity];
    int count = 0;
    for (int i = 0; i < args.count; ++i) {
      if (weight_transposed(args.problems[i]) == transposed) batch[count++] = args.problems[i];
      if (count == Batch::kCapacity || (count > 0 && i + 1 == args.count)) {
        launch(batch, count, context);
        count = 0;
      }
    }
  }
}

}  // namespace
}  // namespace cuda

void segment_matmul(const MatmulArgs& args, const Context& context) {
  cuda::launch_batches(args, context, cuda::variant_of(args, context.device).product);
}

void weight_gradient(const MatmulArgs& args, const Context& context) {
  const cuda::MatmulVariant& variant = cuda::variant_of(args, context.device);
  if (args.input_gradient) {
    cuda::enter(context);
    if (variant.both_gradients(*args.problems, *args.input_gradient, context)) return;
    variant.product(args.input_gradient, 1, context);
  }
  cuda::launch_batches(args, context, variant.gradient);
}

}  // namespace gnnlayers
