// The warps that bring a stream block's weights into shared memory where there is no copy engine.
#pragma once

#include "backends/cuda/matmul/ring.cuh"
#include "backends/cuda/matmul/stream/items.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/guarded_copy.cuh"

namespace gatefuse::cuda {

// Of one side of a band: a run of bytes, or one for each row. The side's copiers share each run if there is
// just one, and otherwise take the runs in turn. A run keeps its offset from a multiple of 16.
struct PanelRuns {
  const char* from;
  int64_t stride;
  int pitch;
  int count;
  int bytes;  // of each

  // Calls visit(is_needed, offset in the panel, address) for every `step` bytes.
  template <int step, class Visit>
  __device__ __forceinline__ void for_each(int copier, int copiers, Visit visit) const {
    constexpr int batch = 64 / step + 1;
    const int lane = threadIdx.x % 32;
    const int start = step * (count == 1 ? 32 * copier + lane : lane);
    const int pass_bytes = step * 32 * (count == 1 ? copiers : 1);
#pragma unroll 1
    for (int run = count == 1 ? 0 : copier; run < count; run += copiers) {
      const char* first = from + run * stride;
      const int shift = static_cast<int>(reinterpret_cast<uintptr_t>(first) % 16);
#pragma unroll 1
      for (int offset = start; offset < shift + bytes; offset += batch * pass_bytes) {
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          const int own = offset + i * pass_bytes;
          visit(own < shift + bytes, run * pitch + own, first - shift + own);
        }
      }
    }
  }
};

// Every lane arrives at a stage's barrier. If the ring has room for only one band, the next waits in L2.
__device__ __forceinline__ void copy_bands_in_pieces(const StreamArguments& arguments, StreamMemory& memory,
                                                     const StreamItems& items, Ring ring, int copier) {
  const Staging& staging = arguments.staging;
  const int side = copier % 2;
  const Side& rows = arguments.weights.sides[side];
  const int skipped = first_span(arguments) * arguments.span_bytes;
  const int row_bytes = min(static_cast<int>(arguments.weights.row_bytes) - skipped,
                            arguments.part_spans * arguments.span_bytes);
  uint32_t item = items.begin;
#pragma unroll 1
  for (uint32_t tile = 0, first_item = 0; item < items.end; ++tile, first_item += arguments.bands) {
    const char* start = arguments.weights.start(side, items.expert(tile)) + skipped;
#pragma unroll 1
    for (const uint32_t end = min(items.end, first_item + arguments.bands); item < end;
         ++item, ring.advance()) {
      const int row = items.band(tile, item - first_item) * arguments.band_rows;
      const int count = min(rows.rows - row, arguments.teams * warp_pairs);
      const PanelRuns runs{start + row * rows.stride, rows.stride, staging.pitch,
                           staging.packed ? min(count, 1) : count,
                           staging.packed ? count * row_bytes : row_bytes};
      if (item - items.begin == arguments.first_stages) await_phase(shared_address(&memory.has_inputs), 0);
      if (arguments.stages == 1 && item != items.begin) {
        runs.for_each<64>(copier / 2, arguments.copiers / 2, [](bool is_needed, int, const char* from) {
          if (is_needed) prefetch_to_l2(from);
        });
      }
      ring.await_empty();
      const uint32_t panel = ring.stage() + side * staging.panel_bytes;
      runs.for_each<16>(copier / 2, arguments.copiers / 2, [&](bool is_needed, int offset, const char* from) {
        stream_16_async_if(is_needed, panel + offset, from);
      });
      arrive_after_copies(ring.full());
    }
  }
  commit_copies();
  await_copies<0>();
}

}  // namespace gatefuse::cuda
