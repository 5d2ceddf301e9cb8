// Services of the CPU module that are not kernels.
#pragma once

#include <cstdint>

namespace gnnlayers::cpu {

// Whether this build has OpenMP.
bool threaded();

// A 64-bit digest that depends on every byte and on its position.
uint64_t checksum(const void* data, int64_t bytes, int threads);

// Asks the system to back a fresh buffer with huge pages. Faulting small pages in costs more than
// most kernels spend on filling them.
void prefer_huge_pages(void* data, int64_t bytes);

}  // namespace gnnlayers::cpu
