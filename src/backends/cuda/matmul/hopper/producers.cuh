// The four warps that feed the Hopper tile kernel. No load that depends on another holds up a copy.
#pragma once

#include "backends/cuda/matmul/hopper/pipeline.cuh"
#include "backends/cuda/ptx/bulk_copy.cuh"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// One warp, with eight lanes for each warpgroup's boxes. It writes nothing, so it may start early.
template <class Format>
__device__ __forceinline__ void load_weights(const HopperArguments& arguments, const Pipeline& pipeline) {
  const Boxes& boxes = arguments.boxes;
  const int group = threadIdx.x / 8;
  if (threadIdx.x < 2) prefetch_map(arguments.maps[threadIdx.x]);
  if (!arguments.tiles.early) await_previous_kernel(nullptr);
  const uint64_t policy = cache_policy(boxes.read_once);
  const int box_rows = HopperTile::group_rows / boxes.count;
  const int end = arguments.tiles.weights.spans * Chunk<Format>::per_span * Chunk<Format>::bytes;
  Ring ring = pipeline.weights(group);
  WorkList list(arguments);
  for (Work next = list.next(); next.tile.count != 0;) {
    const bool takes_part = group < next.groups;
    const int row = (next.first_group + group) * box_rows;
    const int expert = next.tile.expert;
    next = list.next();
#pragma unroll 1
    for (int offset = 0; offset < end; offset += Chunk<Format>::bytes) {
      if (takes_part) {
        ring.await_empty();
        if (threadIdx.x % 8 == 0) arrive_and_expect(ring.full(), boxes.count * boxes.bytes);
      }
      __syncwarp();
      if (!takes_part) continue;
#pragma unroll 1
      for (int box = threadIdx.x % 8; box < boxes.count; box += 8) {
        const int start = (box & ((1 << boxes.period_bits) - 1)) * boxes.row_bytes + offset;
        copy_box(ring.stage() + box * boxes.stride, arguments.maps[box >> boxes.period_bits],
                 int3{start / 16 * 8, row, expert}, ring.full(), policy);
      }
      ring.advance();
    }
  }
}

// One warp, which looks up each token's input, scale and output.
__device__ __forceinline__ void plan_work(const HopperArguments& arguments, const Pipeline& pipeline) {
  const int lane = threadIdx.x % 32;
  if (!arguments.tiles.early) await_previous_kernel(nullptr);
  Ring ring = pipeline.notes();
  WorkList list(arguments);
  Work work = list.next();
  if (arguments.tiles.early) await_previous_kernel(nullptr);
  for (bool more = true; more; ring.advance()) {
    constexpr int passes = HopperTile::most_tokens / 32;
    Slot slots[passes];
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) slots[pass] = list.schedule.slot(work.tile, 32 * pass + lane);
    ring.await_empty();
    auto& notes = shared_object<WorkNotes>(ring.stage());
    if (lane == 0) notes.work = work;
    more = work.tile.count != 0;
    work = list.next();
    float scales[passes];
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const int source = list.schedule.activation_row(slots[pass]);
      scales[pass] = arguments.tiles.x.scales[source];
      notes.sources[32 * pass + lane % 8 * 4 + lane / 8] = source;
      notes.tokens.offsets[32 * pass + lane] = list.schedule.output_offset(slots[pass]);
    }
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) notes.tokens.scales[32 * pass + lane] = scales[pass];
    arrive(ring.full());
  }
}

// Thread (r, p) = (thread / 8, thread % 8) copies piece p of row r of every octet.
template <int quarters>
__device__ __forceinline__ void gather_tile(const Activations& x, Ring& ring, uint32_t sources, int count) {
  const int row = threadIdx.x % gather_threads / 8;
  const int piece = threadIdx.x % 8;
  const uint32_t row_bytes = 2 * x.row_values;
  const char* from = reinterpret_cast<const char*>(x.values) + piece * 16;
#pragma unroll 1
  for (int stages = row_bytes / (quarters * quarter_bytes); stages > 0; --stages) {
    ring.await_empty();
    const uint32_t to = ring.stage() + row * quarter_bytes + (piece ^ row) * 16;
#pragma unroll
    for (int pass = 0; pass < 4 / quarters; ++pass) {
      const uint4 four = read_shared_128(fresh(sources) + 128 * pass + 16 * row);
      const uint32_t rows[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int octet = 4 * pass + i;
        if (8 * octet + row >= count) continue;
#pragma unroll
        for (int quarter = 0; quarter < quarters; ++quarter) {
          copy_16_async(to + (octet * quarters + quarter) * 8 * quarter_bytes,
                        from + uint64_t{rows[i]} * row_bytes + quarter * quarter_bytes);
        }
      }
    }
    arrive_after_copies(ring.full());
    ring.advance();
    from += quarters * quarter_bytes;
  }
}

// Two warps.
__device__ __forceinline__ void gather_activations(const HopperArguments& arguments,
                                                   const Pipeline& pipeline) {
  await_previous_kernel(nullptr);
  Ring ring = pipeline.activations();
  for (Ring notes = pipeline.notes();; notes.release()) {
    notes.await_full();
    const int count = shared_object<WorkNotes>(notes.stage()).work.tile.count;
    if (count == 0) break;
    const uint32_t sources = notes.stage() + offsetof(WorkNotes, sources);
    const int quarters = stage_quarters(count, HopperTile::most_tokens);
    if (quarters == 4) {
      gather_tile<4>(arguments.tiles.x, ring, sources, count);
    } else if (quarters == 2) {
      gather_tile<2>(arguments.tiles.x, ring, sources, count);
    } else {
      gather_tile<1>(arguments.tiles.x, ring, sources, count);
    }
  }
  commit_copies();
  await_copies<0>();
}

#endif

}  // namespace gatefuse::cuda
