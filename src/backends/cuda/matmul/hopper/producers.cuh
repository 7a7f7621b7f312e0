// The four warps that feed the Hopper tile kernel. No load that depends on another holds up a copy.
#pragma once

#include "backends/cuda/matmul/hopper/pipeline.cuh"
#include "backends/cuda/ptx/bulk_copy.cuh"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// One warp. It writes nothing, so it may start early. Copies beyond what the memory can serve would only
// queue up, and every load, store and instruction fetch of the multiprocessor would wait behind them.
template <class Format>
__device__ __forceinline__ void load_weights(const HopperArguments& all, const Pipeline& pipeline) {
  const HopperArguments::Plain& arguments = all.plain;
  const Boxes& boxes = arguments.boxes;
  if (threadIdx.x < boxes.panels) prefetch_map(all.maps[threadIdx.x]);
  if (!arguments.tiles.early) await_previous_kernel(nullptr);
  const uint64_t policy = boxes.read_once ? read_once_policy() : normal_policy();
  constexpr int span_bytes = Chunk<Format>::per_span * Chunk<Format>::bytes;
  const int stage_groups = 1 << group_bits_of<Format>(boxes);
  const int stages = (HopperTile::groups >> group_bits_of<Format>(boxes)) * arguments.tiles.weight_stages;
  const int stage_bytes = stage_groups * HopperTile::group_rows * Chunk<Format>::pitch;
  Ring ring = pipeline.weights<Format>(0, 1);
  Ring oldest = ring;
  int under_way = 0;
  WorkList list(arguments);
  Work next = list.next();
  while (__shfl_sync(all_lanes, next.tile.count, 0) != 0) {
    const int expert = __shfl_sync(all_lanes, next.tile.expert, 0);
    const int first_group = __shfl_sync(all_lanes, next.first_group, 0);
    const int groups = __shfl_sync(all_lanes, next.groups, 0);
    const Spans spans = Spans::of(arguments, __shfl_sync(all_lanes, next.part, 0));
    next = list.next();
#pragma unroll 1
    for (int offset = spans.first * span_bytes; offset < spans.end * span_bytes;
         offset += Chunk<Format>::bytes) {
#pragma unroll 1
      for (int group = 0; group < HopperTile::groups; group += stage_groups, ring.advance()) {
        ring.await_empty();
        const int most = group < groups ? boxes.stages_under_way * (groups <= 2 ? 2 : 1) : INT_MAX;
        for (; under_way >= min(most, stages); --under_way, oldest.advance()) oldest.await_full();
        ++under_way;
        if (elect_one()) {
          arrive_and_expect(ring.full(), group < groups ? stage_bytes : 0);
          uint32_t to = ring.stage();
#pragma unroll
          for (int panel = 0; panel < 2; ++panel) {
            if (group >= groups || panel >= boxes.panels) break;
            uint32_t start = offset;
#pragma unroll 1
            for (int box = Chunk<Format>::aligned ? 1 : 1 << boxes.period_bits; box > 0;
                 --box, to += boxes.bytes, start += boxes.row_bytes) {
              copy_box(to, all.maps[panel],
                       int3{static_cast<int>(start / 16 * 8), (first_group + group) * boxes.rows, expert},
                       ring.full(), policy);
            }
          }
        }
        __syncwarp();
      }
    }
  }
}

// One warp, which looks up each token's input and output.
__device__ __forceinline__ void plan_work(const HopperArguments::Plain& arguments, const Pipeline& pipeline) {
  const int lane = threadIdx.x % 32;
  if (!arguments.tiles.early) await_previous_kernel(nullptr);
  Ring ring = pipeline.notes();
  WorkList list(arguments);
  Work work = list.next();

  for (bool more = true; more; ring.advance()) {
    constexpr int passes = HopperTile::most_tokens / 32;
    Slot slots[passes];
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) slots[pass] = list.schedule.slot(work.tile, 32 * pass + lane);
    ring.await_empty();
    auto& notes = shared_object<WorkNotes>(ring.stage());
    if (lane == 0) notes.work = work;
    more = work.tile.count != 0;
    const int part_offset = work.part * arguments.part_bytes;
    work = list.next();
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      notes.sources[32 * pass + lane] = list.schedule.activation_row(slots[pass]);
      notes.tokens.offsets[32 * pass + lane] = list.schedule.output_offset(slots[pass]) + part_offset;
    }
    arrive(ring.full());
  }
}

// Thread (r, p) = (thread / 4, thread % 4) copies pieces p and p + 4 of every 16th row from r on. These warps
// get few turns beside the others, so their addresses stay in registers, and move on only once a span.
template <int quarters>
__device__ __forceinline__ void gather_tile(const Activations& x, Ring& ring, const uint32_t* sources,
                                            int count, Spans spans) {
  constexpr int passes = HopperTile::most_tokens / 16 / quarters;
  constexpr int octet_bytes = 8 * quarters * quarter_bytes;
  const int row = threadIdx.x % gather_threads / 4;
  const int piece = threadIdx.x % 4;
  const uint4* from[passes];
#pragma unroll
  for (int pass = 0; pass < passes; ++pass)
    from[pass] = reinterpret_cast<const uint4*>(x.values + int64_t{sources[row + 16 * pass]} * x.row_values) +
                 32 * spans.first + piece;
  const uint32_t place = row / 8 * octet_bytes + row % 8 * quarter_bytes + (piece ^ row % 8) * 16;
  const int left = count - row;
#pragma unroll 1
  for (int more = spans.end - spans.first; more > 0; --more) {
#pragma unroll
    for (int first = 0; first < 4; first += quarters) {
      const uint32_t to = ring.stage() + place;
      ring.await_empty();
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) {
        if (16 * pass >= left) continue;
#pragma unroll
        for (int i = 0; i < 2 * quarters; ++i)
          copy_16_async((to ^ i % 2 * 64) + 2 * pass * octet_bytes + i / 2 * 8 * quarter_bytes,
                        from[pass] + 8 * first + 4 * i);
      }
      arrive_after_copies(ring.full());
      ring.advance();
    }
#pragma unroll
    for (const uint4*& next : from) next += 32;
  }
}

// Two warps.
__device__ __forceinline__ void gather_activations(const HopperArguments::Plain& arguments,
                                                   const Pipeline& pipeline) {
  await_previous_kernel(nullptr);
  Ring ring = pipeline.activations();
  for (Ring notes = pipeline.notes();; notes.release()) {
    notes.await_full();
    auto& work = shared_object<WorkNotes>(notes.stage());
    const int count = work.work.tile.count;
    if (count == 0) break;
#pragma unroll 1
    for (int token = threadIdx.x % gather_threads; token < count; token += gather_threads) {
      copy_4_async(shared_address(work.tokens.scales + token),
                   arguments.tiles.x.scales + work.sources[token]);
    }
    const uint32_t* sources = work.sources;
    const int quarters = stage_quarters(count, HopperTile::most_tokens);
    const Spans spans = Spans::of(arguments, work.work.part);
    if (quarters == 4) {
      gather_tile<4>(arguments.tiles.x, ring, sources, count, spans);
    } else if (quarters == 2) {
      gather_tile<2>(arguments.tiles.x, ring, sources, count, spans);
    } else {
      gather_tile<1>(arguments.tiles.x, ring, sources, count, spans);
    }
  }
  commit_copies();
  await_copies<0>();
}

#endif

}  // namespace gatefuse::cuda
