// Launching: error checks, the call's device and stream, and element types.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <atomic>
#include <climits>
#include <stdexcept>
#include <string>

#include "common/context.h"
#include "cuda/device.h"
#include "cuda/warp.cuh"

namespace gnnlayers::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(std::string("gnnlayers: CUDA error: ") + cudaGetErrorString(status));
}

// The caller has made the device current for torch, but a new thread may have no context yet.
// Setting the device binds its primary context, which must not replace one that the caller chose.
inline cudaError_t use_device(int device) {
  int current = -1;
  const cudaError_t status = cudaGetDevice(&current);
  return status == cudaSuccess && current != device ? cudaSetDevice(device) : status;
}

inline void enter(const Context& context) { check(use_device(context.device)); }

inline cudaStream_t stream_of(const Context& context) {
  return static_cast<cudaStream_t>(context.stream);
}

// Waits for the stream, and copies to the host. The core waits only in device.cu, so that
// `syncs()` counts what torch's sync debug mode cannot see.
void read_back(void* host, const void* device, size_t bytes, const Context& context);

// Copies from pageable memory, which is free again on return. CUDA may wait for the stream first.
void send(void* device, const void* host, size_t bytes, const Context& context);

struct Grid {
  int64_t blocks;
  int threads = kThreads;
  int shared_bytes = 0;
  int layers = 1;  // the grid's second dimension
};

// One thread for each of `count` things.
inline Grid threads_for(int64_t count) { return {divide_up(count, kThreads)}; }

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, const Context& context,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT_MAX) throw std::length_error("gnnlayers: too large for one CUDA launch");
  const dim3 blocks(grid.blocks, grid.layers);
  kernel<<<blocks, grid.threads, grid.shared_bytes, stream_of(context)>>>(arguments...);
  check(cudaGetLastError());
}

// How many blocks of kKernel the device runs at once; 0 if one needs more shared memory than it
// has.
template <auto kKernel>
int resident_blocks(int threads, int shared_bytes, int device) {
  constexpr int kRemembered = 64;
  static std::atomic<int> known[kRemembered];  // the answer plus one
  if (device < kRemembered && known[device]) return known[device] - 1;

  int processors, each = 0;
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  if (shared_bytes <= traits_of(device).shared_bytes) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kKernel, threads, shared_bytes));
  }
  if (device < kRemembered) known[device] = each * processors + 1;
  return each * processors;
}

template <class Body>
void dispatch_dtype(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat16:
      return body(__half{});
    case DType::kBFloat16:
      return body(__nv_bfloat16{});
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
  }
}

// Whether `data` and every multiple of the given element counts are on 16-byte boundaries.
template <class T, class... Counts>
GNN_INLINE bool vector_aligned(const void* data, Counts... counts) {
  return (reinterpret_cast<uintptr_t>(data) | ... | (counts * sizeof(T))) % 16 == 0;
}

}  // namespace gnnlayers::cuda
