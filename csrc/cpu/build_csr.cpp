// build_csr and join_edges. Few positions are sorted by counting, in one pass, and many by the
// radix sort.
#include <algorithm>
#include <atomic>

#include "common/kernels.h"
#include "cpu/parallel.h"

namespace gnnlayers {
namespace {

constexpr int kPositionsPerTask = 1 << 15;
constexpr int kCachedPositions = 1 << 17;  // whose scattered writes stay in the second cache

void sort_by_counting(const IndexSort& job) {
  int32_t* rowptr = job.csr.rowptr;
  const int rows = job.csr.rows, positions = job.csr.positions;
  const auto row_at = [&](int i) { return lesser<unsigned>(job.index[i], rows); };
  std::fill_n(rowptr, rows + 1, 0);
  for (int i = 0; i < positions; ++i) ++rowptr[row_at(i)];
  for (int row = 0; row < rows; ++row) rowptr[row + 1] += rowptr[row];
  for (int i = positions; i--;) {
    const int place = --rowptr[row_at(i)];
    job.keys[place] = job.index[i], job.perm[place] = i;
    if (job.other) job.col[place] = job.other[i];
  }
}

void sort_by_radix(const IndexSort& job, const Context& context) {
  const Csr& csr = job.csr;
  const int64_t positions = csr.positions, bounds = int64_t{csr.rows} + 1;
  if (job.perm) {
    sort({job.index, false, job.bits(), csr.positions, job.keys, job.perm}, context);
  }
  const int32_t* keys = job.perm ? job.keys : job.index;
  const int tasks = cpu::task_count(bounds + positions, kPositionsPerTask, context.threads);
  cpu::parallel_for(tasks, context.threads, [&](int64_t task) {
    const uint32_t first = bounds * task / tasks, last = bounds * (task + 1) / tasks;
    int position = first_position(keys, positions, first);
    for (uint32_t row = first; row < last; ++row) {
      while (position < positions && static_cast<uint32_t>(keys[position]) < row) ++position;
      csr.rowptr[row] = position;
    }
    if (!job.other) return;
    for (int64_t i = positions * task / tasks, end = positions * (task + 1) / tasks; i < end; ++i) {
      job.col[i] = job.other[job.perm[i]];
    }
  });
}

// As `EdgeCopy::write` of edges that are in range, at half the cost. Returns whether they were.
bool copy_index(GivenIndex index, int first, int last) {
  uint64_t largest = 0;
  for (int i = first; i < last; ++i) {
    const uint64_t value = index[i];
    index.checked[i] = value, largest = greater(largest, value);
  }
  return largest < static_cast<uint64_t>(index.size);
}

constexpr int64_t kInRange = 1, kOutOfRange = 2;  // tickets, since a CPU knows at once

// Shares out write(first, last), which says whether those edges were in range. Returns the ticket.
template <class Write>
int64_t write_edges(int64_t count, const Context& context, Write write) {
  const int tasks = cpu::task_count(count, 4 * kPositionsPerTask, context.threads);
  std::atomic<bool> all{true};
  cpu::parallel_for(tasks, context.threads, [&](int64_t task) {
    if (!write(count * task / tasks, count * (task + 1) / tasks)) all = false;
  });
  return all ? kInRange : kOutOfRange;
}

int64_t copy_edges(const EdgeCopy& given, const Context& context) {
  return write_edges(given.written, context, [&](int first, int last) {
    const EdgeCopy copy = given;  // which the stores cannot alias
    bool done = !copy.indices[0].looped, in_range = true;
    for (int k = 0; done && k < copy.count; ++k) done = copy_index(copy.indices[k], first, last);
    for (int i = first; !done && i < last; ++i) in_range &= copy.write(i);
    return in_range;
  });
}

}  // namespace

bool is_in_range(int64_t ticket) { return ticket == kInRange; }

bool is_unsplit(int64_t) { return true; }

void build_csr(const BuildCsrArgs& args, const Context& context) {
  *args.ticket = copy_edges(args.copy, context);
  const IndexSort* sorts = args.sorts;
  const int positions = sorts->csr.positions;
  if (sorts->perm && positions <= kCachedPositions) {
    const int threads = positions < kPositionsPerTask ? 1 : context.threads;
    return cpu::parallel_for(args.count, threads, [&](int64_t i) { sort_by_counting(sorts[i]); });
  }
  for (int i = 0; i < args.count; ++i) sort_by_radix(sorts[i], context);
}

void join_edges(const JoinEdgesArgs& given, const Context& context) {
  *given.ticket = write_edges(given.edges, context, [&](int edge, int last) {
    const JoinEdgesArgs args = given;  // which the stores cannot alias
    bool in_range = true;
    while (edge < last) {
      const int block = args.block_of(edge),
                end = lesser(last, args.at(args.kFirstEdge, block + 1));
      for (; edge < end; ++edge) in_range &= args.write(edge, block);
    }
    return in_range;
  });
}

}  // namespace gnnlayers
