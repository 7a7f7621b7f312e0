// The shape of the general tile kernel's launch.

#include "backends/cuda/matmul/general/launch.h"

#include <algorithm>
#include <cmath>

#include "backends/cuda/matmul/general/memory.h"
#include "backends/cuda/matmul/load.h"

namespace gatefuse::cuda {

namespace {

GeneralMemory memory_of(Type format, bool in_bytes) {
  const MatmulKernels kernels = kernels_of(format);
  return GeneralMemory::of(in_bytes, is_quantized(format), kernels.pitch, kernels.span_bytes);
}

struct Cut {
  int warps;
  int tile_tokens;
};

// Large items share the activations and the decoding; small ones spread a small matmul over the GPU. Only a
// dense matmul's tiles are still open.
Cut choose_cut(const Gpu& gpu, const Banks& banks, const TileArguments& arguments, Cut largest) {
  constexpr int few_warps = GeneralTile::most_warps / 2;
  const int64_t slots = int64_t{arguments.tokens} * arguments.top_k;
  const auto cost = [&](Cut cut) {
    constexpr int decoding_in_tokens = 70;
    const double tiles = expected_experts(slots, banks.experts()) *
                         std::ceil(expected_load(slots, banks.experts()) / cut.tile_tokens);
    const double rounds = tiles * divide_up(arguments.weights.sides[0].rows, cut.warps * GeneralTile::pairs) /
                          gpu.multiprocessors;
    // The blocks of a last, partial round have the memory to themselves.
    return (rounds < 1 ? 1 : (rounds + std::ceil(rounds)) / 2) * (cut.warps + GeneralTile::most_warps) *
           (decoding_in_tokens + cut.tile_tokens);
  };
  Cut best = largest;
  const int fewest_tokens = arguments.sorted.slots == nullptr ? 16 : largest.tile_tokens;
  for (int tokens = largest.tile_tokens; tokens >= fewest_tokens; tokens -= 16) {
    for (const int warps : {largest.warps, std::min(largest.warps, few_warps)})
      best = std::min(best, Cut{warps, tokens}, [&](Cut a, Cut b) { return cost(a) < cost(b); });
  }
  return best;
}

}  // namespace

// Long tiles share the decoding among more tokens. They are not worth a second sort where few would be full.
int general_tile_tokens(const Gpu& gpu, const Banks& banks, int64_t slots) {
  if (slots <= GeneralTile::most_tokens * banks.experts()) return GeneralTile::most_tokens;
  return memory_of(banks.first.type, gpu.byte_products).tokens;
}

void launch_general_matmul(Launcher& launcher, const Banks& banks, TileArguments arguments) {
  const Gpu& gpu = launcher.gpu();
  const MatmulKernels kernels = kernels_of(banks.first.type);
  const bool in_bytes = arguments.x.order == Order::bytes;
  const GeneralMemory memory = memory_of(banks.first.type, in_bytes);
  const int most_warps = std::min(
      GeneralTile::most_warps, (static_cast<int>(gpu.shared_bytes) - memory.bytes(0)) / memory.warp_bytes());
  const int64_t slots = int64_t{arguments.tokens} * arguments.top_k;
  const int most_tokens = arguments.sorted.slots == nullptr ? arguments.dense_tile_tokens
                                                            : general_tile_tokens(gpu, banks, slots);
  Cut cut = choose_cut(gpu, banks, arguments, {most_warps, most_tokens});
  // Where two blocks of half the size fit, one multiplies while the other waits.
  const bool halves = cut.warps == GeneralTile::most_warps &&
                      2 * (memory.bytes(cut.warps / 2) + Gpu::reserved_bytes) <= gpu.multiprocessor_bytes();
  if (halves) cut.warps /= 2;

  arguments.dense_tile_tokens = cut.tile_tokens;
  arguments.row_blocks = divide_up(arguments.weights.sides[0].rows, cut.warps * GeneralTile::pairs);
  const int64_t most_tiles = slots / cut.tile_tokens + std::min(slots, banks.experts());
  const int64_t most_items = blocks_of(most_tiles * arguments.row_blocks).x;
  const int resident_blocks = (halves ? 2 : 1) * gpu.multiprocessors;
  launcher.launch(in_bytes ? kernels.byte_tile : kernels.general_tile,
                  {blocks_of(std::min<int64_t>(most_items, resident_blocks)), 32 * cut.warps,
                   static_cast<size_t>(memory.bytes(cut.warps))},
                  arguments);
}

}  // namespace gatefuse::cuda
