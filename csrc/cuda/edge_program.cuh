// The kernels around a generated `Program`, which gnnlayers/_compiler/codegen.py writes and NVRTC
// compiles. A sub-warp owns a chunk of a row and a feature tile. A line of its lanes shares an
// outer index, and a lane holds kWidth columns.
//
// A program reads what belongs to the row into an `Own` once, and each edge's rows into an `Edge`.
// Its `add` then computes that edge's terms: it merges kReduced of them into the row's sums, and
// stores the others.
#pragma once

#include "cuda/formulas.cuh"
#include "cuda/row_loop.cuh"

namespace gnnlayers::cuda {

constexpr int kProgramBlock = 128;

// [rows, outer, inner], in strides of elements. The last axis is contiguous, or broadcast.
struct Table {
  void* data;
  int64_t row_stride, outer_stride;
};

struct Place {
  int outer, inner, line;
  bool inside;
};

// Every field has eight bytes, so that Python packs them as an array.
template <int kTables>
struct ProgramArgs {
  const WorkItem* work;
  int64_t chunks, blocks, chunk_bits;
  const int32_t *perm, *indices[2];  // at each position; null where no table is read by it
  int64_t sizes[2];
  void* partials;  // [slots, kReduced, lanes] packs
  Table tables[kTables];
};

template <class T, int V>
Pack<T, V>& at(const Table& table, int row, Place place, bool has_inner = true) {
  T* line = static_cast<T*>(table.data) + row * table.row_stride + place.outer * table.outer_stride;
  return *reinterpret_cast<Pack<T, V>*>(line + (has_inner ? place.inner : 0));
}

template <class T, int V, class A>
void store(const Table& table, int row, Place place, const A* values) {
  Pack<T, V> pack;
#pragma unroll
  for (int v = 0; v < V; ++v) pack.at[v] = static_cast<T>(values[v]);
  at<T, V>(table, row, place) = pack;
}

// A sum over the inner axis. Each line leaves its part, in a table of [edges, lines].
template <class Program, class A>
void store_sum(const Table& table, int edge, Place place, bool found, A value) {
#pragma unroll
  for (int gap = 1; gap < 1 << Program::kLineBits; gap *= 2)
    value += __shfl_xor_sync(kAllLanes, value, gap);
  if (found && threadIdx.x % (1 << Program::kLineBits) == 0)
    static_cast<A*>(table.data)[edge * table.row_stride + place.line] = value;
}

template <class Program>
struct ProgramRows {
  int edge = 0, ends[2] = {};

  template <class Args>
  void fetch(const Args& args, int position) {
    if (Program::kNamesEdges) edge = args.perm ? __ldg(args.perm + position) : position;
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if (Program::kIndices >> k & 1) ends[k] = __ldg(args.indices[k] + position);
    }
  }

  template <class Args>
  void check(const Args& args, bool exists) {
#pragma unroll
    for (int k = 0; k < 2; ++k)
      exists &= !(Program::kIndices >> k & 1) || is_below(ends[k], args.sizes[k]);
    edge = exists ? edge : -1;
  }

  ProgramRows of(Finders finders, int e) const {
    ProgramRows found;
    found.edge = finders.get(e, edge);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if (Program::kIndices >> k & 1) found.ends[k] = finders.get(e, ends[k]);
    }
    return found;
  }
};

// Runs the chunks; or with kMerges, adds up those of each split row in their order.
template <class Program, bool kMerges, class Args>
void run_program(const Args& args) {
  using A = typename Program::A;
  using Rows = ProgramRows<Program>;
  constexpr int V = Program::kWidth, N = Program::kInFlight, kBits = Program::kSubwarpBits;
  constexpr int kStretches = divide_up(Program::kInner, V << Program::kLineBits);
  const int64_t item = (int64_t{blockIdx.x} * kProgramBlock + threadIdx.x) >> kBits;
  const bool exists = item < (kMerges ? args.blocks : args.chunks);
  const WorkItem chunk = exists ? args.work[kMerges * args.chunks + item] : WorkItem{};
  const int lane = (blockIdx.y << kBits) + threadIdx.x % (1 << kBits),
            line = lane >> Program::kLineBits;
  const int inner =
      (((line % kStretches) << Program::kLineBits) + lane % (1 << Program::kLineBits)) * V;
  const Place place{line / kStretches, inner, line,
                    line / kStretches < Program::kOuter && inner < Program::kInner};
  const bool owns = chunk.row >= 0 && place.inside;
  const auto partial = [&](int slot, int k) -> Pack<A, V>& {
    const int64_t first = (int64_t{slot} * Program::kReduced + k) * (gridDim.y << kBits);
    return static_cast<Pack<A, V>*>(args.partials)[first + lane];
  };

  Pack<A, V> sums[greater(Program::kReduced, 1)];
#pragma unroll
  for (int i = 0; i < Program::kReduced * V; ++i) sums[i / V].at[i % V] = Program::start(i / V);
  if constexpr (kMerges) {
    const int first = chunk.begin >> args.chunk_bits, last = (chunk.end - 1) >> args.chunk_bits;
    // A hub's chunks are a chain that nothing hides, so several are fetched before any is used.
    constexpr int kAhead = 8;
#pragma unroll
    for (int k = 0; k < Program::kReduced; ++k) {
#pragma unroll 1
      for (int block = first; owns && block <= last; block += kAhead) {
        Pack<A, V> parts[kAhead];
#pragma unroll
        for (int i = 0; i < kAhead; ++i)
          parts[i] = partial(slot_in(lesser(block + i, last), first), k);
#pragma unroll
        for (int i = 0; i < kAhead * V; ++i) {
          A& sum = sums[k].at[i % V];
          if (block + i / V <= last) sum = Program::merge(k, sum, parts[i / V].at[i % V]);
        }
      }
    }
  } else {
    typename Program::Own own;
    if (owns) Program::read(args.tables, place, chunk.row, own);
    row_loop<Rows, N>(args, chunk.begin, chunk.end, 1 << kBits,
                      [&](const Rows& rows, Finders finders) {
                        typename Program::Edge edges[N];
                        int ids[N];
#pragma unroll
                        for (int e = 0; e < N; ++e) {
                          const Rows found = rows.of(finders, e);
                          ids[e] = place.inside ? found.edge : -1;
                          if (ids[e] >= 0) Program::read(args.tables, place, found, edges[e]);
                        }
#pragma unroll
                        for (int e = 0; e < N; ++e)
                          Program::add(args.tables, place, own, edges[e], ids[e], sums);
                      });
  }

#pragma unroll
  for (int k = 0; owns && k < Program::kReduced; ++k) {
    if (chunk.slot >= 0) {
      partial(chunk.slot, k) = sums[k];
    } else {
      const Pack<A, V> result = chunk.begin < chunk.end ? sums[k] : Pack<A, V>{};
      Program::write(args.tables, place, chunk.row, k, result.at);
    }
  }
}

#define GNN_PROGRAM_KERNEL(name, Program, merges, tables)           \
  extern "C" __global__ __launch_bounds__(kProgramBlock) void name( \
      const __grid_constant__ ProgramArgs<tables> args) {           \
    run_program<Program, merges>(args);                             \
  }

}  // namespace gnnlayers::cuda
