#include "backends/cuda/probes.h"

#include <algorithm>
#include <chrono>

#include "backends/cuda/matmul/hopper/products.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/ptx/shared_memory.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int probe_threads = 512;

__global__ void end_mark_kernel(int /*unused*/, uint64_t* clock) { await_previous_kernel(clock); }

struct ReadArguments {
  uint4* data;
  size_t count;
};

__device__ __forceinline__ uint32_t scramble(uint32_t value) {
  value = (value ^ value >> 15) * 0x9E3779B1U;
  return (value ^ value >> 13) * 0x85EBCA6BU;
}

// Zeros would draw less power than real data, and so run faster.
__global__ void fill_kernel(ReadArguments arguments, uint64_t* clock) {
  await_previous_kernel(clock);
  const size_t index = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const uint32_t seed = 4 * index;
  arguments.data[index] = {scramble(seed), scramble(seed + 1), scramble(seed + 2), scramble(seed + 3)};
}

__global__ __launch_bounds__(probe_threads) void read_kernel(ReadArguments arguments, uint64_t* clock) {
  __shared__ uint4 landed[4][probe_threads];
  await_previous_kernel(clock);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    copy_16_async(shared_address(&landed[i][threadIdx.x]),
                  arguments.data + (size_t{blockIdx.x} * 4 + i) * probe_threads + threadIdx.x);
  }
  commit_copies();
  await_copies<0>();
}

struct MultiplyArguments {
  float* sink;
  int rounds;
};

// A warp multiplies 16 x 64 by 64 x 128 in each round. Its shared memory also shows which build was loaded.
__global__ __launch_bounds__(probe_threads) void multiply_kernel(MultiplyArguments arguments,
                                                                 uint64_t* clock) {
  await_previous_kernel(clock);
  const auto random_halves = [](uint32_t seed) { return (scramble(seed) & 0x8FFF8FFFU) | 0x30003000U; };
  uint32_t left[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) left[i] = random_halves(16 * threadIdx.x + i);
  float sums[64] = {};
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ __align__(1024) uint32_t right[128 * 32];
  for (int i = threadIdx.x; i < 128 * 32; i += probe_threads) right[i] = random_halves(~i);
  fence_for_wgmma();
  __syncthreads();
  for (int round = 0; round < arguments.rounds; ++round) {
    start_products<128>(sums, left, swizzled_descriptor(shared_address(right)));
    await_products<128>(sums);
  }
#else
  for (int round = 0; round < arguments.rounds; ++round) {
#pragma unroll
    for (int i = 0; i < 64; ++i)
      multiply_f16(sums + i % 16 * 4, left + i / 16 * 4, left[i % 16], left[(i + 5) % 16]);
  }
#endif
  float total = 0;
#pragma unroll
  for (const float sum : sums) total += sum;
  arguments.sink[blockIdx.x * probe_threads + threadIdx.x] = total;
}

}  // namespace

LoadedCode loaded_code() {
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, multiply_kernel);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    fail(Status::unsupported,
         "cuda: this build has no code for the GPU; it needs compute capability 8.0 or newer, and that "
         "architecture in CMAKE_CUDA_ARCHITECTURES");
  }
  if (error == cudaErrorUnsupportedPtxVersion || error == cudaErrorJitCompilerNotFound) {
    cudaGetLastError();
    fail(Status::unsupported,
         "cuda: the driver cannot compile this build's PTX; update the driver, or build with the GPU's "
         "architecture in CMAKE_CUDA_ARCHITECTURES");
  }
  check(error, "load the kernels");
  return {attributes.ptxVersion >= 90, attributes.sharedSizeBytes >= 128 * 128};
}

void launch_end_mark(Launcher& launcher) { launcher.launch(end_mark_kernel, {blocks_of(1), 32}, 0); }

Limits measure_gpu_limits(Device& device, const Gpu& gpu) {
  constexpr size_t bytes = size_t{1} << 30;
  const Handle memory = device.allocate(bytes);
  const Handle stream = device.create_stream();
  Launcher launcher(gpu, {stream.get()}, nullptr);
  const auto seconds_each = [&](auto queue) {
    constexpr int repeats = 16;
    double least = INFINITY;
    for (int attempt = 0; attempt < 4; ++attempt) {
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < repeats; ++i) queue();
      device.synchronize(stream.get());
      least =
          std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return least / repeats;
  };

  const ReadArguments read{static_cast<uint4*>(memory.get()), bytes / sizeof(uint4)};
  launcher.launch(fill_kernel, {blocks_of(read.count / probe_threads), probe_threads}, read);
  const double read_seconds = seconds_each([&] {
    launcher.launch(read_kernel, {blocks_of(read.count / probe_threads / 4), probe_threads}, read);
  });
  const double copy_seconds = seconds_each([&] {
    check(cudaMemcpyAsync(read.data + read.count / 2, read.data, bytes / 2, cudaMemcpyDeviceToDevice,
                          static_cast<cudaStream_t>(stream.get())),
          "copy");
  });
  const MultiplyArguments multiply{static_cast<float*>(memory.get()), 500};
  const double multiply_seconds = seconds_each([&] {
    launcher.launch(multiply_kernel, {blocks_of(gpu.multiprocessors), probe_threads}, multiply);
  });
  const double operations =
      2.0 * 16 * 64 * 128 * multiply.rounds * (probe_threads / 32) * gpu.multiprocessors;
  return {bytes / read_seconds, operations / multiply_seconds, bytes / copy_seconds};
}

}  // namespace gatefuse::cuda
