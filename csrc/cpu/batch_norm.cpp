// The batch norm. A task owns one tile of the columns, and sums its rows a part at a time.
#include "common/batch_norm.h"

#include <vector>

#include "cpu/elements.h"
#include "cpu/parallel.h"

namespace gnnlayers {
namespace {

constexpr int kTile = 32, kRowsInPart = 256;

template <class Column>
void normalize_tile(const BatchNormArgs& args, int first) {
  const int width = lesser(kTile, args.width - first);
  std::vector<Column> columns;
  for (int i = 0; i < width; ++i) columns.emplace_back(args, first + i);
  typename Column::Sums all[kTile] = {};
  for (int begin = 0; begin < args.rows; begin += kRowsInPart) {
    typename Column::Sums part[kTile] = {};
    for (int row = begin; row < lesser(begin + kRowsInPart, args.rows); ++row) {
      for (int i = 0; i < width; ++i) columns[i].add(part[i], columns[i].read(row, false));
    }
    for (int i = 0; i < width; ++i) all[i].merge(part[i]);
  }
  for (int i = 0; i < width; ++i) columns[i].finish(all[i], true);
  for (int row = 0; row < args.rows; ++row) {
    for (int i = 0; i < width; ++i) columns[i].write(all[i], columns[i].read(row, true), row);
  }
}

}  // namespace

void batch_norm(const BatchNormArgs& args, const Context& context) {
  using namespace cpu;
  const int threads =
      task_count(int64_t{args.rows} * args.width, kElementsPerTask, context.threads);
  GNN_ISA::dispatch_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    const auto normalize = args.upstream ? normalize_tile<BatchNormColumns<T, 1, true>>
                                         : normalize_tile<BatchNormColumns<T, 1, false>>;
    parallel_for(divide_up(args.width, kTile), threads,
                 [&](int tile) { normalize(args, tile * kTile); });
  });
}

}  // namespace gnnlayers
