// A block's tile of sums, held in its warps' registers: multiplying into it and storing it.
#pragma once

#include <cutlass/numeric_conversion.h>

#include "cuda/segment_matmul/tile.cuh"

namespace gnnlayers::cuda {

enum class Math {
  kHalf,       // tensor cores, on a half type
  kTf32,       // tensor cores, on float32 rounded to TF32
  kSplitTf32,  // tensor cores, three TF32 products for float32's accuracy
  kScalar,     // multiply-add instructions
};

// Below this depth, split-TF32's error is more than twice that of float32 multiply-adds.
constexpr int kLeastSplitDepth = 32;

// Rounds a float's bits to TF32, and returns what that took from it.
__device__ inline uint32_t split_tf32(uint32_t& bits) {
  const float whole = __uint_as_float(bits);
  bits = (bits + 0x1000) & 0xffffe000;
  return __float_as_uint(whole - __uint_as_float(bits));
}

// A block sums M by N outputs, `Depth` terms to a stage, on WarpsM by WarpsN warps. `Blocks` of
// them are to fit a multiprocessor's registers.
template <int M, int N, int Depth, int WarpsM, int WarpsN, int Stages, int Blocks>
struct TileShape {
  static constexpr int kM = M, kN = N, kDepth = Depth, kStages = Stages, kBlocks = Blocks;
  static constexpr int kWarpsN = WarpsN, kWarpM = M / WarpsM, kWarpN = N / WarpsN;
  static constexpr int kBlockThreads = WarpsM * WarpsN * kWarp;
};

// A warp owns a kWarpM by kWarpN piece, as 16 by 8 fragments. In each, a lane holds two
// neighboring columns of two rows that are 8 apart: the layout of the matrix instructions,
// whatever the Math.
template <class T, Math kMath, class Shape>
class TileSums {
 protected:
  static constexpr int kFragmentsM = Shape::kWarpM / 16, kFragmentsN = Shape::kWarpN / 8;
  static constexpr int kCount = 4 * kFragmentsM * kFragmentsN;
  static constexpr int kStep = 16;  // of depth, between loads from shared memory

#if __CUDA_ARCH__ >= 800
  using HalfAtom = cute::SM80_16x8x16_F32F16F16F32_TN;
  static constexpr bool kIsScalar = kMath == Math::kScalar;
#else  // Turing's tensor cores take float16 alone
  using HalfAtom = cute::SM75_16x8x8_F32F16F16F32_TN;
  static constexpr bool kIsScalar = !std::is_same_v<T, __half>;
#endif
  using Atom = std::conditional_t<
      std::is_same_v<T, __half>, HalfAtom,
      std::conditional_t<std::is_same_v<T, __nv_bfloat16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                         cute::SM80_16x8x8_F32TF32TF32F32_TN>>;
  using Mma =
      cute::TiledMMA<cute::MMA_Atom<Atom>, cute::Layout<cute::Shape<cute::_1, cute::_1, cute::_1>>,
                     cute::Tile<cute::_16, cute::_16, cute::Int<sizeof(T) == 2 ? 16 : 8>>>;
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

 public:
  using A = Accumulator<T>;
  static constexpr int kSharedBytes = 0;  // that it needs behind the stages

  __device__ void clear() {
    reset([](int) { return A(0); });
  }

  // Sets each sum to start(column).
  template <class Start>
  __device__ void reset(Start start) {
#pragma unroll
    for (int j = 0; j < kFragmentsN; ++j) {
      const A pair[2] = {start(column(at(0, j))), start(column(at(0, j) + 1))};
#pragma unroll
      for (int i = 0; i < 4 * kFragmentsM; ++i) sums_[at(0, j) + i] = pair[i % 2];
    }
  }

  // Adds left @ right over the first `depth` terms of a stage; the others are zero. `shallow` says
  // that the whole sum has fewer than kLeastSplitDepth terms.
  template <class Left, class Right>
  __device__ void multiply(const Left& left, const Right& right, int depth, bool shallow) {
    if constexpr (kMath == Math::kScalar && sizeof(T) == 4) {
#pragma unroll 1
      for (int first = 0; first < depth; first += kVector<T>)  // so that terms load as vectors
        multiply_scalars<kVector<T>>(left.template tensor<T>(), right.template tensor<T>(), first);
    } else if (kIsScalar || (kMath == Math::kSplitTf32 && shallow)) {
#pragma unroll 1
      for (int d = 0; d < depth; ++d)
        multiply_scalars<1>(left.template tensor<T>(), right.template tensor<T>(), d);
    } else if constexpr (!kIsScalar) {
#pragma unroll
      for (int step = 0; step < Shape::kDepth / kStep; ++step) multiply_step(left, right, step);
    }
  }

  // Waits for products that are still running, which here none is.
  __device__ void finish() {}

  // Writes `columns` columns of the first `rows` rows to destination(row), unless that is null.
  //
  // Split-TF32 turns an infinite operand into NaN. So a sum that is not finite is computed again,
  // as exact(row, column).
  template <class Destination, class Exact>
  __device__ void store(int rows, int columns, bool aligned, Destination destination, Exact exact) {
    using Out = std::remove_pointer_t<decltype(destination(0))>;
    Out* to[2 * kFragmentsM];
#pragma unroll
    for (int r = 0; r < 2 * kFragmentsM; ++r) {
      to[r] = row(2 * r) < rows ? destination(row(2 * r)) : nullptr;
    }
    if (aligned) {
#pragma unroll
      for (int r = 0; r < 2 * kFragmentsM; ++r) store_vectors(to[r], r, columns);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) store_pair(to[i / 2 % (2 * kFragmentsM)], i, columns);
    }
    if constexpr (kMath == Math::kSplitTf32) {
      __syncwarp();  // another lane may have stored this lane's sums
      for (uint64_t suspects = not_finite(); suspects; suspects &= suspects - 1) {
        const int i = __ffsll(suspects) - 1;
        Out* line = row(i) < rows && column(i) < columns ? destination(row(i)) : nullptr;
        if (line) line[column(i)] = exact(row(i), column(i));
      }
    }
  }

 protected:
  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static int warp_m() { return threadIdx.x / kWarp / Shape::kWarpsN; }
  __device__ static int warp_n() { return threadIdx.x / kWarp % Shape::kWarpsN; }

  // Where fragment (i, j) begins in sums_, and where sums_[i] lies in the block's tile.
  __device__ static constexpr int at(int i, int j) { return 4 * (i + kFragmentsM * j); }
  __device__ static int row(int i) {
    return warp_m() * Shape::kWarpM + i / 2 % (2 * kFragmentsM) * 8 + lane() / 4;
  }
  __device__ static int column(int i) {
    return warp_n() * Shape::kWarpN + i / (4 * kFragmentsM) * 8 + lane() % 4 * 2 + i % 2;
  }

  template <int kTerms, class Left, class Right>
  __device__ void multiply_scalars(Left left, Right right, int first) {
#pragma unroll
    for (int d = first; d < first + kTerms; ++d) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums_[i] += static_cast<A>(left(row(i), d)) * static_cast<A>(right(column(i), d));
      }
    }
  }

  // This warp's operand fragments, (values, fragment, depth), for one step of a shared tile.
  template <bool kLeft, class Shared>
  __device__ static auto load_fragments(const Shared& shared, int step) {
    using namespace cute;
    using Piece = cute::Shape<Int<kLeft ? Shape::kWarpM : Shape::kWarpN>, Int<kStep>>;
    // ldmatrix can transpose two-byte elements only.
    using Across = std::conditional_t<sizeof(T) == 2, SM75_U16x8_LDSM_T, UniversalCopy<Bits>>;
    using Load =
        Copy_Atom<std::conditional_t<Shared::kAlongDepth, SM75_U32x4_LDSM_N, Across>, Bits>;
    const auto piece = local_tile(shared.template tensor<Bits>(), Piece{},
                                  make_coord(kLeft ? warp_m() : warp_n(), step));
    const auto load = [&](auto copier, auto shape) {
      auto fragments = make_tensor<Bits>(shape);
      const auto mine = copier.get_thread_slice(lane());
      copy(copier, mine.partition_S(piece), mine.retile_D(fragments));
      return fragments;
    };
    if constexpr (Shared::kInPairs && kLeft) {
      return load_pairs(piece, make_tensor<Bits>(partition_shape_A(Mma{}, Piece{})));
    } else if constexpr (Shared::kInPairs) {
      return load_pairs(piece, make_tensor<Bits>(partition_shape_B(Mma{}, Piece{})));
    } else if constexpr (kLeft) {
      return load(make_tiled_copy_A(Load{}, Mma{}), partition_shape_A(Mma{}, Piece{}));
    } else {
      return load(make_tiled_copy_B(Load{}, Mma{}), partition_shape_B(Mma{}, Piece{}));
    }
  }

  // The instructions give a lane terms t and t + 4 of eight. It takes 2t and 2t + 1 instead, which
  // leaves the sum as it is if both factors do.
  template <class Piece, class Fragments>
  __device__ static Fragments load_pairs(Piece piece, Fragments fragments) {
    constexpr int kRows = decltype(cute::size<0>(fragments))::value / 2;
#pragma unroll
    for (int i = 0; i < kRows * cute::size<1>(fragments); ++i) {
#pragma unroll
      for (int d = 0; d < kStep / 8; ++d) {
        const auto pair =
            *reinterpret_cast<const uint2*>(&piece(8 * i + lane() / 4, 8 * d + lane() % 4 * 2));
        fragments(i % kRows, i / kRows, d) = pair.x;
        fragments(i % kRows + kRows, i / kRows, d) = pair.y;
      }
    }
    return fragments;
  }

  template <class Fragments>
  __device__ static void round_to_tf32(Fragments& values) {
#if __CUDA_ARCH__ >= 900  // which has an instruction for it
    constexpr auto kStyle = cutlass::FloatRoundStyle::round_to_nearest;
#else
    constexpr auto kStyle = cutlass::FloatRoundStyle::round_half_ulp_truncate;
#endif
    using Rounder = cutlass::NumericConverter<cutlass::tfloat32_t, float, kStyle>;
#pragma unroll
    for (int i = 0; i < cute::size(values); ++i) {
      values(i) = Rounder::convert(__uint_as_float(values(i))).storage;
    }
  }

  template <class Fragments>
  __device__ static Fragments split(Fragments& values) {
    Fragments rest;
#pragma unroll
    for (int i = 0; i < cute::size(values); ++i) rest(i) = split_tf32(values(i));
    return rest;
  }

  template <class Left, class Right>
  __device__ void multiply_step(const Left& left, const Right& right, int step) {
    using namespace cute;
    auto a = load_fragments<true>(left, step);
    auto b = load_fragments<false>(right, step);
    auto sums = make_tensor(make_rmem_ptr(&sums_[0]),
                            cute::Shape<cute::Shape<_2, _2>, Int<kFragmentsM>, Int<kFragmentsN>>{});
    if constexpr (kMath == Math::kTf32) round_to_tf32(a), round_to_tf32(b);
    if constexpr (kMath != Math::kSplitTf32) {
      gemm(Mma{}, a, b, sums);
    } else {
      // Tensor cores round their sums toward zero, which would bias a long sum. So they sum one
      // step, small terms first, and ordinary additions take it from there.
      const auto a_rest = split(a);
      const auto b_rest = split(b);
      auto terms = make_tensor_like(sums);
      cute::clear(terms);
      gemm(Mma{}, a_rest, b, terms);
      gemm(Mma{}, a, b_rest, terms);
      gemm(Mma{}, a, b, terms);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums_[i] += terms(i);
    }
  }

  // Stores sums i and i + 1, which are neighbors in a row of any alignment.
  template <class Out>
  __device__ void store_pair(Out* line, int i, int columns) const {
    if (!line || column(i) >= columns) return;
    const Pack<Out, 2> pair{{static_cast<Out>(sums_[i]), static_cast<Out>(sums_[i + 1])}};
    Out* to = line + column(i);
    const bool both = column(i) + 1 < columns;
    if (sizeof(Out) == 2 && both && reinterpret_cast<uintptr_t>(to) % sizeof pair == 0) {
      *reinterpret_cast<Pack<Out, 2>*>(to) = pair;
    } else {
      to[0] = pair.at[0];
      if (both) to[1] = pair.at[1];
    }
  }

  // Stores this lane's r-th row. Lanes first trade their pairs from neighboring fragments, so that
  // each has up to 16 bytes of one fragment.
  template <class Out>
  __device__ void store_vectors(Out* to, int r, int columns) const {
    using Pair = Pack<Out, 2>;
    using Word = std::conditional_t<sizeof(Pair) == 4, uint32_t, uint64_t>;
    constexpr int kGroup = lesser(kVector<Out> / 2, kFragmentsN);
#pragma unroll
    for (int first = 0; first < kFragmentsN; first += kGroup) {
      Pack<Pair, kGroup> pairs;
#pragma unroll
      for (int j = 0; j < kGroup; ++j) {
        const int i = at(0, first + j) + 2 * r;
        pairs.at[j] = {{static_cast<Out>(sums_[i]), static_cast<Out>(sums_[i + 1])}};
      }
      Word* words = reinterpret_cast<Word*>(&pairs);
#pragma unroll
      for (int bit = 1; bit < kGroup; bit *= 2) {
        const bool upper = lane() & bit;
#pragma unroll
        for (int j = 0; j < kGroup; ++j) {
          if (j & bit) continue;
          const Word traded = __shfl_xor_sync(kAllLanes, upper ? words[j] : words[j + bit], bit);
          words[j] = upper ? traded : words[j];
          words[j + bit] = upper ? words[j + bit] : traded;
        }
      }
      const int place = lane() % kGroup;
      const int start = column(at(0, first)) + place * 8 - place * 2;
      if (to && start < columns) *reinterpret_cast<Pack<Pair, kGroup>*>(to + start) = pairs;
    }
  }

  // One bit for each sum that is infinite or NaN.
  __device__ uint64_t not_finite() const {
    static_assert(kCount <= 64);
    bool any = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) any |= !isfinite(sums_[i]);
    uint64_t bits = 0;
    if (any) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) bits |= uint64_t{!isfinite(sums_[i])} << i;
    }
    return bits;
  }

  A sums_[kCount];
};

}  // namespace gnnlayers::cuda
