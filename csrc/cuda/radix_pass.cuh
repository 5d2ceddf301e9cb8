// One pass of a stable radix sort, inside a cooperative launch. The blocks of a layer of the grid
// share one sort: a block owns a run of tiles, and a thread one digit.
#pragma once

#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "cuda/runtime.cuh"

namespace gnnlayers::cuda {

class RadixPass {
 public:
  static constexpr int kMostBits = 9, kBlock = 1 << kMostBits, kWarps = kBlock / kWarp;
  static constexpr int kEach = 8, kTile = kEach * kBlock;
  using Scan = cub::BlockScan<int, kBlock, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Shared {
    uint16_t of_warp[kWarps][kBlock];  // how many of a digit the warps before have in the tile
    int in_tile[kBlock], shift[kBlock];
    int32_t stage[kTile];
    Scan::TempStorage scan;
  };

  // For each digit, a count for each block and their total.
  static int64_t counters(int blocks) { return int64_t{kBlock} * (blocks + 1); }

  __device__ RadixPass(Shared& shared, int32_t* counters, int count, int bits)
      : shared_(shared), counters_(counters), count_(count), bits_(bits) {}

  // Sorts by digit_of(position). For each tile, carry() is to `move` every array that is sorted.
  template <class DigitOf, class Carry>
  __device__ void run(DigitOf digit_of, Carry carry) {
    const int64_t tiles = divide_up(count_, kTile);
    const int first = tiles * blockIdx.x / gridDim.x * kTile;
    const int last = tiles * (blockIdx.x + 1) / gridDim.x * kTile;
    int next = first_place(digit_of, first, last);
    for (tile_ = first; tile_ < last; tile_ += kTile) {
      place(digit_of, next);
      carry();
    }
    cooperative_groups::this_grid().sync();
  }

  // Calls store(sorted position, load(position)), such that a warp's stores are neighbours.
  template <class Load, class Store>
  __device__ void move(Load load, Store store) {
    int32_t values[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = position(i) < count_ ? load(position(i)) : 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) shared_.stage[slots_[i]] = values[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int slot = i * kBlock + threadIdx.x;
      if (tile_ + slot < count_) store(places_[i], shared_.stage[slot]);
    }
  }

 private:
  __device__ static int warp() { return threadIdx.x / kWarp; }
  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ int digits() const { return 1 << bits_; }
  __device__ int position(int i) const { return tile_ + (warp() * kEach + i) * kWarp + lane(); }

  // What fills the last tile up gets the last digit, and so stays behind the rest.
  template <class DigitOf>
  __device__ void read(DigitOf digit_of, int (&found)[kEach]) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      found[i] = (position(i) < count_ ? digit_of(position(i)) : -1) & (digits() - 1);
    }
  }

  // Where the block's first position with this thread's digit goes.
  template <class DigitOf>
  __device__ int first_place(DigitOf digit_of, int first, int last) {
    shared_.in_tile[threadIdx.x] = 0;
    __syncthreads();
    for (tile_ = first; tile_ < last; tile_ += kTile) {
      int found[kEach];
      read(digit_of, found);
#pragma unroll
      for (int digit : found) atomicAdd(&shared_.in_tile[digit], 1);
    }
    __syncthreads();
    const int blocks = gridDim.x;
    const bool owns = threadIdx.x < digits();
    int32_t *mine = counters_ + threadIdx.x * blocks + blockIdx.x,
            *totals = counters_ + kBlock * blocks;
    if (owns) *mine = shared_.in_tile[threadIdx.x];
    cooperative_groups::this_grid().sync();

    for (int digit = blockIdx.x * kWarps + warp(); digit < digits(); digit += blocks * kWarps) {
      const int total = scan_row(counters_ + digit * blocks, blocks);
      if (lane() == 0) totals[digit] = total;
    }
    cooperative_groups::this_grid().sync();

    const int before = owns ? *mine : 0;
    int start;
    Scan(shared_.scan).ExclusiveSum(owns ? totals[threadIdx.x] : 0, start);
    return start + before;
  }

  // A warp replaces each count by the sum of those before it, and returns the sum of all.
  __device__ static int scan_row(int32_t* row, int length) {
    const int share = divide_up(length, kWarp);
    const int begin = lane() * share, end = lesser(begin + share, length);
    int own = 0;
#pragma unroll 4
    for (int i = begin; i < end; ++i) own += row[i];
    int through = own;
#pragma unroll
    for (int gap = 1; gap < kWarp; gap *= 2) {
      const int lower = __shfl_up_sync(kAllLanes, through, gap);
      if (lane() >= gap) through += lower;
    }
    for (int i = begin, sum = through - own; i < end; ++i) {
      const int count = row[i];
      row[i] = sum, sum += count;
    }
    return __shfl_sync(kAllLanes, through, kWarp - 1);
  }

  // Finds each position's slot in the sorted tile, and each slot's place in the result.
  template <class DigitOf>
  __device__ void place(DigitOf digit_of, int& next) {
    int found[kEach];
    read(digit_of, found);
    uint16_t* seen = shared_.of_warp[warp()];
    for (int digit = lane(); digit < digits(); digit += kWarp) seen[digit] = 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      unsigned alike = kAllLanes;
#pragma unroll
      for (int bit = 0; bit < kMostBits; ++bit) {
        const bool set = found[i] >> bit & 1;
        alike &= __ballot_sync(kAllLanes, set) ^ (set ? 0 : kAllLanes);
      }
      slots_[i] = seen[found[i]] + __popc(alike & ((1u << lane()) - 1));
      __syncwarp();
      if (alike >> lane() == 1) seen[found[i]] = slots_[i] + 1;
      __syncwarp();
    }
    __syncthreads();

    int total = 0, start;
    if (threadIdx.x < digits()) {
#pragma unroll
      for (auto& counts : shared_.of_warp) {
        const int count = counts[threadIdx.x];
        counts[threadIdx.x] = total, total += count;
      }
    }
    Scan(shared_.scan).ExclusiveSum(total, start);
    shared_.in_tile[threadIdx.x] = start, shared_.shift[threadIdx.x] = next - start;
    next += total;
    __syncthreads();

#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      slots_[i] += shared_.in_tile[found[i]] + seen[found[i]];
      shared_.stage[slots_[i]] = slots_[i] + shared_.shift[found[i]];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) places_[i] = shared_.stage[i * kBlock + threadIdx.x];
  }

  Shared& shared_;
  int32_t* counters_;
  int count_, bits_, tile_;
  int slots_[kEach], places_[kEach];
};

}  // namespace gnnlayers::cuda
