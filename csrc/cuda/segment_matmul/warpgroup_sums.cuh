// Split-TF32 on Hopper's warpgroup instructions. Four warps multiply 64 rows, which they hold in
// registers, by a right factor that is split once, in shared memory.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/segment_matmul/sums.cuh"

namespace gnnlayers::cuda {

constexpr int kWarpRows = 16, kFactorDepth = 32;

// kFactorDepth terms of kN columns, as their TF32 parts and the rest. A column is one line of 128
// bytes, whose packs are permuted as the instructions' 128-byte swizzle expects.
template <int kN>
struct alignas(1024) SplitFactor {
  static constexpr int kPacks = kFactorDepth / 4;
  using Words = Pack<uint32_t, 4>;

  Words parts[2][kN][kPacks];

  // The first factor behind so many bytes of the block's shared memory.
  __device__ static SplitFactor* behind(int bytes) {
    const uint32_t end = cute::cast_smem_ptr_to_uint(shared_at<char>(bytes));
    return shared_at<SplitFactor>(bytes + -end % 1024);
  }

  // Takes element(column, term). Neighboring threads read along the terms if `along_depth`.
  template <int kBlockThreads, class Element>
  __device__ void fill(bool along_depth, Element element) {
    constexpr int kEach = kN * kPacks / kBlockThreads;
    const int first_column = along_depth ? threadIdx.x / kPacks : threadIdx.x % kN;
    const int first_pack = along_depth ? threadIdx.x % kPacks : threadIdx.x / kN;
    const auto column = [&](int i) { return first_column + along_depth * i * (kN / kEach); };
    const auto pack = [&](int i) { return first_pack + !along_depth * i * (kPacks / kEach); };
    Words words[kEach];
#pragma unroll
    for (int i = 0; i < 4 * kEach; ++i) {
      words[i / 4].at[i % 4] = __float_as_uint(element(column(i / 4), 4 * pack(i / 4) + i % 4));
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      Words rest;
#pragma unroll
      for (int j = 0; j < 4; ++j) rest.at[j] = split_tf32(words[i].at[j]);
      const int place = pack(i) ^ column(i) % kPacks;
      parts[0][column(i)][place] = words[i], parts[1][column(i)][place] = rest;
    }
  }

  // Makes every thread's fill visible to the tensor cores.
  __device__ static void publish() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
  }

  // Of eight terms: their address and the distance between runs of eight columns, both over 16.
  __device__ uint64_t descriptor(int part, int step) const {
    constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | 1 << 16;
    const uint32_t start = cute::cast_smem_ptr_to_uint(this) / 16 & 0x3fff;
    return kLayout | (start + part * (sizeof parts[0] / 16) + 2 * step);
  }
};

// Each warp owns kWarpRows whole rows of the tile. A product runs on while its caller prepares the
// next one.
template <class Shape>
class WarpgroupSums : public TileSums<float, Math::kSplitTf32, Shape> {
  using Base = TileSums<float, Math::kSplitTf32, Shape>;
  using Base::kCount;
  static constexpr int kSteps = kFactorDepth / 8;
  static_assert(Shape::kWarpM == kWarpRows && Shape::kWarpsN == 1 && Shape::kDepth == kFactorDepth);

 public:
  using Factor = SplitFactor<Shape::kN>;

  __device__ WarpgroupSums() { forget(); }

  // Starts adding left(row of the warp, term) @ right.
  template <class Left>
  __device__ void start(Left left, const Factor& right) {
    uint32_t whole[kSteps][4], rest[kSteps][4];
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      whole[i / 4][i % 4] = __float_as_uint(left(i % 2 * 8 + Base::lane() / 4,  //
                                                 i / 2 * 4 + Base::lane() % 4));
    }
    settle();
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      // The fences keep the split between the last product, which read these registers, and the
      // next.
      uint32_t &word = whole[i / 4][i % 4], &other = rest[i / 4][i % 4];
      cute::warpgroup_fence_operand(word);
      other = split_tf32(word);
      cute::warpgroup_fence_operand(word), cute::warpgroup_fence_operand(other);
    }
    cute::warpgroup_arrive();
    // Small terms first, and few at a time: see TileSums.
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      issue(rest[step], right.descriptor(0, step), step > 0);
      issue(whole[step], right.descriptor(1, step), true);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) issue(whole[step], right.descriptor(0, step), true);
    cute::warpgroup_commit_batch();
  }

  __device__ void finish() { settle(), forget(); }

 private:
  __device__ void settle() {
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      cute::warpgroup_fence_operand(terms_[i]);
      this->sums_[i] += terms_[i];
    }
  }

  __device__ void forget() {
#pragma unroll
    for (float& term : terms_) term = 0;
  }

  __device__ void issue(const uint32_t (&a)[4], uint64_t b, bool adds) {
    issue(a, b, adds, std::make_index_sequence<kCount>{});
  }

  template <size_t... kAt>
  __device__ void issue(const uint32_t (&a)[4], uint64_t b, bool adds,
                        std::index_sequence<kAt...>) {
    using namespace cute::SM90::GMMA;
    using Instruction = std::conditional_t<Shape::kN == 128, MMA_64x128x8_F32TF32TF32_RS_TN<>,
                                           MMA_64x64x8_F32TF32TF32_RS_TN<>>;
    Instruction::fma(a[0], a[1], a[2], a[3], b, terms_[kAt]...,
                     adds ? ScaleOut::One : ScaleOut::Zero);
  }

  float terms_[kCount];
};

}  // namespace gnnlayers::cuda
