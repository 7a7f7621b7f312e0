// The warps that bring a stream block's weights into shared memory on Hopper's copy engine.
#pragma once

#include "backends/cuda/matmul/ring.cuh"
#include "backends/cuda/matmul/stream/items.cuh"
#include "backends/cuda/ptx/bulk_copy.cuh"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// One lane starts the copies, and they all end on one barrier. A run keeps its offset from a multiple of 16.
struct RunCopier {
  uint32_t barrier;
  uint64_t policy;
  uint32_t total = 0;  // of bytes

  // `count` runs that have one offset.
  template <int count>
  __device__ __forceinline__ void copy(uint32_t to, const char* from, int run_bytes, int pitch = 0,
                                       int stride = 0) {
    const auto shift = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(from)) % 16;
    const uint32_t bytes = (shift + run_bytes + 15) & ~15;
    from -= shift;
#pragma unroll
    for (int i = 0; i < count; ++i, from += stride, to += pitch) copy_bulk(to, from, bytes, barrier, policy);
    total += count * bytes;
  }

  // Up to 8 rows. Every other one has the same offset, unless their bytes are no multiple of 8.
  __device__ __forceinline__ void copy_rows(uint32_t to, const char* from, int rows, int row_bytes, int pitch,
                                            int stride) {
    if (rows >= warp_pairs && stride % 8 == 0) {
      copy<warp_pairs / 2>(to, from, row_bytes, 2 * pitch, 2 * stride);
      copy<warp_pairs / 2>(to + pitch, from + stride, row_bytes, 2 * pitch, 2 * stride);
      return;
    }
#pragma unroll 1
    for (int left = min(rows, warp_pairs); left > 0; --left, from += stride, to += pitch)
      copy<1>(to, from, row_bytes);
  }
};

// A panel is one run of bytes, or else one for each row. Each copier has one side, and shares its rows with
// every other copier.
__device__ __forceinline__ void copy_bands(const StreamArguments& arguments, StreamMemory& memory,
                                           const StreamItems& items, Ring ring, int copier) {
  const Staging& staging = arguments.staging;
  const int side = copier % 2;
  const Side& rows = arguments.weights.sides[side];
  const auto stride = static_cast<int>(rows.stride);
  const int skipped = first_span(arguments) * arguments.span_bytes;
  const int row_bytes = min(static_cast<int>(arguments.weights.row_bytes) - skipped,
                            arguments.part_spans * arguments.span_bytes);
  const int panel_rows = arguments.teams * warp_pairs;
  const uint64_t policy = arguments.read_once ? read_once_policy() : normal_policy();
  const View& bias = arguments.epilogue.biases[side];
  if (!elect_one()) return;
  uint32_t item = items.begin;
#pragma unroll 1
  for (uint32_t tile = 0, first_item = 0; item < items.end; ++tile, first_item += arguments.bands) {
    const int expert = items.expert(tile);
    const char* start = arguments.weights.start(side, expert) + skipped;
#pragma unroll 1
    for (const uint32_t end = min(items.end, first_item + arguments.bands); item < end;
         ++item, ring.advance()) {
      const int row = items.band(tile, item - first_item) * arguments.band_rows;
      const int count = min(rows.rows - row, panel_rows);
      const char* from = start + int64_t{row} * stride;
      const uint32_t to = ring.stage() + side * staging.panel_bytes;
      RunCopier runs{ring.full(), policy};
      if (item - items.begin == arguments.first_stages) await_phase(shared_address(&memory.has_inputs), 0);
      ring.await_empty();
      if (!staging.packed) {
#pragma unroll 1
        for (int first = copier / 2 * warp_pairs; first < count; first += arguments.copiers / 2 * warp_pairs)
          runs.copy_rows(to + first * staging.pitch, from + int64_t{first} * stride, count - first, row_bytes,
                         staging.pitch, stride);
      } else if (count > 0) {
        runs.copy<1>(to, from, count * row_bytes);
      }
      arrive_and_expect(ring.full(), runs.total);
      if (bias.data != nullptr) prefetch_to_l2(bias.row(expert) + row * (bias.type == Type::f32 ? 4 : 2));
    }
  }
}

#endif

}  // namespace gatefuse::cuda
