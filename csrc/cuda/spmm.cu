// Chooses and launches SpMM's kernels.
#include "common/kernels.h"
#include "cuda/readers.cuh"
#include "cuda/spmm.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

template <class Reader, class Reducer>
void launch_spmm(const SpmmArgs& args, const Context& context) {
  using A = typename Reader::A;
  using Span = typename Reader::Span;
  constexpr int V = Span::kWidth;
  const Csr& csr = args.csr;
  const int outer = args.terms.outer, inner = args.terms.inner, columns = outer * inner;
  Partials<A> partials{};
  if (csr.may_split) {
    const int64_t slots = 2 * csr.blocks(), values = slots * Reducer::kOutputs * columns;
    partials.values = context.workspace<A>(values + slots);
    partials.counts = reinterpret_cast<int32_t*>(partials.values + values);
  }
  const int own_bits = Span::kPacked ? 0 : subwarp_bits(Span::lanes_for(inner));
  const auto lanes_in = [&](int line_bits) -> int {
    return divide_up(inner, V << line_bits) << line_bits;
  };
  // A sub-warp has a finder for each edge in flight.
  const int widest = subwarp_bits(greater(outer * lanes_in(own_bits), Reader::kInFlight));
  const int bits = cached_subwarp_bits(widest, args.terms.message, csr.positions, context.device);
  const int line_bits = lesser(own_bits, bits);
  const Subwarps chunks{bits, static_cast<int>(csr.chunks()), line_bits, lanes_in(line_bits)};
  launch_tiles(spmm_chunks<Reader, Reducer>, {chunks.blocks(), kBlock}, chunks.tiles(outer),
               context, args, chunks, partials);
  if (!csr.may_split) return;
  constexpr int kMerged = Span::kPacked ? kVector<A> : 1;
  const Subwarps splits{subwarp_bits(columns / kMerged), csr.blocks(), 0, columns / kMerged};
  launch_tiles(merge_chunks<typename Reader::Element, kMerged, Reducer>, {splits.blocks(), kBlock},
               splits.tiles(1), context, args, splits, partials);
}

// Compiles only what the ops ask for, and leaner kernels for the plain copies that layers run on.
template <class Reader, class Reducer>
void choose_spmm(const SpmmArgs& args, const Context& context) {
  using Plain = typename Reader::template With<Extras::kNone>;
  using Weighted = typename Reader::template With<Extras::kWeights>;
  constexpr bool kSums = std::is_same_v<Reducer, Sum>;
  constexpr bool kScores = Reader::kCopies && sizeof(typename Reader::Element) >= 4;
  const Operand &weight = args.terms.message.weight, &mask = args.terms.mask;
  if constexpr ((Reader::kMasked && !kSums) || (std::is_same_v<Reducer, Softmax> && !kScores)) {
    throw std::logic_error("gnnlayers: no kernel for this message and reducer");
  } else if constexpr (Reader::kMasked && !Reader::kRivals) {
    launch_spmm<Plain, Reducer>(args, context);
  } else {
    if constexpr (Reader::kCopies && (Reader::Span::kPacked || kSums) && Reducer::kNarrow == 1) {
      if (!mask.data && !weight.data) return launch_spmm<Plain, Reducer>(args, context);
      if constexpr (kSums) {
        if (!mask.data && !weight.outer_stride) return launch_spmm<Weighted, Sum>(args, context);
      }
    }
    launch_spmm<Reader, Reducer>(args, context);
  }
}

}  // namespace
}  // namespace cuda

void spmm(const SpmmArgs& given, const Context& context) {
  using namespace cuda;
  enter(context);
  const SpmmArgs args = with_streams(given, given.csr.positions);
  const EdgeTerms& terms = args.terms;
  const Message& rival = terms.backward.message;
  const bool own_rival = args.keys && rival.lhs.index == args.keys && !rival.weight.data &&
                         !terms.message.weight.data && !terms.mask.data;
  dispatch_dtype(terms.dtype, [&](auto element) {
    dispatch_reader<decltype(element), Masking::kPerRow, false>(
        terms, args.epilogue.addend, own_rival, [&](auto tag) {
          dispatch_reducer(args.reducer, [&](auto reducer) {
            choose_spmm<typename decltype(tag)::type, decltype(reducer)>(args, context);
          });
        });
  });
}

}  // namespace gnnlayers
