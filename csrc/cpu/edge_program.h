// Arguments of the interpreter, which runs on a CPU what a GPU compiles: one pass of a program of
// gnnlayers/_compiler, over the edges in a CSR's order.
#pragma once

#include <vector>

#include "common/context.h"
#include "common/csr.h"

// Calls X(name, its value) for each function of formula.py, whose arguments are a, b and c.
#define GNN_FUNCTIONS(X)                                \
  X(add, a + b)                                         \
  X(sub, a - b)                                         \
  X(mul, (a * b))                                       \
  X(div, a / b)                                         \
  X(pow, std::pow(a, b))                                \
  X(neg, -a)                                            \
  X(exp, maths::exp(a))                                 \
  X(expm1, maths::expm1(a))                             \
  X(log, maths::log(a))                                 \
  X(log1p, maths::log1p(a))                             \
  X(sqrt, std::sqrt(a))                                 \
  X(rsqrt, 1 / std::sqrt(a))                            \
  X(sin, std::sin(a))                                   \
  X(cos, std::cos(a))                                   \
  X(tanh, maths::tanh(a))                               \
  X(sigmoid, 1 / (1 + maths::exp(-a)))                  \
  X(erf, maths::erf(a))                                 \
  X(softplus, a > 20 ? a : maths::log1p(maths::exp(a))) \
  X(abs, std::abs(a))                                   \
  X(relu, a <= 0 ? 0 : a)                               \
  X(if_above, b <= 0 ? 0 : a)                           \
  X(maximum, Max::of(a, b))                             \
  X(where, a != 0 ? b : c)                              \
  X(sign, a > 0 ? 1 : a < 0 ? -1 : 0)                   \
  X(gt, a > b)                                          \
  X(ge, a >= b)                                         \
  X(eq, a == b)

namespace gnnlayers {

#define GNN_FUNCTION_ENUMERATOR(name, value) name,
enum class Function { GNN_FUNCTIONS(GNN_FUNCTION_ENUMERATOR) };

// [rows, outer, inner], in strides of elements. A stride of 0 broadcasts.
struct Table {
  void* data;
  DType dtype;
  bool is_mask;          // of bools, whatever the dtype
  const int32_t* index;  // the row at each position; null if it is the position
  int rows;
  int64_t row_stride, outer_stride, inner_stride;
};

// A register holds one value for each column of a block of edges.
struct Instruction {
  Function function;
  int result, arguments[3];
};

// What becomes of a register: each edge's row, or that row's sum over the inner axis; or the sum,
// min or max of each row of the CSR, which is 0 without edges.
enum class Ending { kStore, kInnerSum, kSum, kMin, kMax };

struct ProgramOutput {
  Table table;  // contiguous
  int from;     // a register
  Ending ending;
};

struct ProgramArgs {
  DType dtype;  // that it computes in: float32 or float64
  int outer, inner, registers;
  Csr csr;
  const int32_t* keys;        // the row at each position
  std::vector<Table> inputs;  // of the first registers, which no instruction writes
  std::vector<Instruction> instructions;
  std::vector<ProgramOutput> outputs;
};

void edge_program(const ProgramArgs& args, const Context& context);

}  // namespace gnnlayers
