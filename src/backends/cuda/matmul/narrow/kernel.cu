// The narrow kernel: dense matmuls of one input with up to 64 tokens, on Hopper. Every multiprocessor
// gets an equal share of the weights, wherever that cuts the rows. Two warps copy,
// and each warpgroup decodes 64 rows and multiplies them by wgmma.

#include "backends/cuda/matmul/decode_chunk.cuh"
#include "backends/cuda/matmul/hopper/lane_rows.cuh"
#include "backends/cuda/matmul/narrow/arguments.h"
#include "backends/cuda/matmul/narrow/products.cuh"
#include "backends/cuda/matmul/ring.cuh"
#include "backends/cuda/matmul/stream/integer_rows.cuh"
#include "backends/cuda/ptx/bulk_copy.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "formats/q4_0.h"
#include "formats/q8_0.h"

namespace gatefuse::cuda {

namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int groups = NarrowTile::groups;

template <int tokens>
class NarrowBlock {
 public:
  __device__ __forceinline__ NarrowBlock(const NarrowArguments::Plain& arguments, int index, uint32_t memory)
      : arguments_(arguments),
        matrix_(arguments.matrices[index]),
        memory_(memory),
        block_(blockIdx.x - matrix_.share.first_block),
        first_unit_(matrix_.share.first_unit(block_)),
        units_(matrix_.share.first_unit(block_ + 1) - first_unit_) {}

  __device__ __forceinline__ void initialize(int thread) const {
    if (thread < NarrowTile::most_stages) activations().initialize(thread, 1, 4 * groups);
    if (thread < NarrowTile::most_weight_stages) weights(0, 1).initialize(thread, 1, 4);
  }

  // By one thread, as is the next. The weights are older than the kernel before, so this does not wait.
  __device__ __forceinline__ void load_weights(const CUtensorMap& map) const {
    const Boxes& boxes = matrix_.boxes;
    const uint64_t policy = read_once_policy();
    Ring ring = weights(0, 1);
    Ring oldest = ring;
    int room = boxes.stages_under_way;
    for_each_run([&](int panel, int first_span, int end_span) {
#pragma unroll 1
      for (int span = first_span; span < end_span; ++span) {
#pragma unroll 1
        for (int group = 0; group < groups; ++group, ring.advance()) {
          if (--room < 0) {
            oldest.await_full();
            oldest.advance();
          }
          ring.await_empty();
          arrive_and_expect(ring.full(), HopperTile::group_rows * matrix_.pitch);
          uint32_t to = ring.stage();
          uint32_t start = span * matrix_.span_bytes;
#pragma unroll 1
          for (int box = 1 << boxes.period_bits; box > 0;
               --box, to += boxes.bytes, start += boxes.row_bytes) {
            copy_box(to, map,
                     int3{static_cast<int>(start / 16 * 8), (panel * groups + group) * boxes.rows, 0},
                     ring.full(), policy);
          }
        }
      }
    });
  }

  __device__ __forceinline__ void load_tokens() const {
    constexpr int bytes = RoundedSpans::span_bytes(tokens);
    const uint64_t policy = normal_policy();
    Ring ring = activations();
    for_each_run([&](int /*panel*/, int first_span, int end_span) {
#pragma unroll 1
      for (int span = first_span; span < end_span; ++span, ring.advance()) {
        ring.await_empty();
        arrive_and_expect(ring.full(), bytes);
        copy_bulk(ring.stage(), arguments_.x.data + int64_t{span} * bytes, bytes, ring.full(), policy);
      }
    });
  }

  __device__ __forceinline__ void multiply(int group) const {
    switch (matrix_.format) {
      case Type::q4_k:
        return multiply<formats::Q4_K>(group);
      case Type::q5_k:
        return multiply<formats::Q5_K>(group);
      case Type::q6_k:
        return multiply<formats::Q6_K>(group);
      case Type::q4_0:
        return multiply<formats::Q4_0>(group);
      default:
        return multiply<formats::Q8_0>(group);
    }
  }

 private:
  template <class Format>
  __device__ __forceinline__ void multiply(int group) const {
    const LaneRows<Format> rows(matrix_.boxes, false);
    Ring weights = this->weights(group, groups);
    Ring activations = this->activations();
    for_each_run([&](int panel, int span, int end_span) {
      float totals[tokens / 2] = {};
#pragma unroll 1
      do {
        weights.await_full();
        const uint2 addresses = rows.addresses(weights.stage(), span);
        float sums[tokens / 2];
        const auto multiply_steps = [&](int step, uint32_t(&left)[8]) {
          settle(left);
          if (step == 0) activations.await_full();
          start_two_steps<tokens>(sums, left, activations.stage(), step);
          if (step == 14) weights.release();  // see start_products
        };
        if constexpr (Format::block_values == span_values && tokens <= 32) {
          multiply_codes<Format>(addresses, sums, activations, multiply_steps);
        } else {
          RowRanges<Format> unused;
          decode_chunk<2>(
              addresses, arguments_.columns - span * span_values, unused, [](float, float) {},
              multiply_steps);
          await_products<tokens>(sums);
        }
        add_span(totals, sums, activations);
      } while (++span < end_span);
      rows.template restore_order<tokens>(totals);
      store(totals, panel, group * HopperTile::group_rows + 2 * rows.pair(false));
    });
  }

  // Where a block is a whole span, its scale and its minimum can be left out of the operands. With
  // more than 32 tokens, applying them to the sums would cost as much as it saves.
  template <class Format, class Multiply>
  __device__ __forceinline__ static void multiply_codes(uint2 addresses, float* sums, const Ring& activations,
                                                        Multiply multiply_steps) {
    const int j = threadIdx.x % 4;
    IntegerRow<Format> rows[2] = {{fresh(addresses.x), j}, {fresh(addresses.y), j}};
#pragma unroll
    for (int step = 0; step < 16; step += 2) {
      uint32_t left[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (step % 4 == 0 && i < 2) rows[i].begin(step / 4);
        left[i] = rows[i % 2].operand(step / 4, step % 4 * 2 + i / 2);
      }
      multiply_steps(step, left);
    }
    float minimums[tokens / 2];
    if constexpr (Format::has_minimum) {
      uint32_t left[4] = {rows[0].minimum_multipliers(0), rows[1].minimum_multipliers(0),
                          rows[0].minimum_multipliers(1), rows[1].minimum_multipliers(1)};
      settle(left);
      start_means_product<tokens>(minimums, left, activations.stage() + RoundedSpans::means_offset(tokens));
      await_products<tokens>(minimums);
    }
    await_products<tokens>(sums);
#pragma unroll
    for (int i = 0; i < tokens / 2; ++i) {
      const float2 factors = rows[i / 2 % 2].factors();
      sums[i] *= factors.x * (1 / (subnormal_unit * multiplier_boost));
      if constexpr (Format::has_minimum)
        sums[i] = fmaf(minimums[i], factors.y * (-32 / subnormal_unit), sums[i]);
    }
  }

  // Each span of a token has its own scale.
  __device__ __forceinline__ static void add_span(float* totals, const float* sums, Ring& activations) {
    const uint32_t scales =
        fresh(activations.stage() + RoundedSpans::scales_offset(tokens) + threadIdx.x % 4 * 8);
#pragma unroll
    for (int i = 0; i < tokens / 2; ++i) {
      const uint2 two = read_shared_64(scales + i / 4 * 32);
      totals[i] = fmaf(sums[i], __uint_as_float(i % 2 == 0 ? two.x : two.y), totals[i]);
    }
    // The next bulk copy must not pass these reads.
#pragma unroll
    for (int i = 0; i < tokens / 2; i += 4) asm volatile("" : GATEFUSE_FOUR("+f", totals, i)::"memory");
    fence_for_wgmma();
    activations.release();
  }

  __device__ __forceinline__ uint32_t rings() const {
    return round_up(memory_ + NarrowTile::barrier_bytes, 1024);
  }
  __device__ __forceinline__ Ring activations() const {
    return {memory_, rings(), matrix_.activation_stages, RoundedSpans::stage_bytes(tokens)};
  }
  // Every `step`th stage from `first` on. The warpgroups take turns.
  __device__ __forceinline__ Ring weights(int first, int step) const {
    const int bytes = HopperTile::group_rows * matrix_.pitch;
    return {memory_ + 16 * (NarrowTile::most_stages + first),
            rings() + matrix_.activation_stages * RoundedSpans::stage_bytes(tokens) + first * bytes,
            groups * matrix_.weight_stages, bytes, step};
  }

  // Calls body(panel, first span, end span) for each panel that the block's units touch.
  template <class Body>
  __device__ __forceinline__ void for_each_run(Body body) const {
    // The compiler keeps these in uniform registers only if it knows that all lanes agree.
    const auto uniform = [](uint32_t value) {
      return __shfl_sync(__activemask(), static_cast<int>(value), __ffs(__activemask()) - 1);
    };
    int panel = uniform(first_unit_ / arguments_.spans);
    int span = uniform(first_unit_ % arguments_.spans);
#pragma unroll 1
    for (int left = uniform(units_); left > 0; ++panel, span = 0) {
      const int count = min(left, arguments_.spans - span);
      body(panel, span, span + count);
      left -= count;
    }
  }

  // Total 4o + 2s + t is that of row `row + s`, for token 8o + 2j + t.
  __device__ __forceinline__ void store(const float* totals, int panel, int row) const {
    constexpr int panel_rows = NarrowTile::panel_rows;
    const int own = threadIdx.x % 4 * 2;
    float* to = matrix_.share.sums + (int64_t{block_ + panel} * arguments_.tokens + own) * panel_rows + row;
#pragma unroll
    for (int i = 0; i < tokens / 4; ++i) {
      const int token = i / 2 * 8 + i % 2;
      const float* pair = totals + i / 2 * 4 + i % 2;
      if (own + token < arguments_.tokens)
        __stcg(reinterpret_cast<float2*>(to + token * panel_rows), float2{pair[0], pair[2]});
    }
  }

  const NarrowArguments::Plain& arguments_;
  const NarrowArguments::Matrix& matrix_;
  uint32_t memory_;
  uint32_t block_;  // among those of its matrix
  uint32_t first_unit_;
  uint32_t units_;
};

#endif

// The bound is on more threads than there are, which leaves registers for the launches around this one.
template <int tokens>
__global__ __launch_bounds__(tokens == 16   ? 768
                             : tokens == 32 ? 640
                                            : 512,
                             1) void narrow_matmul_kernel(const __grid_constant__ NarrowArguments arguments,
                                                          uint64_t* clock) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(16) float dynamic_memory[];
  const NarrowArguments::Plain& plain = arguments.plain;
  int index = -1;
#pragma unroll
  for (const auto& matrix : plain.matrices) index += matrix.share.first_block <= blockIdx.x ? 1 : 0;
  const NarrowBlock<tokens> block(plain, index, shared_address(dynamic_memory));
  const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  if (warp == 0) {
    block.initialize(threadIdx.x);
    publish_barriers();
  } else if (warp == 1 && elect_one()) {
    prefetch_map(arguments.maps[index]);
  }
  touch_arguments(plain);
  __syncthreads();

  if (warp == 4 * groups) {
    if (elect_one()) block.load_weights(arguments.maps[index]);
  } else if (warp > 4 * groups) {
    await_previous_kernel(clock, NarrowTile::threads - 32);
    if (elect_one()) block.load_tokens();
  } else {
    // These write only once they have got activations, and so after the kernel before has ended.
    block.multiply(warp / 4);
  }
#endif
}

}  // namespace

NarrowKernel narrow_kernel(int width) {
  return width == 16   ? narrow_matmul_kernel<16>
         : width == 32 ? narrow_matmul_kernel<32>
                       : narrow_matmul_kernel<64>;
}

}  // namespace gatefuse::cuda
