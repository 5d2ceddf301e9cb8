// gather_graphs. A layer of the grid owns a field, and a few neighboring blocks one graph of it.
// The sources may lie in pinned host memory.
#include "common/gather_graphs.h"
#include "cuda/runtime.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kBlock = 128, kWordsPerThread = 8, kMostSharers = 1024;

__global__ void __launch_bounds__(kBlock)
    gather_fields(const __grid_constant__ GatherGraphsArgs args, int sharers) {
  args.fields[blockIdx.y].write(args.chosen, blockIdx.x / sharers,
                                blockIdx.x % sharers * kBlock + threadIdx.x, sharers * kBlock);
}

}  // namespace
}  // namespace cuda

void gather_graphs(const GatherGraphsArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  int64_t words = 0;
  for (int k = 0; k < args.count; ++k)
    words = greater(words, args.fields[k].rows * args.fields[k].inner);
  const int64_t graphs = args.chosen.graphs + 1;
  const int sharers =
      clamped<int64_t>(words / graphs / (kBlock * kWordsPerThread), 1, kMostSharers);
  launch(gather_fields, {graphs * sharers, kBlock, 0, args.count}, context, args, sharers);
}

}  // namespace gnnlayers
