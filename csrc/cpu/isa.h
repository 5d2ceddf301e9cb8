// The vectorised kernels are compiled once per instruction set, each time into the namespace that
// GNN_ISA names, and chosen at run time.
#pragma once

#include "common/kernels.h"

namespace gnnlayers::cpu {

struct Isa {
  const char* name;
  decltype(&gnnlayers::reduce) reduce;
  decltype(&gnnlayers::map) map;
  decltype(&gnnlayers::typed_matmul) typed_matmul;
  decltype(&gnnlayers::weight_gradient) weight_gradient;
};

// The widest set that this processor has, or a narrower one named by GNNLAYERS_CPU_ISA.
const Isa& active_isa();

#define GNN_DECLARE_ISA(isa)                               \
  namespace isa {                                          \
  void reduce(const ReduceArgs&, const Context&);          \
  void map(const MapArgs&, const Context&);                \
  void typed_matmul(const MatmulArgs&, const Context&);    \
  void weight_gradient(const MatmulArgs&, const Context&); \
  }

GNN_DECLARE_ISA(baseline)
GNN_DECLARE_ISA(avx2)
GNN_DECLARE_ISA(avx512)

}  // namespace gnnlayers::cpu
