// Services of the CPU module that are not kernels.
#pragma once

#include <cstdint>

namespace gnnlayers::cpu {

// Asks the system to back a fresh buffer with huge pages. Faulting small pages in costs more than
// most kernels spend on filling them.
void prefer_huge_pages(void* data, int64_t bytes);

// Hands freed memory back to the system. glibc keeps large holes between small allocations.
void release_freed_memory();

}  // namespace gnnlayers::cpu
