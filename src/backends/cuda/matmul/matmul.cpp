#include "backends/cuda/matmul/matmul.h"

#include <algorithm>
#include <cmath>

#include "formats/formats.h"

namespace gatefuse::cuda {

#define GATEFUSE_DECLARE(Format) \
  template <>                    \
  MatmulKernels matmul_kernels<formats::Format>();
GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_DECLARE)
#undef GATEFUSE_DECLARE

namespace {

MatmulKernels kernels_of(Type type) {
  return formats::visit(type, [](auto format) { return matmul_kernels<decltype(format)>(); });
}

Tensor as_bank(const Tensor& matrix) { return matrix.rank == 2 ? matrix.repeat(0, 1) : matrix; }

bool has_whole_pieces(const Tensor& bank, bool chunks_are_aligned) {
  const auto is_aligned = [](int64_t bytes) { return bytes % 16 == 0; };
  if (!is_aligned(reinterpret_cast<intptr_t>(bank.data)) ||
      (bank.shape[0] > 1 && !is_aligned(bank.strides[0])))
    return false;
  const int64_t row_bytes = bank.row_bytes();
  if (chunks_are_aligned) return is_aligned(bank.strides[1]);
  return (is_aligned(bank.strides[1]) && is_aligned(row_bytes)) ||
         (bank.strides[1] == row_bytes && is_aligned(bank.shape[1] * row_bytes));
}

// Rows `first`, `first + step` and so on.
Side side_of(const Tensor& bank, int first, int step) {
  const Tensor rows = bank.slice(1, std::min<int64_t>(first, bank.shape[1] - 1), 1);
  return {static_cast<const char*>(rows.data), bank.strides[0], step * bank.strides[1],
          static_cast<int>(divide_up(bank.shape[1] - first, step))};
}

Weights weights_of(const Banks& banks, const MatmulKernels& kernels) {
  const Tensor first = as_bank(banks.first);
  const Tensor second = banks.up ? as_bank(banks.up) : first;
  const int step = banks.up ? 1 : 2;
  return {{side_of(first, 0, step), side_of(second, step - 1, step)},
          first.row_bytes(),
          static_cast<int>(divide_up(first.columns(), span_values)),
          has_whole_pieces(first, kernels.aligned) && has_whole_pieces(second, kernels.aligned)};
}

Epilogue epilogue_of(const Banks& banks, const Tensor& out) {
  const bool gated = static_cast<bool>(banks.up);
  return {gated,
          banks.activation,
          {view_of(banks.first_bias), view_of(gated ? banks.up_bias : banks.first_bias)},
          view_of(out)};
}

// A guess from uniform routing, since the real number is known only on the device.
double expected_tiles(int64_t slots, int64_t experts, int tile_tokens) {
  const double used =
      static_cast<double>(experts) * (1 - std::pow(1 - 1.0 / static_cast<double>(experts), slots));
  return used * std::ceil(static_cast<double>(slots) / used / tile_tokens);
}

// More warps share the activations and hide each other's latency; fewer spread a small matmul over the GPU.
int choose_tile_warps(const Gpu& gpu, double tiles, int pairs, int most) {
  constexpr int overhead_in_warps = 4;
  int best = most;
  double least_cost = INFINITY;
  for (int warps = most; warps > 0; warps -= 4) {
    const double rounds = tiles * divide_up(pairs, warps * warp_pairs) / gpu.multiprocessors;
    // The blocks of a last, partial round have the memory to themselves.
    const double cost = (rounds < 1 ? 1 : (rounds + std::ceil(rounds)) / 2) * (warps + overhead_in_warps);
    if (cost < least_cost) {
      least_cost = cost;
      best = warps;
    }
  }
  return best;
}

}  // namespace

Order order_of(Type format) { return kernels_of(format).order; }

int most_tile_tokens(const Gpu& gpu) {
  return gpu.warpgroups ? HopperTile::most_tokens : GeneralTile::most_tokens;
}

void launch_token_matmul(Launcher& launcher, const Banks& banks, const Tensor& out,
                         TokenArguments arguments) {
  const MatmulKernels kernels = kernels_of(banks.first.type);
  arguments.weights = weights_of(banks, kernels);
  arguments.epilogue = epilogue_of(banks, out);
  const Slots& slots = arguments.slots;
  const int64_t blocks = int64_t{divide_up(arguments.weights.sides[0].rows, warp_pairs)} * slots.tokens *
                         (arguments.combines ? 1 : slots.top_k);
  const int units = arguments.weights.spans * (arguments.combines ? slots.top_k : 1);

  // Small enough that a block of the next kernel fits beside these, and starts its loads.
  constexpr int most_ring_bytes = 96 * 1024;
  int warps = blocks >= int64_t{2} * launcher.gpu().multiprocessors ? 4 : 8;
  warps = tune(arguments.combines ? "DOWN_WARPS" : "UP_WARPS", warps);
  warps = std::min(warps, units);
  arguments.depth = std::min({tune(arguments.combines ? "DOWN_DEPTH" : "UP_DEPTH", deepest_ring),
                              divide_up(units, warps) * kernels.chunks_per_span,
                              most_ring_bytes / (warps * kernels.stage_bytes)});
  const size_t ring_bytes = static_cast<size_t>(warps) * arguments.depth * kernels.stage_bytes;
  launcher.launch(kernels.token,
                  {blocks_of(blocks), 32 * warps, std::max(ring_bytes, arguments.routing.scratch_bytes())},
                  arguments);
}

void launch_tile_matmul(Launcher& launcher, const Banks& banks, const Tensor& out, TileArguments arguments) {
  const Gpu& gpu = launcher.gpu();
  const MatmulKernels kernels = kernels_of(banks.first.type);
  arguments.weights = weights_of(banks, kernels);
  arguments.epilogue = epilogue_of(banks, out);
  const int tile_tokens = most_tile_tokens(gpu);
  const int pairs = arguments.weights.sides[0].rows;
  const int64_t slots = int64_t{arguments.tokens} * arguments.top_k;
  const int64_t experts = as_bank(banks.first).shape[0];
  arguments.dense_tile_tokens =
      round_up(divide_up(arguments.tokens, divide_up(arguments.tokens, tile_tokens)), 8);
  const int warps = tune(
      "TILE_WARPS", choose_tile_warps(gpu, expected_tiles(slots, experts, tile_tokens), pairs,
                                      gpu.warpgroups ? HopperTile::most_warps : GeneralTile::most_warps));
  arguments.row_blocks = divide_up(pairs, warps * warp_pairs);
  const int64_t most_items = (slots / tile_tokens + std::min(slots, experts)) * arguments.row_blocks;

  // The weights get what three stages of activations leave, and the activations what the weights then leave.
  constexpr int barriers_and_alignment = 1024 + 128;
  const int room = static_cast<int>(gpu.shared_bytes) - barriers_and_alignment;
  const int stage_bytes = tile_tokens * quarter_bytes;
  const int level_bytes = warps * kernels.stage_bytes;
  arguments.depth = std::min(tune("TILE_DEPTH", deepest_ring), (room - 3 * stage_bytes) / level_bytes);
  arguments.stages = std::min(tune("TILE_STAGES", most_activation_stages),
                              (room - arguments.depth * level_bytes) / stage_bytes);
  const int shared_bytes =
      barriers_and_alignment + arguments.depth * level_bytes + arguments.stages * stage_bytes;
  const unsigned blocks = std::min<unsigned>(blocks_of(most_items).x, gpu.multiprocessors);
  launcher.launch(gpu.warpgroups ? kernels.hopper_tile : kernels.general_tile,
                  {blocks_of(blocks), producer_threads + 32 * warps, static_cast<size_t>(shared_bytes)},
                  arguments);
}

}  // namespace gatefuse::cuda
