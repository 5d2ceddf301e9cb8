// sample_neighbors. A thread owns one index of a step.
#include <cub/device/device_scan.cuh>

#include "common/sampler.h"
#include "cuda/runtime.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

template <class Step>
__global__ void __launch_bounds__(kThreads) run_step(int64_t count, const Step step) {
  if (thread_index() < count) step(thread_index());
}

struct Gpu {
  const Context& context;

  template <class Step>
  void for_each(int64_t count, const Step& step) const {
    launch(run_step<Step>, threads_for(count), context, count, step);
  }

  template <class T>
  void scan(T* values, int64_t count) const {
    // CUB reads the last element too, though no sum has it.
    check(cudaMemsetAsync(values + count, 0, sizeof(T), stream_of(context)));
    size_t bytes = 0;
    const auto run = [&](void* workspace) {
      check(cub::DeviceScan::ExclusiveSum(workspace, bytes, values, values, int(count + 1),
                                          stream_of(context)));
    };
    run(nullptr);
    run(context.allocate(bytes));
  }

  void upload(void* to, const void* from, size_t bytes) const { send(to, from, bytes, context); }

  void download(void* to, const void* from, size_t bytes) const {
    read_back(to, from, bytes, context);
  }
};

}  // namespace
}  // namespace cuda

void sample_neighbors(const SampleArgs& args, SampleResult* result, const Context& context) {
  cuda::enter(context);
  sampling::Sampler<cuda::Gpu>(args, *result, context).run();
}

}  // namespace gnnlayers
