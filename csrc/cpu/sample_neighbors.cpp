// sample_neighbors. A thread owns a run of a step's indices.
#include <cstring>
#include <utility>

#include "common/sampler.h"
#include "cpu/parallel.h"

namespace gnnlayers {
namespace {

struct Host {
  const Context& context;

  template <class Step>
  void for_each(int64_t count, const Step& step) const {
    constexpr int64_t kRun = 1 << 12;
    cpu::parallel_for(divide_up(count, kRun), context.threads, [&](int64_t run) {
      const Step own = step;  // whose fields no store can then alias
      for (int64_t i = run * kRun; i < lesser(count, (run + 1) * kRun); ++i) own(i);
    });
  }

  template <class T>
  void scan(T* values, int64_t count) const {
    T sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += std::exchange(values[i], sum);
    values[count] = sum;
  }

  void upload(void* to, const void* from, size_t bytes) const { std::memcpy(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes) const { std::memcpy(to, from, bytes); }
};

}  // namespace

void sample_neighbors(const SampleArgs& args, SampleResult* result, const Context& context) {
  sampling::Sampler<Host>(args, *result, context).run();
}

}  // namespace gnnlayers
