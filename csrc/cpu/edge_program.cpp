// The interpreter. A task owns a run of whole rows, and takes their edges a block at a time: it
// reads the inputs into registers that stay in the first cache, and each instruction is one loop.
#include <atomic>

#include "common/reducers.h"
#include "cpu/isa.h"
#include "cpu/maths.h"
#include "cpu/parallel.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

constexpr int kBlockElements = 512;
// A loop has only whole groups, so that an edge's value does not depend on its place in a block.
// Backward finds an extreme's edges by computing them again in another order.
constexpr int kGroup = 16;

template <class To, class From>
GNN_INLINE void move(const From* from, int64_t stride, int count, To* to) {
  // `convert` takes no mask, and a half type only beside a float.
  constexpr bool kConverts = !std::is_same_v<From, uint8_t> && sizeof(From) != 4 * sizeof(To) &&
                             sizeof(To) != 4 * sizeof(From);
  const auto element = [&](int i) {
    return static_cast<To>(static_cast<Accumulator<From>>(from[i * stride]));
  };
  if constexpr (kConverts) {
    if (stride == 1) return convert(from, count, to);
  }
  if (stride == 0) return fill(to, count, element(0));
  for (int i = 0; i < count; ++i) to[i] = element(i);
}

template <class Body>
void dispatch_element(const Table& table, Body body) {
  table.is_mask ? body(uint8_t{}) : dispatch_dtype(table.dtype, body);
}

template <class A>
class Interpreter {
 public:
  static int edges_of(const ProgramArgs& args) {
    return greater(kBlockElements / (args.outer * args.inner), 1);
  }
  static int64_t pitch_of(const ProgramArgs& args) {
    return divide_up(edges_of(args) * args.outer * args.inner, kGroup) * kGroup;
  }
  // Behind the registers, each output has one for the row that it is reducing.
  static int64_t elements_of(const ProgramArgs& args) {
    return pitch_of(args) * (args.registers + args.outputs.size());
  }

  Interpreter(const ProgramArgs& args, A* memory)
      : args_(args), memory_(memory), pitch_(pitch_of(args)), width_(args.outer * args.inner) {
    std::fill_n(memory, elements_of(args), A(0));
    for (size_t k = 0; k < args.inputs.size(); ++k) {
      if (args.inputs[k].row_stride == 0) read(k, 0, edges_of(args));
    }
  }

  void run(int first_row, int last_row) {
    const int32_t* rowptr = args_.csr.rowptr;
    for (int first = rowptr[first_row], count; first < rowptr[last_row]; first += count) {
      count = lesser(edges_of(args_), rowptr[last_row] - first);
      for (size_t k = 0; k < args_.inputs.size(); ++k) {
        if (args_.inputs[k].row_stride != 0) read(k, first, count);
      }
      for (const Instruction& instruction : args_.instructions) apply(instruction, count * width_);
      for (size_t k = 0; k < args_.outputs.size(); ++k) {
        dispatch_dtype(args_.outputs[k].table.dtype,
                       [&](auto element) { end<decltype(element)>(k, first, count); });
      }
    }
    for (const ProgramOutput& output : args_.outputs) {
      if (output.ending >= Ending::kSum) clear_empty(output.table, first_row, last_row);
    }
  }

 private:
  A* at(int number) const { return memory_ + number * pitch_; }

  // Null if the row does not exist. All edges share that of a table without a row stride.
  template <class T>
  GNN_INLINE static T* row_of(const Table& table, int position) {
    const int row = table.row_stride ? guarded_row(table.index, position, table.rows)
                                     : guarded_row(nullptr, 0, table.rows);
    return row < 0 ? nullptr : static_cast<T*>(table.data) + row * table.row_stride;
  }

  template <class T>
  GNN_INLINE void fetch_ahead(const Table& table, int position, int elements) const {
    constexpr int kAhead = 8, kMostBytes = 512;
    if (position + kAhead >= args_.csr.positions) return;
    if (const T* row = row_of<T>(table, position + kAhead))
      prefetch(row, lesser<int>(elements, kMostBytes / sizeof(T)));
  }

  void read(int input, int first, int count) const {
    const Table table = args_.inputs[input];
    const bool flat = table.outer_stride == args_.inner * table.inner_stride;
    const int lines = flat ? 1 : args_.outer, columns = width_ / lines;
    dispatch_element(table, [&](auto element) {
      using T = decltype(element);
      A* to = at(input);
      for (int position = first; position < first + count; ++position) {
        fetch_ahead<T>(table, position, table.inner_stride ? width_ : 1);
        const T* row = row_of<T>(table, position);
        for (int line = 0; line < lines; ++line, to += columns) {
          row ? move(row + line * table.outer_stride, table.inner_stride, columns, to)
              : fill(to, columns, A(0));
        }
      }
    });
  }

  template <class Formula>
  GNN_INLINE void each(const Instruction& instruction, int count, Formula formula) const {
    const auto [first, second, third] = instruction.arguments;
    const A *a = at(first), *b = at(second), *c = at(third);
    A* result = at(instruction.result);
    for (int64_t group = 0; group < count; group += kGroup) {
#pragma omp simd
      for (int64_t i = 0; i < kGroup; ++i)
        result[group + i] = formula(a[group + i], b[group + i], c[group + i]);
    }
  }

  void apply(const Instruction& instruction, int count) const {
#define GNN_APPLY(name, value)      \
  case Function::name:              \
    return each(instruction, count, \
                [](A a, A b, A c) __attribute__((always_inline)) { return A(value); });

    switch (instruction.function) { GNN_FUNCTIONS(GNN_APPLY) }
  }

  template <class T>
  void end(int number, int first, int count) const {
    const auto& [table, from, ending] = args_.outputs[number];
    A *values = at(from), *total = at(args_.registers + number);
    if (ending == Ending::kSum) return reduce<T, Sum>(table, values, total, first, count);
    if (ending == Ending::kMin) return reduce<T, Min>(table, values, total, first, count);
    if (ending == Ending::kMax) return reduce<T, Max>(table, values, total, first, count);
    const bool sums = ending == Ending::kInnerSum;
    const int columns = sums ? args_.outer : width_, inner = args_.inner;
    for (int position = first; position < first + count; ++position, values += width_) {
      for (int line = 0; sums && line < columns; ++line) {
        A sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < inner; ++i) sum += values[line * inner + i];
        total[line] = sum;
      }
      fetch_ahead<T>(table, position, columns);
      if (T* row = row_of<T>(table, position)) move(sums ? total : values, 1, columns, row);
    }
  }

  template <class T, class Reducer>
  void reduce(const Table& table, const A* values, A* total, int first, int count) const {
    const int width = width_;
    for (int position = first; position < first + count; ++position, values += width) {
      const int row = args_.keys[position];
      if (position == args_.csr.rowptr[row]) {
        convert(values, width, total);
      } else {
#pragma omp simd
        for (int i = 0; i < width; ++i)
          total[i] = Reducer::template merge<A>({{total[i]}}, {{values[i]}}).at[0];
      }
      if (position + 1 == args_.csr.rowptr[row + 1])
        move(total, 1, width, static_cast<T*>(table.data) + int64_t{row} * width);
    }
  }

  void clear_empty(const Table& table, int first_row, int last_row) const {
    dispatch_dtype(table.dtype, [&](auto zero) {
      for (int64_t row = first_row; row < last_row; ++row) {
        if (args_.csr.rowptr[row] == args_.csr.rowptr[row + 1])
          fill(static_cast<decltype(zero)*>(table.data) + row * width_, width_, zero);
      }
    });
  }

  const ProgramArgs& args_;
  A* memory_;
  int64_t pitch_;
  int width_;
};

template <class A>
void interpret(const ProgramArgs& args, const Context& context) {
  const Csr& csr = args.csr;
  const int64_t work = (int64_t{csr.positions} + csr.rows) * args.outer * args.inner;
  const int tasks = task_count(work, kElementsPerTask, 16 * context.threads);
  const int threads = lesser(tasks, context.threads);
  const int64_t own = Interpreter<A>::elements_of(args);
  A* memory = context.workspace<A>(threads * own);
  std::atomic<int> next{0};
  parallel_for(threads, context.threads, [&](int64_t thread) {
    Interpreter<A> interpreter(args, memory + thread * own);
    for (int task; (task = next++) < tasks;)
      interpreter.run(first_row(csr, task, tasks), first_row(csr, task + 1, tasks));
  });
}

}  // namespace

void edge_program(const ProgramArgs& args, const Context& context) {
  (args.dtype == DType::kFloat64 ? interpret<double> : interpret<float>)(args, context);
}

}  // namespace gnnlayers::cpu::GNN_ISA
