// What the CUDA module says about itself, and all that the host learns from a device.
#pragma once

#include <cstdint>
#include <string>

#include "common/kernels.h"

namespace gnnlayers::cuda {

// The toolkit, CUTLASS and architectures of this build.
std::string build();

// Why the kernels cannot run on `device`, with the cure; empty if they can.
std::string why_unserved(int device);

// What kernels are chosen by.
struct Traits {
  int capability;       // as 86 for 8.6
  int shared_bytes;     // the most that a block can have
  bool splits_float32;  // whether three TF32 products beat one in float32
};

// GNNLAYERS_CUDA_CAPABILITY can lower them to an earlier GPU's.
Traits traits_of(int device);

// How often the core has waited for a GPU in this process.
int64_t syncs();

// The first of kMostSorts tickets that no build has had.
int64_t new_ticket(const Report* reports);

// Marks the point in the stream that `is_in_range` waits for.
void record_check(int64_t ticket, const Context& context);

}  // namespace gnnlayers::cuda
