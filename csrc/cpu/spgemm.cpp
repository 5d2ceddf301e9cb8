// SpGEMM, a row of c at a time through a dense row that each thread keeps. It is all
// scattered accesses, so only the baseline instruction set compiles it.
#include <algorithm>
#include <atomic>
#include <utility>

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
  for (int f = b.rowptr[a.columns[e]], end = b.rowptr[a.columns[e] + 1]; f < end; ++f) visit(f);
}

// Calls visit(column) for each partial product of a row.
template <class Visit>
GNN_INLINE void for_each_column(const PatternArgs& args, int row, Visit visit) {
  const int32_t* columns = args.b.columns;
  for (int e = args.a.rowptr[row], end = args.a.rowptr[row + 1]; e < end; ++e) {
    for_each_partner(args.a, args.b, e, [&](int f) { visit(columns[f]); });
  }
}

void count_columns(const PatternArgs& args, int threads, const Context& context) {
  int32_t* last_rows = context.workspace<int32_t>(int64_t{threads} * args.width);
  for_each_row(args.a.height, threads, [&](int64_t thread) {
    int32_t* last_row = last_rows + thread * args.width;  // that had each column
    fill(last_row, args.width, -1);
    return [&, last_row](int row) {
      int count = 0;
      for_each_column(args, row,
                      [&](int column) { count += std::exchange(last_row[column], row) != row; });
      args.c.rowptr[row + 1] = count;
    };
  });
}

// A bitmap sorts a row's columns, with a summary bit for each word that is not empty. Both are left
// zero for the next row.
void list_columns(const PatternArgs& args, int threads, const Context& context) {
  const int summary_words = divide_up(args.width, 64 * 64);
  const int64_t pitch = int64_t{summary_words} * 65 + 8;
  uint64_t* bitmaps = context.workspace<uint64_t>(threads * pitch);
  for_each_row(args.a.height, threads, [&](int64_t thread) {
    uint64_t *summary = bitmaps + thread * pitch, *words = summary + summary_words;
    std::fill_n(summary, pitch, 0);
    return [&, summary, words](int row) {
      const int first = args.c.rowptr[row], count = args.c.rowptr[row + 1] - first;
      int32_t* out = args.c.columns + first;
      fill(args.c.rows + first, count, row);
      if (count < summary_words / 16) {  // too few to be worth reading the summary
        for_each_column(args, row, [&](int column) {
          const uint64_t bit = uint64_t{1} << (column & 63);
          if (!(words[column >> 6] & bit)) *out++ = column;
          words[column >> 6] |= bit;
        });
        for (int i = 1; i <= count; ++i) words[out[-i] >> 6] = 0;
        return std::sort(out - count, out);
      }
      for_each_column(args, row, [&](int column) {
        words[column >> 6] |= uint64_t{1} << (column & 63);
        summary[column >> 12] |= uint64_t{1} << (column >> 6 & 63);
      });
      for (int i = 0; i < summary_words; ++i) {
        for (uint64_t used = std::exchange(summary[i], 0); used; used &= used - 1) {
          const int word = 64 * i + __builtin_ctzll(used);
          for (uint64_t bits = std::exchange(words[word], 0); bits; bits &= bits - 1) {
            *out++ = 64 * word + __builtin_ctzll(bits);
          }
        }
      }
    };
  });
}

template <class T>
void solve(const SpgemmArgs& args, const Context& context) {
  using A = Accumulator<T>;
  const SparseMatrix a = args.a, b = args.b, c = args.c;
  const auto value = [](const SparseMatrix& matrix, int e) {
    return static_cast<A>(static_cast<const T*>(matrix.values)[e]);
  };
  const int threads = thread_count(a, context);
  const int64_t pitch = divide_up(args.width, 16) * 16;
  A* dense_rows = context.workspace<A>(threads * pitch);
  const auto spread = [&](int row, A* dense) {
    for (int g = c.rowptr[row]; g < c.rowptr[row + 1]; ++g) dense[c.columns[g]] = value(c, g);
  };

  if (args.unknown == Unknown::kC) {
    return for_each_row(a.height, threads, [&](int64_t thread) {
      A* dense = dense_rows + thread * pitch;
      fill(dense, args.width, A(0));
      return [=](int row) {
        for (int e = a.rowptr[row]; e < a.rowptr[row + 1]; ++e) {
          const A factor = value(a, e);
          for_each_partner(a, b, e, [&](int f) { dense[b.columns[f]] += factor * value(b, f); });
        }
        for (int g = c.rowptr[row]; g < c.rowptr[row + 1]; ++g) {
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
        for (int e = a.rowptr[row]; e < a.rowptr[row + 1]; ++e) {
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
      return first_position(b.rowptr, b.height + 1, b.entries * t / threads);
    };
    const int low = bound(thread), high = bound(thread + 1);
    const int first = b.rowptr[low], count = b.rowptr[high] - first;
    A* dense = dense_rows + thread * pitch;
    fill(sums + first, count, A(0));
    for (int row = 0; row < a.height; ++row) {
      const int begin = find_column(a.columns, a.rowptr[row], a.rowptr[row + 1], low);
      const int end = find_column(a.columns, begin, a.rowptr[row + 1], high);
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

void spgemm_pattern(const PatternArgs& args, const Context& context) {
  (args.c.columns ? list_columns : count_columns)(args, thread_count(args.a, context), context);
}

void spgemm(const SpgemmArgs& args, const Context& context) {
  dispatch_dtype(args.dtype, [&](auto element) { solve<decltype(element)>(args, context); });
}

}  // namespace gnnlayers
