// The segment matmul and its weight gradient. A task owns one output tile of one part of the rows;
// it packs blocks of its operands, which also gathers and converts them, and multiplies those.
#include <atomic>

#include "cpu/block_product.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

constexpr int kRows = kBlock / kTileRows * kTileRows;  // rows that a task takes at a time
constexpr int kSegmentCost = 4 * kTileRows;            // of packing or storing a matrix, in rows
constexpr int kInPlaceColumns = 64;
constexpr int64_t kProductsPerTask = 1 << 20;

template <class A>
struct Scratch {
  Block<A> left, right, sums;
};

// Runs body(tile, scratch) for every tile of every part. The blocks are too large for a stack.
template <class A, class Body>
void for_each_tile(TileGrid grid, int parts, const Context& context, Body body) {
  const int64_t tasks = grid.size() * parts;
  const int threads = lesser<int64_t>(tasks, context.threads);
  auto* scratch = context.workspace<Scratch<A>>(threads);
  std::atomic<int64_t> next{0};
  parallel_for(threads, context.threads, [&](int64_t thread) {
    for (int64_t task; (task = next++) < tasks;) body(grid.of(task), scratch[thread]);
  });
}

// Several parts a thread even out the load, but each costs the gradient two slots of workspace.
int part_count(const MatmulProblem& p, TileGrid grid, const Context& context) {
  const int64_t of_row = int64_t{greater(p.k, kLineCost)} * greater(p.n, kLineCost);
  const int64_t products = p.segments.cost(kSegmentCost) * p.heads * of_row;
  const int most = context.threads == 1 ? 1 : divide_up(4 * context.threads, grid.size());
  return task_count(products, kProductsPerTask * grid.size(), most);
}

// Some rows and columns of an operand.
struct Window {
  IndexedRows of;
  int first, rows, column, columns;

  // Null unless the product can use the operand's own memory. Narrow rows do so little arithmetic
  // that a copy would show; wide ones would crowd a few cache sets.
  template <class T, class A>
  Matrix<A> in_place() const {
    const bool fits = rows > 0 && columns <= kInPlaceColumns && columns % Block<A>::kLanes == 0;
    if constexpr (std::is_same_v<T, A>) {
      if (!of.index && fits) return {of.at<T>(first, column), of.stride};
    }
    return {};
  }

  template <class T, class A>
  Matrix<A> read(Block<A>& block) const {
    if (const Matrix<A> own = in_place<T, A>(); own.data) return own;
    block.pack(rows, columns, [*this](int i) { return of.at<T>(first + i, column); });
    return block.with_width(columns);
  }

  template <class T, class A>
  void write(Matrix<A> from) const {
    with_columns(columns, [*this, from](auto count) {
      for (int i = 0; i < rows; ++i) {
        if (T* to = of.at<T>(first + i, column)) convert(from.row(i), count, to);
      }
    });
  }
};

template <class A>
GNN_INLINE void add_row(const A* from, int count, A* to) {
#pragma omp simd
  for (int j = 0; j < count; ++j) to[j] += from[j];
}

template <class T, class A = Accumulator<T>>
void product_tile(const MatmulProblem& p, TileGrid::Tile tile, int parts, Scratch<A>& scratch) {
  const int n0 = tile.n_tile * kBlock, n = lesser(kBlock, p.n - n0);
  const Cut first = p.segments.cut(tile.part, parts, kSegmentCost);
  const Cut last = p.segments.cut(tile.part + 1, parts, kSegmentCost);
  const Matrix<A> weight = scratch.right.with_width(n);
  alignas(64) A bias[kBlock] = {};
  int packed = -1;  // the segment whose whole matrix is in `weight`

  for (TileWalk<false> walk(p.segments, first, last); !walk.done();
       walk.advance(p.segments, kRows)) {
    const int t = walk.segment, rows = walk.rows(kRows), y_column = tile.head * p.n + n0;
    const Window y{p.y, walk.row, rows, y_column, n};
    const Matrix<A> own = y.in_place<T, A>();
    const Matrix<A> sums = own.data ? own : scratch.sums.with_width(n);
    const int depth = p.segments.typed(t) ? p.k : 0;
    const Matrix<A> start{p.bias && p.segments.typed(t) ? bias : nullptr, 0};
    if (start.data) convert(p.bias_of<T>(t, tile.head) + n0, n, bias);
    if (depth == 0) multiply<A>({}, weight, sums, rows, n, 0, start);
    for (int k0 = 0; k0 < depth; k0 += kBlock) {
      const int k = lesser(kBlock, depth - k0);
      const Matrix<A> x =
          Window{p.x, walk.row, rows, tile.head * p.k + k0, k}.read<T>(scratch.left);
      if (packed != t) {
        const T* from = p.weight_of<T>(t, tile.head) + k0 * p.k_stride + n0 * p.n_stride;
        if (p.n_stride == 1) {
          scratch.right.pack(k, n, [&](int i) { return from + i * p.k_stride; });
        } else {
          scratch.right.pack_transposed(k, n, from, p.n_stride);
        }
        packed = depth <= kBlock ? t : -1;
      }
      multiply<A>({x.data, x.pitch, 1}, weight, sums, rows, n, k, k0 > 0 ? sums : start);
    }
    if (!own.data) y.write<T>(sums);
  }
}

template <class T, class A = Accumulator<T>>
void gradient_tile(const MatmulProblem& p, TileGrid::Tile tile, Cut first, Cut last,
                   SplitSums<A> splits, Scratch<A>& scratch) {
  const int k0 = tile.k_tile * kBlock, k = lesser(kBlock, p.k - k0);
  const int n0 = tile.n_tile * kBlock, n = lesser(kBlock, p.n - n0);
  const Matrix<A> sums = scratch.sums.with_width(n);
  alignas(64) A bias[kBlock], block_bias[kBlock];
  const auto store = [&](auto* matrix, auto* vector) {
    for (int i = 0; i < k; ++i) convert(sums.row(i), n, matrix + int64_t{k0 + i} * p.n + n0);
    if (vector && k0 == 0) convert(bias, n, vector + n0);
  };

  bool begun = false;
  for (TileWalk<true> walk(p.segments, first, last); !walk.done();
       walk.advance(p.segments, kRows)) {
    const int t = walk.segment, rows = walk.rows(kRows);
    if (!p.segments.typed(t)) continue;
    const Matrix<A> x = Window{p.x, walk.row, rows, tile.head * p.k + k0, k}.read<T>(scratch.left);
    const Matrix<A> y = Window{p.y, walk.row, rows, tile.head * p.n + n0, n}.read<T>(scratch.right);
    multiply<A>({x.data, 1, x.pitch}, y, sums, k, n, rows, begun ? sums : Matrix<A>{});
    if (!begun) fill(bias, n, A(0));
    if (p.bias && k0 == 0) {
      // Summing each block apart keeps a long segment's rounding error small.
      fill(block_bias, n, A(0));
      with_columns(n, [&](auto count) {
        for (int i = 0; i < rows; ++i) add_row(y.row(i), count, block_bias);
      });
      add_row(block_bias, n, bias);
    }

    begun = !walk.ends_segment(kRows);
    if (begun) continue;
    if (A* slot = splits.destination(p, tile.part, t, first, last)) {
      slot += int64_t{tile.head} * (p.k + 1) * p.n;
      store(slot, slot + int64_t{p.k} * p.n);
    } else if (t != last.segment) {
      store(p.weight_of<T>(t, tile.head), p.bias ? p.bias_of<T>(t, tile.head) : nullptr);
    }
  }
}

template <class T, class A = Accumulator<T>>
void product(const MatmulProblem& p, const Context& context) {
  const TileGrid grid = product_grid(p, kBlock);
  const int parts = part_count(p, grid, context);
  for_each_tile<A>(grid, parts, context, [&](TileGrid::Tile tile, Scratch<A>& scratch) {
    product_tile<T>(p, tile, parts, scratch);
  });
}

template <class T, class A = Accumulator<T>>
void gradient(const MatmulProblem& p, const Context& context) {
  const TileGrid grid = gradient_grid(p, kBlock, kBlock);
  const int parts = part_count(p, grid, context);
  const auto cut = [&](int part) { return p.segments.cut(part, parts, kSegmentCost); };
  const int64_t slot_size = SplitSums<A>::slot_size(p);
  SplitSums<A> splits{};
  if (parts > 1) {
    splits = {context.workspace<A>(2 * parts * slot_size), context.workspace<int32_t>(parts + 1)};
  }
  for_each_tile<A>(grid, parts, context, [&](TileGrid::Tile tile, Scratch<A>& scratch) {
    gradient_tile<T>(p, tile, cut(tile.part), cut(tile.part + 1), splits, scratch);
  });
  if (parts == 1) return;
  for (int part = 0; part <= parts; ++part) splits.split[part] = p.segments.split_by(cut(part));
  parallel_for(parts, context.threads, [&](int64_t part) {
    if (!splits.ends_split(part)) return;
    for (int64_t i = 0; i < slot_size; ++i) splits.template merge<T>(p, part, i);
  });
}

}  // namespace

void segment_matmul(const MatmulArgs& args, const Context& context) {
  dispatch_dtype(args.dtype, [&](auto element) {
    for (int i = 0; i < args.count; ++i) product<decltype(element)>(args.problems[i], context);
  });
}

void weight_gradient(const MatmulArgs& args, const Context& context) {
  dispatch_dtype(args.dtype, [&](auto element) {
    if (args.input_gradient) product<decltype(element)>(*args.input_gradient, context);
    for (int i = 0; i < args.count; ++i) gradient<decltype(element)>(args.problems[i], context);
  });
}

}  // namespace gnnlayers::cpu::GNN_ISA
