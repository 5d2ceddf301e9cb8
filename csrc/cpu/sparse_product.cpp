// The sparse product, a row of c at a time through a dense row that each thread keeps. It is all
// scattered accesses, so only the baseline instruction set compiles it.
#include <algorithm>
#include <atomic>

#include "common/kernels.h"
#include "cpu/elements.h"
#include "cpu/parallel.h"

namespace gnnlayers {
namespace {

using namespace cpu;
using namespace cpu::GNN_ISA;

constexpr int kRowsPerTask = 64;
constexpr int kEntriesPerThread = 1 << 11;

int thread_count(const SparseMatrix& a, const Context& context) {
  return task_count(a.entries, kEntriesPerThread, context.threads);
}

// Hands out the rows. `start(thread)` sets a thread up, and returns what it does with each.
template <class Start>
void for_each_row(int rows, int threads, Start start) {
  std::atomic<int64_t> next{0};
  parallel_for(threads, threads, [&](int64_t thread) {
    auto visit = start(thread);
    for (int64_t first; (first = next.fetch_add(kRowsPerTask)) < rows;) {
      for (int row = first; row < lesser<int64_t>(first + kRowsPerTask, rows); ++row) visit(row);
    }
  });
}

// Calls visit(entry of b) for the row of b that entry e of a meets.
template <class Visit>
GNN_INLINE void for_each_partner(const SparseMatrix& a, const SparseMatrix& b, int e, Visit visit) {
  for (int f = b.offsets[a.columns[e]], end = b.offsets[a.columns[e] + 1]; f < end; ++f) visit(f);
}

// Marks a row's columns in `marks`, which it finds and leaves zero, and writes them to `sorted`.
// `list` is scratch.
int row_pattern(const PatternArgs& args, int row, uint8_t* marks, int32_t* list, int32_t* sorted) {
  const auto [a, b, c, width] = args;
  const int32_t* columns = b.columns;
  const int first = a.offsets[row], last = a.offsets[row + 1];
  int64_t products = 0;
  for (int e = first; e < last; ++e) {
    products += b.offsets[a.columns[e] + 1] - b.offsets[a.columns[e]];
  }
  int count = 0;
  if (products * 64 < width) {
    for (int e = first; e < last; ++e) {
      for_each_partner(a, b, e, [&](int f) {
        const int column = list[count] = columns[f];
        count += 1 - marks[column];
        marks[column] = 1;
      });
    }
    for (int i = 0; i < count; ++i) marks[list[i]] = 0;
    if (sorted) std::sort(sorted, std::copy_n(list, count, sorted));
    return count;
  }
  // For a row this full, reading all marks is quicker than sorting.
  for (int e = first; e < last; ++e) {
    for_each_partner(a, b, e, [=](int f) { marks[columns[f]] = 1; });
  }
  if (!sorted) {
#pragma omp simd reduction(+ : count)
    for (int i = 0; i < width; ++i) count += marks[i];
  }
  for (int start = 0; sorted && start < width; start += 64) {
    uint64_t bits = 0;
    for (int i = 0; i < 64; i += 8) {
      uint64_t eight;
      std::memcpy(&eight, marks + start + i, 8);
      bits |= (eight * 0x0102040810204080 >> 56) << i;  // gathers the bytes' lowest bits
    }
    for (; bits; bits &= bits - 1) sorted[count++] = start + __builtin_ctzll(bits);
  }
  std::memset(marks, 0, width);
  return count;
}

template <class T>
void solve(const SparseProductArgs& args, const Context& context) {
  using A = Accumulator<T>;
  const SparseMatrix a = args.a, b = args.b, c = args.c;
  const auto value = [](const SparseMatrix& matrix, int e) {
    return static_cast<A>(static_cast<const T*>(matrix.values)[e]);
  };
  const int threads = thread_count(a, context);
  const int64_t pitch = divide_up(args.width, 16) * 16;
  A* dense_rows = context.workspace<A>(threads * pitch);
  const auto spread = [&](int row, A* dense) {
    for (int g = c.offsets[row]; g < c.offsets[row + 1]; ++g) dense[c.columns[g]] = value(c, g);
  };

  if (args.unknown == Unknown::kC) {
    return for_each_row(a.height, threads, [&](int64_t thread) {
      A* dense = dense_rows + thread * pitch;
      fill(dense, args.width, A(0));
      return [=](int row) {
        for (int e = a.offsets[row]; e < a.offsets[row + 1]; ++e) {
          const A factor = value(a, e);
          for_each_partner(a, b, e, [&](int f) { dense[b.columns[f]] += factor * value(b, f); });
        }
        for (int g = c.offsets[row]; g < c.offsets[row + 1]; ++g) {
          static_cast<T*>(c.values)[g] = static_cast<T>(dense[c.columns[g]]);
          dense[c.columns[g]] = 0;
        }
      };
    });
  }
  if (args.unknown == Unknown::kA) {
    return for_each_row(a.height, threads, [&](int64_t thread) {
      return [=, dense = dense_rows + thread * pitch](int row) {
        spread(row, dense);
        for (int e = a.offsets[row]; e < a.offsets[row + 1]; ++e) {
          A sum = 0;
          for_each_partner(a, b, e, [&](int f) { sum += value(b, f) * dense[b.columns[f]]; });
          static_cast<T*>(a.values)[e] = static_cast<T>(sum);
        }
      };
    });
  }
  // Every row of a adds to b's gradient, so here a thread owns a run of b's rows instead.
  A* sums = context.workspace<A>(b.entries);
  parallel_for(threads, threads, [&](int64_t thread) {
    const auto bound = [&](int64_t t) {
      return first_position(b.offsets, b.height + 1, b.entries * t / threads);
    };
    const int low = bound(thread), high = bound(thread + 1);
    const int first = b.offsets[low], count = b.offsets[high] - first;
    A* dense = dense_rows + thread * pitch;
    fill(sums + first, count, A(0));
    for (int row = 0; row < a.height; ++row) {
      const int begin = find_column(a.columns, a.offsets[row], a.offsets[row + 1], low);
      const int end = find_column(a.columns, begin, a.offsets[row + 1], high);
      if (begin < end) spread(row, dense);
      for (int e = begin; e < end; ++e) {
        const A factor = value(a, e);
        for_each_partner(a, b, e, [&](int f) { sums[f] += factor * dense[b.columns[f]]; });
      }
    }
    convert(sums + first, count, static_cast<T*>(b.values) + first);
  });
}

}  // namespace

void product_pattern(const PatternArgs& args, const Context& context) {
  const SparseMatrix& c = args.c;
  const int threads = thread_count(args.a, context);
  const int64_t pitch = divide_up(args.width + 1, 64) * 64;
  auto* marks = context.workspace<uint8_t>(threads * pitch);
  auto* lists = context.workspace<int32_t>(threads * pitch / 64);
  for_each_row(args.a.height, threads, [&](int64_t thread) {
    uint8_t* mine = marks + thread * pitch;
    std::memset(mine, 0, pitch);
    return [&, mine, list = lists + thread * pitch / 64](int row) {
      if (c.columns) {
        const int count = row_pattern(args, row, mine, list, c.columns + c.offsets[row]);
        fill(c.rows + c.offsets[row], count, row);
      } else {
        c.offsets[row + 1] = row_pattern(args, row, mine, list, nullptr);
      }
    };
  });
}

void sparse_product(const SparseProductArgs& args, const Context& context) {
  dispatch_dtype(args.dtype, [&](auto element) { solve<decltype(element)>(args, context); });
}

}  // namespace gnnlayers
