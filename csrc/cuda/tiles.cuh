// A sub-warp works on one feature tile, a part of the columns. The tile is the grid's slow
// dimension, so that those columns of the rows being gathered stay in L2.
#pragma once

#include "common/messages.h"
#include "cuda/runtime.cuh"

namespace gnnlayers::cuda {

// log2 of the smallest sub-warp that covers `packs` packs, up to a warp.
inline int subwarp_bits(int64_t packs) {
  int bits = 0;
  while ((1 << bits) < lesser<int64_t>(packs, kWarp)) ++bits;
  return bits;
}

inline bool much_gathered(const Operand& operand, int positions) {
  return operand.data && operand.index && positions / 4 >= operand.rows;
}

// Narrows a sub-warp of 2^bits lanes if that makes its tile of so many much gathered rows fit L2,
// down to a cache line of 16-byte packs.
inline int cached_subwarp_bits(int bits, int rows, int positions, int device) {
  constexpr int kLineBits = 3;
  if (bits <= kLineBits || positions / 4 < rows) return bits;

  int cache;
  check(cudaDeviceGetAttribute(&cache, cudaDevAttrL2CacheSize, device));
  const int64_t lane_bytes = int64_t{16} * rows;
  if (lane_bytes << kLineBits > 2 * int64_t{cache}) return bits;
  while (bits > kLineBits && lane_bytes << bits > cache / 2) --bits;
  return bits;
}

inline int cached_subwarp_bits(int bits, const Message& message, int positions, int device) {
  const Operand& table = message.lhs.streamed ? message.rhs : message.lhs;
  // Every tile would fetch the whole sector of a head's weight.
  if (!table.index || message.weight.outer_stride != 0) return bits;
  return cached_subwarp_bits(bits, table.rows, positions, device);
}

// Marks a left operand that is read about once, beside a right one that is worth keeping in L2.
template <class Args>
Args with_streams(Args args, int positions) {
  Message& message = args.terms.message;
  message.lhs.streamed = much_gathered(message.rhs, positions) && message.lhs.rows >= positions;
  return args;
}

// Launches kernel(arguments..., first tile) on `grid` for each tile.
template <class Kernel, class... Arguments>
void launch_tiles(Kernel kernel, Grid grid, int64_t tiles, const Context& context,
                  const Arguments&... arguments) {
  constexpr int kMostLayers = 65535;
  for (int first = 0; first < tiles; first += kMostLayers) {
    grid.layers = lesser<int64_t>(tiles - first, kMostLayers);
    launch(kernel, grid, context, arguments..., first);
  }
}

}  // namespace gnnlayers::cuda
