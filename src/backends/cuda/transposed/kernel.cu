// The transposed matmul. A thread block takes a tile of tokens and one span of the columns, through all rows.
// The matrix units read their right operand in either direction, so rows that were decoded into shared memory
// need no transposing. Formats are told apart at run time, once for each stage.

#include "backends/cuda/attention/products.cuh"
#include "backends/cuda/matmul/banks.h"
#include "backends/cuda/moe/stages.h"
#include "backends/cuda/operators.h"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/transposed/weights.cuh"

namespace gatefuse::cuda {

namespace {

using Shape = TransposedTile;

// A warp's sums are four patches of 16 tokens by one panel. wgmma sets them side by side, and mma.sync reads
// less with one below the other.
template <bool overlaps>
__device__ __forceinline__ int patch_token(int patch) {
  return overlaps ? threadIdx.x / 32 * 16 : threadIdx.x / 128 * 64 + patch * 16;
}
template <bool overlaps>
__device__ __forceinline__ int patch_panel(int patch) {
  return overlaps ? patch : threadIdx.x / 32 % 4;
}

// A lane's address for ldmatrix, of 16 swizzled rows by two pieces.
__device__ __forceinline__ uint32_t square_at(uint32_t rows, int first_row, int pair) {
  const int lane = threadIdx.x % 32;
  return rows + (first_row + lane % 16) * quarter_bytes + ((2 * pair + lane / 16) ^ lane % 8) * 16;
}

class TileTokens {
 public:
  __device__ __forceinline__ TileTokens(const TransposedArguments& arguments, Tile tile)
      : arguments_(arguments), tile_(tile) {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) sources_[pass] = source(slot(threadIdx.x / 8 + 32 * pass));
  }

  __device__ __forceinline__ void copy(int stage, uint32_t to) const {
    const Activations& x = arguments_.x;
    const int piece = threadIdx.x % 8;
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const int token = threadIdx.x / 8 + 32 * pass;
      if (token >= tile_.count) break;
      copy_16_async(to + token * quarter_bytes + (piece ^ token % 8) * 16,
                    x.values + int64_t{sources_[pass]} * x.row_values + stage * Shape::rows + 8 * piece);
    }
  }

  template <bool overlaps>
  __device__ __forceinline__ void store(const float (&sums)[128], int span, float unit) const {
    const float scale = arguments_.scales != nullptr ? arguments_.scales[tile_.expert] : 1.0F;
#pragma unroll
    for (int part = 0; part < 8; ++part) {
      const int token = patch_token<overlaps>(part / 2) + part % 2 * 8 + threadIdx.x % 32 / 4;
      if (token >= tile_.count) continue;
      const Slot own = slot(token);
      const float factor = arguments_.x.scales[source(own)];
      const int group = group_of(Order::interleaved, threadIdx.x % 4, patch_panel<overlaps>(part / 2));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* four = sums + part / 2 * 32 + 8 * i + part % 2 * 2;
        store_four(arguments_.out, arguments_.out.row(own.token, own.choice),
                   span * span_values + group * formats::group_values + 4 * i,
                   float4{four[0], four[4], four[1], four[5]} * (unit * scale) * factor);
      }
    }
  }

 private:
  static constexpr int passes = Shape::tokens / 32;

  __device__ __forceinline__ Slot slot(int token) const {
    const int position = tile_.first + min(token, tile_.count - 1);
    return arguments_.sorted.slots != nullptr ? arguments_.sorted.slots[position] : Slot{position, 0};
  }
  __device__ __forceinline__ int source(Slot own) const {
    return arguments_.x.per_slot ? own.token * arguments_.top_k + own.choice : own.token;
  }

  const TransposedArguments& arguments_;
  Tile tile_;
  int sources_[passes];
};

template <bool overlaps>
struct Buffers {
  static constexpr Shape::Stages counts = Shape::stages(overlaps);
  uint32_t start;
  int pitch;

  __device__ __forceinline__ uint32_t decoded(uint32_t stage) const {
    return start + stage % counts.decoded * Shape::decoded_bytes;
  }
  __device__ __forceinline__ uint32_t activations(uint32_t stage) const {
    return start + counts.decoded * Shape::decoded_bytes +
           stage % counts.activations * Shape::activation_bytes;
  }
  __device__ __forceinline__ uint32_t packed(uint32_t stage) const {
    return activations(0) + counts.activations * Shape::activation_bytes +
           stage % counts.packed * Shape::rows * pitch;
  }
};

template <bool has_floats>
__device__ __forceinline__ void multiply(const WeightSpan<has_floats>& weights, const TileTokens& tokens,
                                         Buffers<false> buffers, int stages, float (&sums)[128]) {
  const auto fetch = [&](int stage) {
    weights.copy(stage, buffers.packed(stage));
    tokens.copy(stage, buffers.activations(stage));
    commit_copies();
  };
  fetch(0);
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    await_copies<0>();
    __syncthreads();
    weights.decode(stage, buffers.packed(stage), buffers.decoded(stage));
    __syncthreads();
    if (stage + 1 < stages) fetch(stage + 1);
    const uint32_t panel = buffers.decoded(stage) + patch_panel<false>(0) * Shape::panel_bytes;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint4 right[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        right[pair] = load_transposed_matrices(square_at(panel, 16 * step, pair));
#pragma unroll
      for (int patch = 0; patch < 4; ++patch) {
        const uint4 loaded =
            load_matrices(square_at(buffers.activations(stage), patch_token<false>(patch), step));
        const uint32_t left[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          multiply_f16(sums + 32 * patch + 8 * pair, left, right[pair].x, right[pair].y);
          multiply_f16(sums + 32 * patch + 8 * pair + 4, left, right[pair].z, right[pair].w);
        }
      }
    }
  }
}

// Each stage is decoded while the one before it is multiplied, and copied two rounds before that.
__device__ __forceinline__ void multiply([[maybe_unused]] const WeightSpan<false>& weights,
                                         [[maybe_unused]] const TileTokens& tokens,
                                         [[maybe_unused]] Buffers<true> buffers, [[maybe_unused]] int stages,
                                         [[maybe_unused]] float (&sums)[128]) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using namespace attention;  // whose second product this is
  const auto fetch = [&](int stage) {
    if (stage + 1 < stages) weights.copy(stage + 1, buffers.packed(stage + 1));
    if (stage >= 0 && stage < stages) tokens.copy(stage, buffers.activations(stage));
    commit_copies();
  };
#pragma unroll 1
  for (int stage = -1; stage < 2; ++stage) fetch(stage);
  await_copies<2>();
  __syncthreads();
  weights.decode(0, buffers.packed(0), buffers.decoded(0));
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    await_copies<1>();
    fence_for_wgmma();
    __syncthreads();
    uint32_t left[16];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint4 loaded = load_matrices(square_at(buffers.activations(stage), patch_token<true>(0), step));
      memcpy(left + 4 * step, &loaded, sizeof(loaded));
    }
    pin(left);
    pin(sums);
    open_products();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      mix_step<Type::f16>(sums, left + 4 * step,
                          describe_tile(buffers.decoded(stage), step * quarter_bytes, Shape::panel_bytes));
    }
    close_products();
    fetch(stage + 2);
    if (stage + 1 < stages) weights.decode(stage + 1, buffers.packed(stage + 1), buffers.decoded(stage + 1));
    await_products<0>(sums);
    pin(left);
  }
#endif
}

template <bool has_floats, bool overlaps>
__global__ __launch_bounds__(Shape::threads,
                             1) void transposed_kernel(const __grid_constant__ TransposedArguments arguments,
                                                       uint64_t* clock) {
  extern __shared__ __align__(16) float dynamic_memory[];
  await_previous_kernel(clock);
  const int index = blockIdx.x / arguments.spans;
  const int span = blockIdx.x % arguments.spans;
  const bool is_sorted = arguments.sorted.slots != nullptr;
  if (is_sorted && index >= *arguments.sorted.tile_count) return;
  const int first = index * Shape::tokens;
  const Tile tile = is_sorted ? arguments.sorted.tiles[index]
                              : Tile{first, 0, min(Shape::tokens, arguments.tokens - first)};

  const TileTokens tokens(arguments, tile);
  const WeightSpan<has_floats> weights(arguments, tile.expert, span);
  float sums[128] = {};
  multiply(weights, tokens,
           Buffers<overlaps>{round_up(shared_address(dynamic_memory), 1024), arguments.pitch},
           divide_up(arguments.rows, Shape::rows), sums);
  tokens.store<overlaps>(sums, span, weights.unit());
}

Activations prepare(Launcher& launcher, const TransposedMatmul& call) {
  const Tensor& x = call.x;
  const int row_values = round_up(static_cast<int>(x.columns()), span_values);
  const Activations prepared{launcher.arena().take<uint16_t>(x.rows() * row_values),
                             launcher.arena().take<float>(x.rows()), row_values, x.rank == 3,
                             Order::sequential};
  launch_prepare(launcher, {{view_of(x)}, x.rank == 3 ? static_cast<int>(x.shape[1]) : 1, prepared},
                 static_cast<int>(x.shape[0]));
  return prepared;
}

}  // namespace

const char* queue(Launcher& launcher, const TransposedMatmul& operation) {
  const Tensor bank = operation.bank();
  const Slots slots{view_of(operation.ids), static_cast<int>(operation.x.shape[0]),
                    static_cast<int>(operation.top_k()), 0, static_cast<int>(bank.shape[0])};
  if (operation.ids) launch_finish_slots(launcher, {slots, {}, {}, {}, view_of(operation.out)});
  if (slots.experts == 0) return "none";

  const Weights weights = weights_of(Banks::of(Projection{bank}), 0, 1);
  const bool has_floats = is_float(bank.type);
  const int span_bytes = kernels_of(bank.type).span_bytes;
  // With room for a shift and a word that a decoder ignores, and in an odd number of pieces for the banks.
  const int pitch = has_floats ? 0 : round_up(span_bytes + 15 + 4, 16) | 16;
  const Tensor& scales = operation.weight_scale;
  TransposedArguments arguments{.weights = view_of(bank),
                                .rows = static_cast<int>(bank.shape[1]),
                                .spans = weights.spans,
                                .row_bytes = weights.row_bytes,
                                .span_bytes = span_bytes,
                                .pitch = pitch,
                                .whole_pieces = weights.whole_pieces,
                                .scales = scales ? static_cast<const float*>(scales.data) : nullptr,
                                .x = prepare(launcher, operation),
                                .tokens = slots.tokens,
                                .top_k = slots.top_k,
                                .out = view_of(operation.out)};
  const int64_t all = operation.out.rows();
  int64_t tiles = divide_up(all, Shape::tokens);
  if (operation.ids) {
    arguments.sorted = take_sorted_slots(launcher.arena(), slots);
    launch_sort(launcher, slots, Shape::tokens, arguments.sorted);
    tiles = all / Shape::tokens + std::min<int64_t>(all, slots.experts);
  }
  const bool overlaps = launcher.gpu().warpgroups && !has_floats;
  const Shape::Stages stages = Shape::stages(overlaps);
  const size_t shared_bytes = 1024 + stages.decoded * Shape::decoded_bytes +
                              stages.activations * Shape::activation_bytes +
                              stages.packed * Shape::rows * pitch;
  launcher.launch(overlaps     ? transposed_kernel<false, true>
                  : has_floats ? transposed_kernel<true, false>
                               : transposed_kernel<false, false>,
                  {blocks_of(tiles * weights.spans), Shape::threads, shared_bytes}, arguments);
  return overlaps ? "transposed (wgmma)" : "transposed (mma)";
}

}  // namespace gatefuse::cuda
