// One pass of a stable radix sort, inside a cooperative launch. The blocks of a layer of the grid
// share one sort: a block owns a run of tiles, and a thread one digit.
#pragma once

#include <cooperative_groups.h>
#include <cuda_pipeline_primitives.h>

#include <cub/block/block_scan.cuh>

#include "cuda/runtime.cuh"

namespace gnnlayers::cuda {

// A thread takes kEach keys of a tile.
template <int kEach>
class RadixPass {
 public:
  static constexpr int kMostBits = 8, kBlock = 512, kWarps = kBlock / kWarp;
  static constexpr int kTile = kEach * kBlock, kCarried = 2;
  using Scan = cub::BlockScan<int, kBlock, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Shared {
    int32_t keys[kTile], carried[kCarried][kTile];  // in the order that they came in
    uint16_t origin[kTile];                         // of each slot of the sorted tile
    uint16_t of_warp[kWarps][1 << kMostBits];  // how many of a digit the warps before have in it
    int in_tile[kBlock], shift[kBlock];
    typename Scan::TempStorage scan;
  };

  // Arrays that are sorted along with the keys. A null one stands for the positions.
  using Carried = Pack<const int32_t*, kCarried>;
  using Values = Pack<int32_t, kCarried>;

  // For each digit, a count for each block and their total.
  static int64_t counters(int blocks) { return int64_t{kBlock} * (blocks + 1); }

  // Sorts by so many bits of the keys, from bit `first` on.
  __device__ RadixPass(Shared& shared, int32_t* counters, int count, int first, int bits)
      : shared_(shared), counters_(counters), count_(count), first_(first), bits_(bits) {}

  // Calls store(sorted position, key_of(position), its Values), such that a warp's stores are
  // neighbors.
  template <class KeyOf, class Store>
  __device__ void run(KeyOf key_of, Carried carried, Store store) {
    const int64_t tiles = divide_up(count_, kTile);
    const int first = tiles * blockIdx.x / gridDim.x * kTile;
    const int last = tiles * (blockIdx.x + 1) / gridDim.x * kTile;
    int next = first_place(key_of, first, last);
    for (tile_ = first; tile_ < last; tile_ += kTile) {
      int found[kEach];
      read(key_of, found);
      __syncthreads();
      hold(found, carried);
      sort_tile(found, next);
      __pipeline_wait_prior(0);
      __syncthreads();
      write(carried, store);
    }
    cooperative_groups::this_grid().sync();
  }

 private:
  __device__ static int warp() { return threadIdx.x / kWarp; }
  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static int local(int i) { return (warp() * kEach + i) * kWarp + lane(); }
  __device__ int digits() const { return 1 << bits_; }
  __device__ int digit_of(int key) const { return key >> first_ & (digits() - 1); }
  __device__ int position(int i) const { return lesser(tile_ + local(i), count_ - 1); }

  // What fills the last tile up gets the last digit, and so stays behind the rest. It is loaded
  // all the same, since loads behind a test would wait for one another.
  template <class KeyOf>
  __device__ void read(KeyOf key_of, int (&keys)[kEach]) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = key_of(position(i));
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = tile_ + local(i) < count_ ? keys[i] : -1;
  }

  // Starts copying the tile to shared memory, and turns its keys into digits.
  __device__ void hold(int (&keys)[kEach], Carried carried) {
#pragma unroll
    for (int k = 0; k < kCarried; ++k) {
      if (!carried.at[k]) continue;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        __pipeline_memcpy_async(&shared_.carried[k][local(i)], carried.at[k] + position(i), 4);
      }
    }
    __pipeline_commit();
#pragma unroll
    for (int i = 0; i < kEach; ++i) shared_.keys[local(i)] = keys[i], keys[i] = digit_of(keys[i]);
  }

  template <class Store>
  __device__ void write(Carried carried, Store store) const {
#pragma unroll 4
    for (int slot = threadIdx.x; slot < lesser(kTile, count_ - tile_); slot += kBlock) {
      const int origin = shared_.origin[slot], key = shared_.keys[origin];
      Values values;
#pragma unroll
      for (int k = 0; k < kCarried; ++k) {
        values.at[k] = carried.at[k] ? shared_.carried[k][origin] : tile_ + origin;
      }
      store(slot + shared_.shift[digit_of(key)], key, values);
    }
  }

  // Where the block's first position with this thread's digit goes.
  template <class KeyOf>
  __device__ int first_place(KeyOf key_of, int first, int last) {
    shared_.in_tile[threadIdx.x] = 0;
    __syncthreads();
    for (tile_ = first; tile_ < last; tile_ += kTile) {
      int keys[kEach];
      read(key_of, keys);
#pragma unroll
      for (int key : keys) atomicAdd(&shared_.in_tile[digit_of(key)], 1);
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

  // Finds each slot's origin, and the shift from a digit's slots to their places in the result.
  __device__ void sort_tile(int (&found)[kEach], int& next) {
    constexpr int kFewBits = 6;
    uint16_t* seen = shared_.of_warp[warp()];
    for (int digit = lane(); digit < digits(); digit += kWarp) seen[digit] = 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      unsigned alike = kAllLanes;
#pragma unroll
      for (int bit = 0; bit < kMostBits; ++bit) {
        if (bit >= kFewBits && bits_ <= kFewBits) break;
        const bool set = found[i] >> bit & 1;
        alike &= __ballot_sync(kAllLanes, set) ^ (set ? 0 : kAllLanes);
      }
      const int rank = seen[found[i]] + __popc(alike & ((1u << lane()) - 1));
      __syncwarp();
      if (alike >> lane() == 1) seen[found[i]] = rank + 1;
      __syncwarp();
      found[i] |= rank << kMostBits;  // which spares a register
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
      const int digit = found[i] % (1u << kMostBits), rank = found[i] >> kMostBits;
      shared_.origin[shared_.in_tile[digit] + seen[digit] + rank] = local(i);
    }
  }

  Shared& shared_;
  int32_t* counters_;
  int count_, first_, bits_, tile_;
};

}  // namespace gnnlayers::cuda
