// The matmul for a few tokens an expert, built for bandwidth, on Hopper's copy engine.
//
// An item is a strip of 16 whole rows times a tile of up to 8 tokens, and each block takes an equal run of
// the items, so it reads one long stretch of memory. A team of warps, one for each span, multiplies an item,
// with the activations in registers for as long as the tile lasts. Each team has its own ring of strips.
// Adding up an item's sums and storing them takes longer than its products, so the members do that for
// several at once.

#include "backends/cuda/matmul/decode_chunk.cuh"
#include "backends/cuda/matmul/stream/operands.cuh"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/bulk_copy.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "formats/formats.h"

namespace gatefuse::cuda {

namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A block's items, counted from the start of its first tile.
class StreamItems {
 public:
  __device__ __forceinline__ explicit StreamItems(const StreamArguments& arguments)
      : strips_(arguments.strips) {
    const SortedSlots& sorted = arguments.sorted;
    const uint32_t tiles =
        sorted.slots != nullptr ? __ldcg(sorted.tile_count) : divide_up(arguments.tokens, StreamTile::tokens);
    const uint32_t each = tiles * strips_ / gridDim.x;
    const uint32_t longer = tiles * strips_ - each * gridDim.x;
    const uint32_t first = blockIdx.x * each + min(blockIdx.x, longer);
    const uint32_t first_tile = first / strips_;
    begin = first - first_tile * strips_;
    end = begin + each + (blockIdx.x < longer ? 1 : 0);
    const int tile = first_tile + threadIdx.x % 32;
    int4 fields{tile * StreamTile::tokens, 0,
                min(arguments.tokens - tile * StreamTile::tokens, StreamTile::tokens)};
    if (sorted.slots != nullptr && tile < tiles)
      fields = __ldcg(reinterpret_cast<const int4*>(sorted.tiles) + tile);
    expert_ = fields.y;
    slots_ = fields.x * 16 + fields.z;
  }

  __device__ __forceinline__ uint32_t tile_of(uint32_t item) const { return item / strips_; }
  // A whole warp calls these.
  __device__ __forceinline__ int expert(uint32_t tile) const { return __shfl_sync(all_lanes, expert_, tile); }
  // Of token lane / 4, or a negative token.
  __device__ __forceinline__ Slot slot(const SortedSlots& sorted, uint32_t tile) const {
    const int slots = __shfl_sync(all_lanes, slots_, tile);
    const int g = threadIdx.x % 32 / 4;
    if (g >= slots % 16) return {-1, 0};
    if (sorted.slots == nullptr) return {slots / 16 + g, 0};
    return bit_cast<Slot>(__ldcg(reinterpret_cast<const int2*>(sorted.slots) + slots / 16 + g));
  }

  uint32_t begin;
  uint32_t end;

 private:
  uint32_t strips_;
  int expert_;  // of the lane's tile
  int slots_;   // 16 times its first one, and their count
};

// By one warp. A panel keeps its offset from a multiple of 16.
__device__ __forceinline__ void fetch_strip(const StreamArguments& arguments, const StreamItems& items,
                                            uint32_t item, uint32_t stage, uint32_t barrier) {
  if (item >= items.end) return;
  const uint32_t tile = items.tile_of(item);
  const int expert = items.expert(tile);
  const int first_row = (item - tile * arguments.strips) * arguments.strip_rows;
  if (!elect_one()) return;
  const uint64_t policy = arguments.read_once ? read_once_policy() : normal_policy();
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Side& rows = arguments.weights.sides[side];
    const char* from = rows.data + expert * rows.expert_stride + first_row * rows.stride;
    const int shift = reinterpret_cast<uintptr_t>(from) & 15;
    const int count = min(rows.rows - first_row, warp_pairs);
    const int bytes = count > 0 ? round_up(shift + count * static_cast<int>(rows.stride), 16) : 0;
    arrive_and_expect(barrier, bytes);
    if (bytes > 0) copy_bulk(stage + side * arguments.panel_bytes, from - shift, bytes, barrier, policy);
  }
}

// From the squares that the team's members left.
__device__ __forceinline__ void divide_by_rms(const StreamArguments& arguments, uint32_t squares,
                                              TileOperands& operands) {
  const int lane = threadIdx.x % 32;
  float sum = 0;
#pragma unroll
  for (int first = 0; first < StreamTile::most_warps; first += 4) {
    const int member = first + lane / 8;
    if (member < arguments.weights.spans)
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
                                                 int first_row, int span, const TileOperands& right) {
  const Weights& weights = arguments.weights;
  const auto row_bytes = static_cast<uint32_t>(weights.row_bytes);
  const auto address = [&](int side) {
    const uint32_t start =
        stage + side * arguments.panel_bytes + threadIdx.x % 32 / 4 * row_bytes + span * Chunk<Format>::bytes;
    if constexpr (Chunk<Format>::aligned) return start;
    return start + (static_cast<uint32_t>(reinterpret_cast<uintptr_t>(weights.sides[side].data)) +
                    first_row * row_bytes) %
                       16;
  };
  RowRanges<Format> ranges;
  float sums[2][4] = {};
  decode_chunk<4>(
      {address(0), address(1)}, weights.columns - span * span_values, ranges, [](float, float) {},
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
  for (int member = 0; member < arguments.weights.spans; ++member)
    total = add_scaled(
        total, bit_cast<float4>(read_shared_128(partials + member * StreamTile::sum_bytes + 16 * lane)),
        1.0F);
  float sums[4] = {total.x, total.y, total.z, total.w};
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
  const int members = arguments.weights.spans;
  const int member = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  const int team = __shfl_sync(all_lanes, threadIdx.y, 0);
  const auto synchronize_team = [&] { synchronize_some(1 + team, blockDim.x); };
  const uint32_t memory = shared_address(dynamic_memory);
  const uint32_t barriers = memory + 8 * team * StreamTile::stages;
  const uint32_t squares = memory + StreamTile::barrier_bytes + 4 * StreamTile::tokens * members * team;
  const uint32_t set_bytes = members * StreamTile::sum_bytes;
  const uint32_t all_sets_bytes = (arguments.batch + 1) * set_bytes;
  const uint32_t stage_bytes = 2 * arguments.panel_bytes;
  const uint32_t sets =
      memory + StreamTile::fixed_bytes + team * (all_sets_bytes + StreamTile::stages * stage_bytes);
  const uint32_t ring = sets + all_sets_bytes;
  touch_arguments(arguments);
  if (threadIdx.x < StreamTile::stages) initialize_barrier(barriers + 8 * threadIdx.x, 2);
  if (member == 0) publish_barriers();
  synchronize_team();

  uint64_t* own_clock = team == 0 ? clock : nullptr;
  if (!arguments.early) await_previous_kernel(own_clock);
  const StreamItems items(arguments);
  uint32_t item = items.begin + team;
  if (member == 0) {
#pragma unroll 1
    for (int stage = 0; stage < StreamTile::stages; ++stage) {
      fetch_strip(arguments, items, item + stage * arguments.teams, ring + stage * stage_bytes,
                  barriers + 8 * stage);
      __syncwarp();
    }
  }
  if (arguments.norm_weight.data != nullptr && member * span_values + 8 * lane < arguments.x.columns)
    prefetch_to_l2(arguments.norm_weight.data + 4 * (member * span_values + 8 * lane));
  uint32_t tile = items.tile_of(item);
  Slot slot = item < items.end ? items.slot(arguments.sorted, tile) : Slot{};
  if (arguments.early) await_previous_kernel(own_clock);

  int stage = 0;
  uint32_t parity = 0;
  uint32_t set = 0;
#pragma unroll 1
  while (item < items.end) {
    TileOperands operands;
    const float own_squares = operands.load(
        arguments, slot.token >= 0 ? arguments.x.row(slot.token, slot.choice) : nullptr, member);
    if (arguments.norm_weight.data != nullptr) {
      if (lane % 4 == 0)
        write_shared_32(squares + 4 * StreamTile::tokens * member + lane, __float_as_uint(own_squares));
      synchronize_team();
      divide_by_rms(arguments, fresh(squares), operands);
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
      if (member == members - 1) {
        fetch_strip(arguments, items, item + StreamTile::stages * arguments.teams, weights,
                    barriers + 8 * stage);
        __syncwarp();
      }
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
    if (item < items.end) slot = items.slot(arguments.sorted, tile);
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
