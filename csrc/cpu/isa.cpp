#include "cpu/isa.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace gnnlayers {
namespace cpu {
namespace {

#define GNN_ISA_KERNELS(isa) \
  Isa { #isa, isa::reduce, isa::map, isa::typed_matmul, isa::weight_gradient }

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
  if (avx512 && limit == "avx512") return GNN_ISA_KERNELS(avx512);
  if (avx2 && limit != "baseline") return GNN_ISA_KERNELS(avx2);
#endif
  return GNN_ISA_KERNELS(baseline);
}

}  // namespace

const Isa& active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

}  // namespace cpu

void reduce(const ReduceArgs& args, const Context& context) {
  cpu::active_isa().reduce(args, context);
}

void map(const MapArgs& args, const Context& context) { cpu::active_isa().map(args, context); }

void typed_matmul(const MatmulArgs& args, const Context& context) {
  cpu::active_isa().typed_matmul(args, context);
}

void weight_gradient(const MatmulArgs& args, const Context& context) {
  cpu::active_isa().weight_gradient(args, context);
}

}  // namespace gnnlayers
