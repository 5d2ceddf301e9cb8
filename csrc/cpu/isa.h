// The vectorized kernels are compiled once per instruction set, each time into the namespace that
// GNN_ISA names, and chosen at run time.
#pragma once

#include "common/kernels.h"
#include "cpu/edge_program.h"

// Calls X(name, arguments) for each of them.
#define GNN_VECTORIZED_KERNELS(X) \
  X(spmm, SpmmArgs)               \
  X(sddmm, SddmmArgs)             \
  X(attention, AttentionArgs)     \
  X(rspmm, RspmmArgs)             \
  X(edge_program, ProgramArgs)    \
  X(layer_norm, NormArgs)         \
  X(segment_matmul, MatmulArgs)   \
  X(weight_gradient, MatmulArgs)

namespace gnnlayers::cpu {

#define GNN_MEMBER(kernel, Args) decltype(&gnnlayers::kernel) kernel;

struct Isa {
  const char* name;
  GNN_VECTORIZED_KERNELS(GNN_MEMBER)
};

// The widest set that this processor has, or a narrower one named by GNNLAYERS_CPU_ISA.
const Isa& active_isa();

#define GNN_DECLARE(kernel, Args) void kernel(const Args&, const Context&);
#define GNN_ADDRESS(kernel, Args) kernel,
#define GNN_DECLARE_ISA(isa)                                         \
  namespace isa {                                                    \
  GNN_VECTORIZED_KERNELS(GNN_DECLARE)                                \
  constexpr Isa kKernels{#isa, GNN_VECTORIZED_KERNELS(GNN_ADDRESS)}; \
  }

GNN_DECLARE_ISA(baseline)
GNN_DECLARE_ISA(avx2)
GNN_DECLARE_ISA(avx512)

}  // namespace gnnlayers::cpu
