// What the CUDA module says about itself and about a device.
#pragma once

#include <cstdint>
#include <string>

namespace gnnlayers::cuda {

// The toolkit, CUTLASS and architectures of this build.
std::string build();

// Why the kernels cannot run on `device`, with the cure; empty if they can.
std::string why_unserved(int device);

// How often the core has waited for a GPU in this process.
int64_t syncs();

}  // namespace gnnlayers::cuda
