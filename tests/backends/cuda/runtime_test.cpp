// How the CUDA back end meets GPUs and drivers that a mock of the runtime describes.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/devices.h"
#include "base/host.h"

namespace {

struct Machine {
  int driver = CUDART_VERSION;
  cudaError_t counting = cudaSuccess;
  cudaError_t loading = cudaSuccess;
  int major = 9;
  bool integrated = false;
} machine;

constexpr size_t reported_free_bytes = 4096;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
#define JOINED(prefix, name) prefix##name
#define MOCK(name) extern "C" cudaError_t JOINED(__wrap_, name)

MOCK(cudaDriverGetVersion)(int* version) {
  *version = machine.driver;
  return cudaSuccess;
}

MOCK(cudaGetDeviceCount)(int* count) {
  *count = 1;
  return machine.counting;
}

MOCK(cudaGetDevice)(int* index) {
  *index = 0;
  return cudaSuccess;
}

MOCK(cudaDeviceGetAttribute)(int* value, cudaDeviceAttr attribute, int /*index*/) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? machine.major : 1;
  return cudaSuccess;
}

MOCK(cudaGetDeviceProperties)(cudaDeviceProp* properties, int /*index*/) {
  properties->totalGlobalMem = size_t{1} << 50;
  properties->integrated = machine.integrated;
  return cudaSuccess;
}

MOCK(cudaFuncGetAttributes)(cudaFuncAttributes* /*attributes*/, const void* /*kernel*/) {
  return machine.loading;
}

MOCK(cudaMemGetInfo)(size_t* free, size_t* total) {
  *free = *total = reported_free_bytes;
  return cudaSuccess;
}
// NOLINTEND(bugprone-reserved-identifier)

namespace gatefuse {
namespace {

std::unique_ptr<Device> best_on(const Machine& described) {
  machine = described;
  return open_best_device(std::array{cuda::backend(), cpu::backend()});
}

TEST(CudaRuntime, AutoPassesOverAGpuThatCannotRunAndSaysWhy) {
  EXPECT_EQ(best_on({})->info().name, "cuda:0");
  const auto expect_reason = [](const Machine& described, const char* reason) {
    const DeviceInfo info = best_on(described)->info();
    EXPECT_EQ(info.name, "cpu");
    EXPECT_NE(info.passed_over.find(reason), std::string::npos) << info.passed_over;
    EXPECT_THROW(open_device("cuda"), Error);
  };
  expect_reason({.loading = cudaErrorNoKernelImageForDevice}, "no code for the GPU");
  expect_reason({.loading = cudaErrorUnsupportedPtxVersion}, "PTX; update the driver");
  expect_reason({.loading = cudaErrorMemoryAllocation}, "cannot load the kernels");
  expect_reason({.driver = 11080, .counting = cudaErrorInsufficientDriver}, "driver is for CUDA 11.8");
  expect_reason({.major = 7}, "compute capability 8.0");
}

TEST(CudaRuntime, AutoSaysNothingWithoutAGpu) {
  EXPECT_EQ(best_on({.driver = 0, .counting = cudaErrorInsufficientDriver})->info().passed_over, "");
  EXPECT_EQ(best_on({.counting = cudaErrorNoDevice})->info().passed_over, "");
}

TEST(CudaRuntime, UnifiedMemoryIsAsFreeAsTheSystems) {
  EXPECT_EQ(best_on({})->free_memory(), reported_free_bytes);
  const size_t free = best_on({.integrated = true})->free_memory();
  EXPECT_GT(free, reported_free_bytes);
  EXPECT_LE(free, host_memory_bytes());
}

}  // namespace
}  // namespace gatefuse
