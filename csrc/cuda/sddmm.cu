// SDDMM. In each round a sub-warp owns as many edges as it has lanes, and one tile of their
// columns: a stretch of the inner axis for each of a few outer indices.
#include "common/kernels.h"
#include "cuda/readers.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

struct Lanes {
  int subwarp_bits;
  int line_bits;   // of the lanes that share an outer index
  int stretches;   // tiles along the inner axis
  int begin, end;  // a sum has one stretch, which loops over this part of the axis
  int rounds;      // of kThreads edges, for each block
};

// Adds up each of N sums over a line's lanes. Lane i of the line ends up with sum i % N.
template <class A, int N>
__device__ A line_sums(A (&sums)[N], int line_bits) {
#pragma unroll
  for (int gap = 1; gap < N; gap *= 2) {
    const bool upper = threadIdx.x & gap;
#pragma unroll
    for (int e = 0; e < N; e += 2 * gap) {
      const A kept = upper ? sums[e + gap] : sums[e], given = upper ? sums[e] : sums[e + gap];
      sums[e] = kept + __shfl_xor_sync(kAllLanes, given, gap);
    }
  }
#pragma unroll
  for (int gap = N; gap < kWarp; gap *= 2) {
    if (gap < 1 << line_bits) sums[0] += __shfl_xor_sync(kAllLanes, sums[0], gap);
  }
  return sums[0];
}

// The edges that a sub-warp's lanes have found, one each.
template <class Reader, bool kSummed, bool kFactor>
__device__ void sddmm_round(const SddmmArgs& args, Lanes lanes, int tile, int found,
                            const typename Reader::Rows& rows, int factor_row) {
  using T = typename Reader::Element;
  using A = typename Reader::A;
  using Span = typename Reader::Span;
  constexpr int V = Reader::kWidth, N = Reader::kInFlight;
  const EdgeTerms& terms = args.terms;
  const int subwarp = 1 << lanes.subwarp_bits, base = found & -subwarp, lane = found - base;
  const int in_line = lane & ((1 << lanes.line_bits) - 1), step = V << lanes.line_bits;
  const int lines = lanes.stretches == 1 ? tile : tile / lanes.stretches;
  const int outer = (lines << (lanes.subwarp_bits - lanes.line_bits)) + (lane >> lanes.line_bits);
  const int edges = lesser(args.edges - base, subwarp);
  int start = kSummed ? lanes.begin : (tile - lines * lanes.stretches) * step;
  do {
    const int inner = start + Span::first_of(in_line, lanes.line_bits);
    const Column<Span> column(outer, inner, lanes.line_bits, terms.outer, terms.inner);
    const Reader reader(terms, column);
    const Cursor<T, Span> factor(args.factor, column);
#pragma unroll 1
    for (int first = 0; first < subwarp; first += N) {
      const Finders finders{first, subwarp};
      Pack<T, V> factors[N];
#pragma unroll
      for (int e = 0; kFactor && e < N; ++e) {
        const int row = finders.get(e, rows.message.lhs < 0 ? -1 : factor_row);
        if (row >= 0) factors[e] = factor.load(args.factor, row);
      }
      const auto values = reader.read(terms, rows, finders);
      A sums[N] = {};
#pragma unroll
      for (int e = 0; e < N; ++e) {
        Pack<T, V> out{};
        if (values.counts[e] && column.inside) {
          values.evaluate(terms, e, [&](int v, A weight, A value) {
            const A term = kFactor ? value * static_cast<A>(factors[e].at[v]) : value;
            if (column.span.has(v)) sums[e] += weight * term;
            out.at[v] = static_cast<T>(weight * term);
          });
        }
        if (!kSummed && column.inside && first + e < edges) {
          const int64_t at = int64_t{base + first + e} * (terms.outer * terms.inner);
          T* to = static_cast<T*>(args.out) + (outer * terms.inner + inner) + at;
          column.span.write(out, to);
        }
      }
      if constexpr (kSummed) {
        const A sum = line_sums(sums, lanes.line_bits);
        if (in_line < N && first + in_line < edges && outer < terms.outer) {
          A& total =
              static_cast<A*>(args.out)[int64_t{base + first + in_line} * terms.outer + outer];
          total = start == 0 ? sum : total + sum;
        }
      }
    }
    start += step;
  } while (kSummed && start < lanes.end);
}

// A round waits for its rows, so the next one's indices are fetched meanwhile.
template <class Reader, bool kSummed, bool kFactor>
__global__ void __launch_bounds__(kThreads, resident_blocks_for<Reader>(32 + kFactor * 20 *
                                                                                 Reader::kInFlight))
    sddmm_edges(const __grid_constant__ SddmmArgs args, Lanes lanes, int first_tile) {
  typename Reader::Rows next;
  int found = blockIdx.x * lanes.rounds * kThreads + threadIdx.x, next_factor = 0;
  const auto fetch = [&](int edge) {
    if (edge >= args.edges) return;
    next.fetch(args.terms, edge);
    if constexpr (kFactor) next_factor = unchecked_row(args.factor, edge);
    using A = typename Reader::A;
    if (kSummed && lanes.begin) {
      prefetch(static_cast<A*>(args.out) + int64_t{edge} * args.terms.outer);
    }
  };
  fetch(found);
#pragma unroll 1
  for (int left = lanes.rounds; left > 0; --left, found += kThreads) {
    typename Reader::Rows rows = next;
    const int factor_row = next_factor;
    rows.check(args.terms, found < args.edges && (!kFactor || has_row(args.factor, factor_row)));
    if (left > 1) fetch(found + kThreads);
    sddmm_round<Reader, kSummed, kFactor>(args, lanes, first_tile + blockIdx.y, found, rows,
                                          factor_row);
  }
}

template <class Reader, bool kSummed, bool kFactor>
void launch_sddmm(const SddmmArgs& args, const Context& context) {
  constexpr int V = Reader::kWidth;
  const EdgeTerms& terms = args.terms;
  int line_bits =
      subwarp_bits(greater(Reader::Span::lanes_for(terms.inner), kSummed ? Reader::kInFlight : 1));
  const int widest = subwarp_bits(int64_t{terms.outer} << line_bits);
  int bits = cached_subwarp_bits(widest, terms.message, args.edges, context.device);
  // A sub-warp takes its edges in turn, so few edges fill a GPU only in more and narrower tiles.
  constexpr int kFewEdges = 1 << 15, kNarrowBits = 3;
  if (!kSummed && args.edges < kFewEdges) bits = lesser(bits, kNarrowBits);
  line_bits = lesser(line_bits, bits);
  const int stretches = kSummed ? 1 : divide_up(terms.inner, V << line_bits);
  const int64_t tiles = stretches * divide_up(terms.outer, 1 << (bits - line_bits));
  // The stretches of a sum meet in its output, so those that are to stay in L2 are launched in
  // turn.
  const int part = kSummed && bits < widest ? V << line_bits : terms.inner;
  constexpr int kMostRounds = 8, kLeastThreads = 1 << 19;  // a few waves of blocks
  const int rounds = clamped(args.edges / kLeastThreads, 1, kMostRounds);
  for (int begin = 0; begin < terms.inner; begin += part) {
    const Lanes lanes{bits, line_bits, stretches, begin, lesser(begin + part, terms.inner), rounds};
    launch_tiles(sddmm_edges<Reader, kSummed, kFactor>, threads_for(divide_up(args.edges, rounds)),
                 tiles, context, args, lanes);
  }
}

}  // namespace
}  // namespace cuda

void sddmm(const SddmmArgs& given, const Context& context) {
  using namespace cuda;
  enter(context);
  const SddmmArgs args = with_streams(given, given.edges);
  if (args.terms.inner == 0 && args.summed) {
    const size_t bytes = (args.terms.dtype == DType::kFloat64 ? 8 : 4) * size_t(args.terms.outer);
    return check(cudaMemsetAsync(args.out, 0, bytes * args.edges, stream_of(context)));
  }
  dispatch_dtype(args.terms.dtype, [&](auto element) {
    using T = decltype(element);
    dispatch_reader<T, Masking::kPerEdge, true>(args.terms, args.factor, true, [&](auto tag) {
      using Reader = typename decltype(tag)::type;
      if constexpr (Reader::kCopies && !Reader::kMasked && Reader::Span::kPacked) {
        if (args.summed && !args.terms.mask.data && !args.terms.message.weight.data) {
          return launch_sddmm<typename Reader::template With<Extras::kNone>, true, true>(args,
                                                                                         context);
        }
      }
      if (args.summed) return launch_sddmm<Reader, true, true>(args, context);
      if (!args.factor.data) return launch_sddmm<Reader, false, false>(args, context);
      // Only the softmax has a factor but no sum.
      if constexpr (sizeof(T) >= 4 && !Reader::kCopies && !Reader::kMasked) {
        return launch_sddmm<typename Reader::Shallow, false, true>(args, context);
      }
      throw std::logic_error("gnnlayers: no kernel for this message and factor");
    });
  });
}

}  // namespace gnnlayers
