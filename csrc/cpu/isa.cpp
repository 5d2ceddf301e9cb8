#include "cpu/isa.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace gnnlayers {
namespace cpu {
namespace {

Isa choose_isa() {
  const char* setting = std::getenv("GNNLAYERS_CPU_ISA");
  const std::string limit = setting && *setting ? setting : "avx512";
  if (limit != "baseline" && limit != "avx2" && limit != "avx512") {
    throw std::invalid_argument("GNNLAYERS_CPU_ISA must be baseline, avx2 or avx512, got '" +
                                limit + "'");
  }
#ifdef GNN_X86
  // Every processor with AVX2 and FMA also has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && limit == "avx512") return avx512::kKernels;
  if (avx2 && limit != "baseline") return avx2::kKernels;
#endif
  return baseline::kKernels;
}

}  // namespace

const Isa& active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

}  // namespace cpu

#define GNN_FORWARD(kernel, Args) \
  void kernel(const Args& args, const Context& context) { cpu::active_isa().kernel(args, context); }

GNN_VECTORIZED_KERNELS(GNN_FORWARD)

}  // namespace gnnlayers
