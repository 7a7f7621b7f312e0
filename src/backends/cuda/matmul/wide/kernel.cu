// The wide kernel: a dense matmul of hundreds of tokens or more on Hopper. Each decoded weight serves up to
// twice as many tokens as in the tile kernel, whose decoders and order of summing it shares, and the copy
// engine brings both operands. The blocks of a cluster take neighbouring rows, and each fetches a part of the
// tokens for all.

#include "backends/cuda/matmul/decode_chunk.cuh"
#include "backends/cuda/matmul/hopper/lane_rows.cuh"
#include "backends/cuda/matmul/ring.cuh"
#include "backends/cuda/matmul/wide/arguments.h"
#include "backends/cuda/matmul/wide/products.cuh"
#include "backends/cuda/ptx/bulk_copy.cuh"
#include "backends/cuda/ptx/cluster.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "formats/formats.h"

namespace gatefuse::cuda {

namespace {

[[maybe_unused]] constexpr int cluster_blocks = WideTile::cluster_blocks;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class Format, int tokens>
class WideBlock {
 public:
  __device__ __forceinline__ WideBlock(const WideArguments& arguments, uint32_t memory)
      : arguments_(arguments),
        activations_(memory, round_up(memory + WideTile::barrier_bytes, 1024),
                     arguments.tiles.activation_stages, stage_bytes),
        weights_(memory + 16 * WideTile::most_stages,
                 activations_.stage() + arguments.tiles.activation_stages * stage_bytes,
                 WideTile::weight_stages, WideTile::groups * group_bytes) {}

  __device__ __forceinline__ void initialize(int warp) const {
    constexpr int warps = 4 * WideTile::groups;
    if (warp < WideTile::most_stages) {
      activations_.initialize(warp, 1, warps * cluster_blocks);
    } else if (warp < WideTile::most_stages + WideTile::weight_stages) {
      weights_.initialize(warp - WideTile::most_stages, 1, warps);
    }
  }

  // By one thread, as is the next.
  __device__ __forceinline__ void load_weights() {
    const Boxes& boxes = arguments_.boxes;
    const uint64_t policy = normal_policy();
    for_each_item([&](int first_group, int /*first_token*/) {
#pragma unroll 1
      for (int span = 0; span < arguments_.tiles.weights.spans; ++span, weights_.advance()) {
        weights_.await_empty();
        arrive_and_expect(weights_.full(), WideTile::groups * group_bytes);
        uint32_t to = weights_.stage();
#pragma unroll 1
        for (int group = 0; group < WideTile::groups; ++group) {
          const int box_row = (first_group + group) * boxes.rows;
#pragma unroll 1
          for (int box = 0; box < boxes.panels << boxes.period_bits; ++box, to += boxes.bytes) {
            const int panel = box >> boxes.period_bits;
            const uint32_t start =
                span * Chunk<Format>::bytes + (box - (panel << boxes.period_bits)) * boxes.row_bytes;
            copy_box(to, arguments_.weights[panel], int3{static_cast<int>(start / 16 * 8), box_row, 0},
                     weights_.full(), policy);
          }
        }
      }
    });
  }

  __device__ __forceinline__ void load_tokens() {
    const int own = blockIdx.x % cluster_blocks * (tokens / cluster_blocks);
    for_each_item([&](int /*first_group*/, int first_token) {
#pragma unroll 1
      for (int quarter = 0; quarter < 4 * arguments_.tiles.weights.spans; ++quarter, activations_.advance()) {
        activations_.await_empty();
        arrive_and_expect(activations_.full(), stage_bytes);
        const uint32_t to = activations_.stage() + own * quarter_bytes;
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
            "cluster "
            "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
            "l"(&arguments_.tokens), "r"(64 * quarter), "r"(first_token + own), "r"(0),
            "r"(activations_.full()), "h"(static_cast<uint16_t>((1 << cluster_blocks) - 1))
            : "memory");
      }
    });
  }

  __device__ __forceinline__ void multiply() {
    const int group = __shfl_sync(all_lanes, threadIdx.x / 128 - 1, 0);
    const TileArguments& tiles = arguments_.tiles;
    const LaneRows<Format> rows(arguments_.boxes, tiles.epilogue.gated);
    for_each_item([&](int first_group, int first_token) {
      float scales[tokens / 32];  // a warp holds those of all tokens
#pragma unroll
      for (int i = 0; i < tokens / 32; ++i)
        scales[i] = __ldcg(tiles.x.scales + min(first_token + 32 * i + threadIdx.x % 32, tiles.tokens - 1));
      float sums[tokens / 2] = {};
      RowRanges<Format> unused;
      uint32_t last_barrier = 0;
      int span = 0;
#pragma unroll 1
      do {
        weights_.await_full();
        decode_chunk<4>(
            rows.addresses(weights_.stage() + group * group_bytes, span),
            tiles.weights.columns - span * span_values, unused, [](float, float) {},
            [&](int step, uint32_t(&left)[16]) {
              settle(left);
              activations_.await_full();
              start_quarter<tokens>(sums, left, activations_.stage());
              if (step == 12) weights_.release();  // see start_products
              // One quarter stays under way while the next is decoded.
              asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
              if (step != 0 || span != 0) release(last_barrier);
              last_barrier = activations_.full() + 8;
              activations_.advance();
            });
      } while (++span < tiles.weights.spans);
      await_products<tokens>(sums);
      release(last_barrier);
      const int pair = (first_group + group) * HopperTile::group_rows / 2 + rows.pair(tiles.epilogue.gated);
      if (tiles.epilogue.gated) {
        store_gated(sums, scales, pair, first_token);
      } else {
        rows.template restore_order<tokens>(sums);
        store(sums, scales, 2 * pair, first_token);
      }
    });
  }

 private:
  static constexpr int stage_bytes = tokens * quarter_bytes;
  static constexpr int group_bytes = HopperTile::group_rows * Chunk<Format>::pitch;

  template <class Body>
  __device__ __forceinline__ void for_each_item(Body body) const {
    constexpr uint32_t band = WideTile::band;
    const uint32_t row_blocks = arguments_.tiles.row_blocks;
    const uint32_t band_items = band * row_blocks;
#pragma unroll 1
    for (uint32_t item = blockIdx.x / cluster_blocks; item < row_blocks * arguments_.token_blocks;
         item += gridDim.x / cluster_blocks) {
      const uint32_t first = item / band_items * band;
      const uint32_t width = min(band, arguments_.token_blocks - first);
      const uint32_t within = item % band_items;
      body((within / width * cluster_blocks + blockIdx.x % cluster_blocks) * WideTile::groups,
           (first + within % width) * tokens);
    }
  }

  // Every block of the cluster writes to the stage, so each must hear that it is free.
  __device__ __forceinline__ static void release(uint32_t barrier) {
    asm volatile(
        "{\n.reg .pred wanted;\n.reg .b32 there;\nsetp.lt.u32 wanted, %1, %2;\n"
        "@wanted mapa.shared::cluster.u32 there, %0, %1;\n"
        "@wanted mbarrier.arrive.shared::cluster.b64 _, [there];\n}" ::"r"(barrier),
        "r"(threadIdx.x % 32), "n"(cluster_blocks)
        : "memory");
  }

  // Sum 4o + 2s + t is that of row `row + s`, for token 8o + 2j + t.
  __device__ __forceinline__ void store(const float* sums, const float* scales, int row,
                                        int first_token) const {
    const Epilogue& epilogue = arguments_.tiles.epilogue;
    const View& out = epilogue.out;
    const View& bias = epilogue.biases[0];
    const bool has_row = row < out.columns;
    const float2 biases = bias.data != nullptr && has_row
                              ? float2{load(bias.data, bias.type, row), load(bias.data, bias.type, row + 1)}
                              : float2{};
    const float factor = epilogue.scales.of(0, 0);
    const int own = threadIdx.x % 4 * 2;
    const int left = has_row ? arguments_.tiles.tokens - first_token - own : 0;
    const int64_t seven_rows = 7 * out.strides[0];
    const auto store_all = [&](int value_bytes, auto put) {
      char* to = out.row(first_token + own) + int64_t{row} * value_bytes;
#pragma unroll
      for (int i = 0; i < tokens / 4; ++i) {
        const int token = i / 2 * 8 + i % 2;
        const float scale = __shfl_sync(all_lanes, scales[token / 32], token % 32 + own);
        const float* pair = sums + i / 2 * 4 + i % 2;
        put(left - token, to, fmaf(pair[0] * factor, scale, biases.x),
            fmaf(pair[2] * factor, scale, biases.y));
        to += i % 2 == 0 ? out.strides[0] : seven_rows;
      }
    };
    // Predicates, since the compiler would branch around each store.
#define GATEFUSE_IF_POSITIVE "{\n.reg .pred wanted;\nsetp.gt.s32 wanted, %0, 0;\n@wanted "
    const auto put_word = [](int count, char* to, uint32_t word) {
      asm volatile(GATEFUSE_IF_POSITIVE "st.global.cg.b32 [%1], %2;\n}" ::"r"(count), "l"(to), "r"(word));
    };
    if (epilogue.adds) {
      store_all(4, [](int count, char* to, float first, float second) {
        asm volatile(GATEFUSE_IF_POSITIVE "red.global.add.v2.f32 [%1], {%2, %3};\n}" ::"r"(count), "l"(to),
                     "f"(first), "f"(second));
      });
    } else if (out.type == Type::f32) {
      store_all(4, [](int count, char* to, float first, float second) {
        asm volatile(GATEFUSE_IF_POSITIVE "st.global.cg.v2.f32 [%1], {%2, %3};\n}" ::"r"(count), "l"(to),
                     "f"(first), "f"(second));
      });
    } else if (out.type == Type::f16) {
      store_all(2, [&](int count, char* to, float first, float second) {
        put_word(count, to, pack_halves(first, second));
      });
    } else {
      store_all(2, [&](int count, char* to, float first, float second) {
        put_word(count, to, pack_bfloats(first, second));
      });
    }
  }

  // The same for the gate and the up of `row`, without biases and to bf16.
  __device__ __forceinline__ void store_gated(const float* sums, const float* scales, int row,
                                              int first_token) const {
    const Epilogue& epilogue = arguments_.tiles.epilogue;
    const View& out = epilogue.out;
    const float2 factors{epilogue.scales.of(0, 0), epilogue.scales.of(1, 0)};
    const int own = threadIdx.x % 4 * 2;
    const int left = row < out.columns ? arguments_.tiles.tokens - first_token - own : 0;
    const int64_t seven_rows = 7 * out.strides[0];
    const auto store_all = [&](auto kind) {
      char* to = out.row(first_token + own) + int64_t{row} * 2;
#pragma unroll
      for (int i = 0; i < tokens / 4; ++i) {
        const int token = i / 2 * 8 + i % 2;
        const float scale = __shfl_sync(all_lanes, scales[token / 32], token % 32 + own);
        const float* pair = sums + i / 2 * 4 + i % 2;
        // With a bias of 0, for the tile kernel's bits.
        const float value =
            activate<kind.value>(Activation{.kind = kind.value}, fmaf(pair[0] * factors.x, scale, 0),
                                 fmaf(pair[2] * factors.y, scale, 0));
        asm volatile(GATEFUSE_IF_POSITIVE "st.global.cg.b16 [%1], %2;\n}" ::"r"(left - token), "l"(to),
                     "h"(static_cast<uint16_t>(pack_bfloats(value, 0))));
        to += i % 2 == 0 ? out.strides[0] : seven_rows;
      }
    };
    if (epilogue.activation.kind == ActivationKind::swiglu) {
      store_all(std::integral_constant<ActivationKind, ActivationKind::swiglu>{});
    } else {
      store_all(std::integral_constant<ActivationKind, ActivationKind::geglu>{});
    }
  }
#undef GATEFUSE_IF_POSITIVE

  const WideArguments& arguments_;
  Ring activations_;
  Ring weights_;
};

#endif

template <class Format, int tokens>
__global__ GATEFUSE_CLUSTER(cluster_blocks)
    __launch_bounds__(WideTile::threads,
                      1) void wide_matmul_kernel(const __grid_constant__ WideArguments arguments,
                                                 uint64_t* clock) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(16) float dynamic_memory[];
  WideBlock<Format, tokens> block(arguments, shared_address(dynamic_memory));
  const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  if (elect_one()) {
    block.initialize(warp);
    publish_barriers();
  }
  synchronize_cluster();

  // Both branches end with the cluster, since no block may go while another can arrive at its barriers.
  if (warp < 4) {
    give_up_registers<40>();
    if (warp != 0 || !arguments.tiles.early) await_previous_kernel(nullptr);
    if (warp < 2 && elect_one()) warp == 0 ? block.load_weights() : block.load_tokens();
    __syncwarp();
    synchronize_cluster();
  } else {
    claim_registers<232>();
    await_previous_kernel(clock, 128);
    block.multiply();
    synchronize_cluster();
  }
#endif
}

}  // namespace

// The formats in which large dense models usually come.
WideKernel wide_kernel(Type format, int tokens) {
  return formats::visit(format, [&]<class Format>(Format) -> WideKernel {
    constexpr Type type = Format::type;
    if constexpr (type == Type::q4_k || type == Type::q5_k || type == Type::q6_k || type == Type::q4_0 ||
                  type == Type::q8_0) {
      return tokens == 128   ? wide_matmul_kernel<Format, 128>
             : tokens == 192 ? wide_matmul_kernel<Format, 192>
                             : wide_matmul_kernel<Format, 256>;
    } else {
      return nullptr;
    }
  });
}

}  // namespace gatefuse::cuda
