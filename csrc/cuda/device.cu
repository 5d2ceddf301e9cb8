#include <cuda_runtime.h>
#include <cutlass/version.h>

#include <cstdlib>
#include <map>

#include "cuda/device.h"
#include "cuda/runtime.cuh"

namespace gnnlayers::cuda {
namespace {

std::atomic<int64_t> sync_count{0}, next_ticket{kMostSorts};
std::atomic<const volatile Report*> reported{nullptr};
std::atomic<cudaEvent_t> checks[kReports];

__global__ void probe() {}

std::string dotted(int major, int minor) {
  return std::to_string(major) + "." + std::to_string(minor);
}

std::string cuda_version(int version) {
  return "CUDA " + dotted(version / 1000, version % 1000 / 10);
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

int capability_of(int device) {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
         attribute(cudaDevAttrComputeCapabilityMinor, device);
}

Traits find_traits(int device) {
  int capability = capability_of(device);
  int bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  if (const char* setting = std::getenv("GNNLAYERS_CUDA_CAPABILITY"); setting && *setting) {
    const std::string name = setting;
    const int kilobytes = name == "75" ? 64 : name == "80" ? 163 : name == "86" ? 99 : 0;
    if (!kilobytes) {
      throw std::invalid_argument("GNNLAYERS_CUDA_CAPABILITY must be 75, 80 or 86, got " + name);
    }
    capability = lesser(capability, std::stoi(name)), bytes = lesser(bytes, 1024 * kilobytes);
  }
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, probe));
  if (code.ptxVersion < 80) capability = code.ptxVersion;  // which has no TF32 instructions
  // TF32 is 7 to 14 times as fast as float32 on A100, H100 and B200, and at most twice elsewhere.
  return {capability, bytes, capability == 80 || capability == 90 || capability / 10 == 10};
}

}  // namespace

Traits traits_of(int device) {
  thread_local std::map<int, Traits> known;
  if (!known.count(device)) check(use_device(device)), known.emplace(device, find_traits(device));
  return known[device];
}

void read_back(void* host, const void* device, size_t bytes, const Context& context) {
  ++sync_count;
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream_of(context)));
  check(cudaStreamSynchronize(stream_of(context)));
}

void send(void* device, const void* host, size_t bytes, const Context& context) {
  check(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream_of(context)));
}

int64_t syncs() { return sync_count; }

int64_t new_ticket(const Report* reports) {
  reported = reports;
  return next_ticket.fetch_add(kMostSorts);
}

void record_check(int64_t ticket, const Context& context) {
  cudaEvent_t event;  // a new one, since an event belongs to a context
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  if (cudaEvent_t unread = checks[ticket % kReports].exchange(event)) cudaEventDestroy(unread);
  check(cudaEventRecord(event, stream_of(context)));
}

std::string build() {
  return cuda_version(CUDART_VERSION) + ", CUTLASS " + dotted(CUTLASS_MAJOR, CUTLASS_MINOR) +
         ", for " GNN_CUDA_ARCHS;
}

std::string why_unserved(int device) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed";
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return "the driver supports " + cuda_version(driver) + " but gnnlayers was built with " +
           cuda_version(CUDART_VERSION) + "; update the driver, or reinstall with an older nvcc";
  }
  cudaFuncAttributes attributes;
  cudaError_t status = use_device(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, probe);
  if (status == cudaSuccess) return "";
  cudaGetLastError();

  const int capability = capability_of(device);
  const std::string cure =
      capability < 75 ? "the kernels need 7.5 or later"
                      : "reinstall with GNNLAYERS_CUDA_ARCHS=" + std::to_string(capability);
  return std::string(cudaGetErrorString(status)) + " (compute capability " +
         dotted(capability / 10, capability % 10) + ", driver for " + cuda_version(driver) +
         ", built with " + build() + "); " + cure;
}

}  // namespace gnnlayers::cuda

namespace gnnlayers {

bool is_in_range(int64_t ticket) {
  using namespace cuda;
  const auto is_recent = [=] { return next_ticket - ticket <= kReports; };
  cudaEvent_t event = is_recent() ? checks[ticket % kReports].exchange(nullptr) : nullptr;
  if (!event) return false;
  ++sync_count;
  const cudaError_t status = cudaEventSynchronize(event);
  cudaEventDestroy(event);
  check(status);
  return reported.load()[ticket % kReports].out_of_range != ticket && is_recent();
}

bool is_unsplit(int64_t ticket) {
  return ticket > 0 && cuda::reported.load()[ticket % kReports].unsplit == ticket;
}

}  // namespace gnnlayers
