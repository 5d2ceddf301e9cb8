// The kernels around a generated `Program`, which gnnlayers/_compiler/codegen.py writes and NVRTC
// compiles. A sub-warp owns a chunk of a row and a feature tile. A line of its lanes shares an
// outer index, and a lane holds kWidth columns: neighbors if the rows are kPacked, and else columns
// a line apart, as in spans.cuh.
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

template <class Program>
constexpr int kColumnGap = Program::kPacked ? 1 : 1 << Program::kLineBits;

// Whether the row has the lane's column v.
template <class Program>
bool has(Place place, int v) {
  return Program::kPacked || place.inner + v * kColumnGap<Program> < Program::kInner;
}

template <class T>
T* line_of(const Table& table, int row, Place place) {
  return static_cast<T*>(table.data) + row * table.row_stride + place.outer * table.outer_stride;
}

// A row that is read kOnce, or written, leaves L2 to the gathered ones.
template <class Program, class T, bool kOnce>
Pack<T, Program::kWidth> load(const Table& table, int row, Place place) {
  using Columns = Pack<T, Program::kWidth>;
  const T* from = line_of<T>(table, row, place) + place.inner;
  if constexpr (!Program::kPacked) {
    Columns pack{};
#pragma unroll
    for (int v = 0; v < Program::kWidth; ++v) {
      if (has<Program>(place, v)) pack.at[v] = from[v * kColumnGap<Program>];
    }
    return pack;
  } else if constexpr (kOnce && sizeof(Columns) == sizeof(uint4)) {
    const uint4 word = __ldcs(reinterpret_cast<const uint4*>(from));
    return reinterpret_cast<const Columns&>(word);
  } else {
    return *reinterpret_cast<const Columns*>(from);
  }
}

template <class Program, class T, class A>
void store(const Table& table, int row, Place place, const A* values) {
  T* to = line_of<T>(table, row, place) + place.inner;
  Pack<T, Program::kWidth> pack;
#pragma unroll
  for (int v = 0; v < Program::kWidth; ++v) pack.at[v] = static_cast<T>(values[v]);
  if constexpr (!Program::kPacked) {
#pragma unroll
    for (int v = 0; v < Program::kWidth; ++v) {
      if (has<Program>(place, v)) to[v * kColumnGap<Program>] = pack.at[v];
    }
  } else if constexpr (sizeof pack == sizeof(uint4)) {
    __stcs(reinterpret_cast<uint4*>(to), reinterpret_cast<const uint4&>(pack));
  } else {
    *reinterpret_cast<decltype(pack)*>(to) = pack;
  }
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
  const int inner = (line % kStretches * V << Program::kLineBits) +
                    lane % (1 << Program::kLineBits) * (Program::kPacked ? V : 1);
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
