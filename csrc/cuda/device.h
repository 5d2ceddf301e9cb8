// What the CUDA module says about itself and about a device.
#pragma once

#include <string>

namespace gnnlayers::cuda {

// The toolkit, CUTLASS and architectures of this build.
std::string build();

// Why the kernels cannot run on `device`, with the cure; empty if they can.
std::string why_unserved(int device);

}  // namespace gnnlayers::cuda
