#include "cpu/isa.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#ifdef GNN_X86
#include <cpuid.h>
#endif

namespace gnnlayers {
namespace cpu {
namespace {

#ifdef GNN_X86
// Whether the processor has these features, and the system saves their registers. The compilers'
// own test for that needs a library that Windows lacks.
bool supports(unsigned features, unsigned registers) {
  constexpr unsigned kBasic = bit_OSXSAVE | bit_FMA | bit_F16C;
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || (c & kBasic) != kBasic) return false;
  asm("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  if ((a & registers) != registers) return false;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & features) == features;
}
#endif

Isa choose_isa() {
  const char* setting = std::getenv("GNNLAYERS_CPU_ISA");
  const std::string limit = setting && *setting ? setting : "avx512";
  if (limit != "baseline" && limit != "avx2" && limit != "avx512") {
    throw std::invalid_argument("GNNLAYERS_CPU_ISA must be baseline, avx2 or avx512, got '" +
                                limit + "'");
  }
#ifdef GNN_X86
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6;
  const bool avx2 = supports(bit_AVX2, kYmm);
  const bool avx512 =
      supports(bit_AVX2 | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL, kZmm);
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
