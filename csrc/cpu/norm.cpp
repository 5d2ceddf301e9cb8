// The norm kernel. A task owns one part of the rows.
#include <cmath>

#include "cpu/elements.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

template <class A, class Term>
GNN_INLINE A mean_of(int width, Term term) {
  A sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < width; ++i) sum += term(i);
  return sum / width;
}

template <class T>
__attribute__((flatten)) void normalize_part(const NormArgs args, int part) {
  using A = Accumulator<T>;
  const int width = args.width;
  const A *scale = static_cast<const A*>(args.scale), *shift = static_cast<const A*>(args.shift);
  alignas(64) A x[kWidestNorm], grad[kWidestNorm], sums[2][kWidestNorm] = {};
  for (int64_t row = args.first_row(part), last = args.first_row(part + 1); row < last; ++row) {
    convert(static_cast<const T*>(args.x) + row * width, width, x);
    const A mean = mean_of<A>(width, [&](int i) { return x[i]; });
    const A variance = mean_of<A>(width, [&](int i) { return (x[i] - mean) * (x[i] - mean); });
    const A gain = 1 / std::sqrt(variance + static_cast<A>(args.epsilon));
    if (!args.sums) {
#pragma omp simd
      for (int i = 0; i < width; ++i) {
        const A result = (x[i] - mean) * gain * scale[i] + shift[i];
        x[i] = args.passed(result, result);
      }
    } else {
      convert(static_cast<const T*>(args.upstream) + row * width, width, grad);
#pragma omp simd
      for (int i = 0; i < width; ++i) {
        x[i] = (x[i] - mean) * gain;
        const A passed = args.passed(x[i] * scale[i] + shift[i], grad[i]);
        sums[0][i] += passed * x[i], sums[1][i] += passed;
        grad[i] = passed * scale[i];
      }
      const A level = mean_of<A>(width, [&](int i) { return grad[i]; });
      const A tilt = mean_of<A>(width, [&](int i) { return grad[i] * x[i]; });
#pragma omp simd
      for (int i = 0; i < width; ++i) x[i] = gain * (grad[i] - level - x[i] * tilt);
    }
    convert(x, width, static_cast<T*>(args.out) + row * width);
  }
  for (int k = 0; args.sums && k < 2; ++k) {
    convert(sums[k], width, static_cast<A*>(args.sums) + (2 * part + k) * width);
  }
}

}  // namespace

void layer_norm(const NormArgs& args, const Context& context) {
  const int threads =
      task_count(int64_t{args.rows} * args.width, kElementsPerTask, context.threads);
  dispatch_dtype(args.dtype, [&](auto element) {
    parallel_for(args.parts, threads,
                 [&](int part) { normalize_part<decltype(element)>(args, part); });
  });
}

}  // namespace gnnlayers::cpu::GNN_ISA
