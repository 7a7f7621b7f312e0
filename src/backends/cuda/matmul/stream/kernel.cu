// The matmul for a few tokens an expert, built for bandwidth, on Hopper's copy engine.
//
// An item is a strip of 16 whole rows times a tile of up to 8 tokens, and each block takes an equal run of
// the items, so it reads one long stretch of memory. A team of warps, one for each span, multiplies an item,
// with the activations in registers for as long as the tile lasts. Each team has its own ring of strips.
// Adding up an item's sums and storing them takes longer than its products, so the members do that for
// several at once. Rows that are too long for a team are cut into parts, which neighbouring blocks take.

#include "backends/cuda/matmul/decode_chunk.cuh"
#include "backends/cuda/matmul/stream/copier.cuh"
#include "backends/cuda/matmul/stream/operands.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "formats/formats.h"

namespace gatefuse::cuda {

namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// From the squares that the team's members left.
__device__ __forceinline__ void divide_by_rms(const StreamArguments& arguments, uint32_t squares,
                                              TileOperands& operands) {
  const int lane = threadIdx.x % 32;
  float sum = 0;
#pragma unroll
  for (int first = 0; first < StreamTile::most_warps; first += 4) {
    const int member = first + lane / 8;
    if (member < arguments.part_spans)
      sum += __uint_as_float(read_shared_32(squares + 4 * (StreamTile::tokens * member + lane % 8)));
  }
  sum += __shfl_xor_sync(all_lanes, sum, 8);
  sum += __shfl_xor_sync(all_lanes, sum, 16);
  const float factor = rsqrtf(sum / arguments.x.columns + arguments.eps);
  operands.scales.x *= __shfl_sync(all_lanes, factor, lane % 4 * 2);
  operands.scales.y *= __shfl_sync(all_lanes, factor, lane % 4 * 2 + 1);
}

// The sums of side 0 with tokens 2j and 2j + 1, and then those of side 1.
template <class Format>
__device__ __forceinline__ float4 multiply_strip(const StreamArguments& arguments, uint32_t stage,
                                                 int first_row, int member, const TileOperands& right) {
  const Weights& weights = arguments.weights;
  const Staging& staging = arguments.staging;
  const int values = weights.columns - (first_span(arguments) + member) * span_values;
  if (values <= 0) return {};
  const int g = threadIdx.x % 32 / 4;
  const auto address = [&](int side) {
    const uint32_t start =
        stage + side * staging.panel_bytes + g * staging.pitch + member * Chunk<Format>::bytes;
    if constexpr (Chunk<Format>::aligned) return start;
    return start +
           (static_cast<uint32_t>(reinterpret_cast<uintptr_t>(weights.sides[side].data)) +
            (first_row + (staging.packed ? 0 : g)) * static_cast<uint32_t>(weights.sides[side].stride) +
            first_span(arguments) * Chunk<Format>::bytes) %
               16;
  };
  RowRanges<Format> ranges;
  float sums[2][4] = {};
  decode_chunk<4>(
      {address(0), address(1)}, values, ranges, [](float, float) {},
      [&](int first_step, const uint32_t(&left)[16]) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          multiply_f16(sums[i % 2], left + 4 * i, right.words[2 * (first_step + i)],
                       right.words[2 * (first_step + i) + 1]);
      });
  const auto restored = [&](int i) {
    return (sums[0][i] + sums[1][i]) * ranges.inverse(i / 2) * (i % 2 == 0 ? right.scales.x : right.scales.y);
  };
  return {restored(0), restored(1), restored(2), restored(3)};
}

// By one warp, from the sums that the team's members left.
__device__ __forceinline__ void finish_strip(const StreamArguments& arguments, uint32_t partials, int expert,
                                             int first_row, Slot own_slot) {
  const Epilogue& epilogue = arguments.epilogue;
  const View& out = epilogue.out;
  const int lane = threadIdx.x % 32;
  const int rows[2] = {first_row + lane / 4, first_row + lane / 4 + (epilogue.gated ? 0 : warp_pairs)};
  Slot slots[2];
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const int holder = lane % 4 * 8 + 4 * t;
    slots[t] = {__shfl_sync(all_lanes, own_slot.token, holder),
                __shfl_sync(all_lanes, own_slot.choice, holder)};
  }
  const auto exists = [&](int i) { return rows[i / 2] < out.columns && slots[i % 2].token >= 0; };
  float residuals[4] = {};
  if (const View& residual = arguments.residual; residual.data != nullptr) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (exists(i)) residuals[i] = load(residual.row(slots[i % 2].token), residual.type, rows[i / 2]);
    }
  }
  float4 total{};
#pragma unroll 4
  for (int member = 0; member < arguments.part_spans; ++member)
    total = add_scaled(
        total, bit_cast<float4>(read_shared_128(partials + member * StreamTile::sum_bytes + 16 * lane)),
        1.0F);
  float sums[4] = {total.x, total.y, total.z, total.w};
  if (gridDim.x > 1) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t place = epilogue.gated ? 2 * blockIdx.x + i / 2 : blockIdx.x;
      if (exists(i))
        reinterpret_cast<float*>(out.row(
            slots[i % 2].token, slots[i % 2].choice))[place * arguments.part_columns + rows[i / 2]] = sums[i];
    }
    return;
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const View& bias = epilogue.biases[side];
    if (bias.data == nullptr || rows[side] >= out.columns) continue;
    const float value = load(bias.row(expert), bias.type, rows[side]);
    sums[2 * side] += value;
    sums[2 * side + 1] += value;
  }
  if (epilogue.gated) {
    with_activation(epilogue.activation, [&](auto activate) {
      sums[0] = activate(sums[0], sums[2]);
      sums[1] = activate(sums[1], sums[3]);
    });
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i == 2 && epilogue.gated) break;
    if (exists(i))
      store(out.row(slots[i % 2].token, slots[i % 2].choice), out.type, rows[i / 2],
            fmaf(sums[i], arguments.scale, residuals[i]));
  }
}

#endif

template <class Format>
__global__ __launch_bounds__(32 * StreamTile::most_warps,
                             1) void stream_kernel(const __grid_constant__ StreamArguments arguments,
                                                   uint64_t* clock) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(16) float dynamic_memory[];
  const int lane = threadIdx.x % 32;
  auto& memory = *reinterpret_cast<StreamMemory*>(dynamic_memory);
  const int members = arguments.part_spans;
  const int member = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  const int team = __shfl_sync(all_lanes, threadIdx.y, 0);
  const int span = first_span(arguments) + member;
  const auto synchronize_team = [&] { synchronize_some(1 + team, blockDim.x); };
  const uint32_t barriers = shared_address(memory.landed[team]);
  const uint32_t squares = shared_address(memory.squares[members * team]);
  const uint32_t set_bytes = members * StreamTile::sum_bytes;
  const uint32_t all_sets_bytes = (arguments.batch + 1) * set_bytes;
  const uint32_t stage_bytes = 2 * arguments.staging.panel_bytes;
  const uint32_t sets = shared_address(&memory + 1) + arguments.sort_bytes +
                        team * (all_sets_bytes + StreamTile::stages * stage_bytes);
  const uint32_t ring = sets + all_sets_bytes;
  touch_arguments(arguments);
  if (threadIdx.x < StreamTile::stages)
    initialize_barrier(barriers + 8 * threadIdx.x, 2 * StripCopier<Format>::runs(arguments));
  if (member == 0) publish_barriers();
  StreamItems items(arguments, memory);
  __syncthreads();

  uint64_t* own_clock = team == 0 ? clock : nullptr;
  if (!arguments.early) await_previous_kernel(own_clock);
  items.find();
  uint32_t item = items.begin + team;
  StripCopier<Format> copier(arguments, items, item, member);
#pragma unroll 1
  for (int stage = 0; stage < StreamTile::stages; ++stage)
    copier.copy_next(ring + stage * stage_bytes, barriers + 8 * stage);
  const bool is_prepared = arguments.prepared.values != nullptr;
  if (arguments.norm_weight.data != nullptr && span * span_values + 8 * lane < arguments.x.columns)
    prefetch_to_l2(arguments.norm_weight.data + 4 * (span * span_values + 8 * lane));
  uint32_t tile = items.tile_of(item);
  Slot slot = item < items.end ? items.slot(tile) : Slot{};
  if (arguments.early) await_previous_kernel(own_clock);

  int stage = 0;
  uint32_t parity = 0;
  uint32_t set = 0;
#pragma unroll 1
  while (item < items.end) {
    TileOperands operands;
    if (is_prepared) {
      operands.load(arguments.prepared, span < arguments.weights.spans ? slot.token : -1, span);
    } else {
      const float own_squares = operands.load(
          arguments, slot.token >= 0 ? arguments.x.row(slot.token, slot.choice) : nullptr, span);
      if (arguments.norm_weight.data != nullptr && gridDim.x == 1) {
        if (lane % 4 == 0)
          write_shared_32(squares + 4 * StreamTile::tokens * member + lane, __float_as_uint(own_squares));
        synchronize_team();
        divide_by_rms(arguments, fresh(squares), operands);
      }
    }
    const uint32_t first_item = tile * arguments.strips;
    const uint32_t end = min(items.end, first_item + arguments.strips);
    int unfinished = 0;
    int own_row = 0;  // of the item that this member is to finish
    uint32_t own_set = 0;
#pragma unroll 1
    for (; item < end; item += arguments.teams) {
      const int first_row = (item - first_item) * arguments.strip_rows;
      const uint32_t weights = ring + stage * stage_bytes;
      await_phase(barriers + 8 * stage, parity);
      write_shared_128(
          sets + set + member * StreamTile::sum_bytes + 16 * lane,
          bit_cast<uint4>(multiply_strip<Format>(arguments, weights, first_row, member, operands)));
      synchronize_team();
      copier.copy_next(weights, barriers + 8 * stage);
      if (member == unfinished++) {
        own_row = first_row;
        own_set = set;
      }
      if (unfinished == arguments.batch || item + arguments.teams >= end) {
        if (member < unfinished)
          finish_strip(arguments, fresh(sets + own_set), items.expert(tile), own_row, slot);
        unfinished = 0;
      }
      set = set + set_bytes == all_sets_bytes ? 0 : set + set_bytes;
      if (++stage == StreamTile::stages) {
        stage = 0;
        parity ^= 1;
      }
    }
    tile = items.tile_of(item);
    if (item < items.end) slot = items.slot(tile);
  }
#endif
}

}  // namespace

StreamKernel stream_kernel_of(Type format) {
  return formats::visit(format, [](auto known) -> StreamKernel {
    if constexpr (decltype(known)::quantized) return stream_kernel<decltype(known)>;
    return nullptr;
  });
}

}  // namespace gatefuse::cuda
