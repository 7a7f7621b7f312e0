#include <algorithm>

#include "backends/cuda/matmul/wide/arguments.h"
#include "backends/cuda/tensor_map.h"

namespace gatefuse::cuda {

namespace {

constexpr int fewest_tokens = 1024;
constexpr int cluster_blocks = WideTile::cluster_blocks;

}  // namespace

bool launch_wide_matmul(Launcher& launcher, Type format, int pitch, const HopperArguments& arguments) {
  const Gpu& gpu = launcher.gpu();
  const TileArguments& tiles = arguments.plain.tiles;
  if (tiles.tokens < fewest_tokens || tiles.sorted.slots != nullptr || tiles.top_k != 1 ||
      tiles.epilogue.gated || arguments.plain.parts != 1 || !tiles.epilogue.out.vectors ||
      tiles.weights.experts != 1)
    return false;
  const int row_blocks = divide_up(tiles.epilogue.out.columns, WideTile::rows * cluster_blocks);
  const int clusters = gpu.multiprocessors / cluster_blocks;
  // The last round takes as long as a full one.
  const auto cost = [&](int width) {
    constexpr int decoding_in_tokens = 12;
    return divide_up(int64_t{row_blocks} * divide_up(tiles.tokens, width), clusters) *
           (width + decoding_in_tokens);
  };
  const int width = wide_kernel(format, 192) != nullptr && cost(192) < cost(256) ? 192 : 256;
  const WideKernel kernel = wide_kernel(format, width);
  const int token_blocks = divide_up(tiles.tokens, width);
  if (kernel == nullptr || int64_t{row_blocks} * token_blocks < 2 * clusters) return false;

  WideArguments wide{.weights = arguments.maps[0],
                     .boxes = arguments.plain.boxes,
                     .tiles = tiles,
                     .token_blocks = token_blocks};
  wide.tiles.row_blocks = row_blocks;
  if (launcher.launches()) {
    using Size = cuuint64_t;
    const Size row_bytes = tiles.x.row_values * sizeof(uint16_t);
    wide.tokens = tensor_map<3>(tiles.x.values, {Size(tiles.x.row_values), Size(tiles.tokens), 1},
                                {row_bytes, row_bytes * tiles.tokens},
                                {64, cuuint32_t(width / cluster_blocks), 1}, CU_TENSOR_MAP_SWIZZLE_128B);
  }
  const int other_bytes = WideTile::fixed_bytes + WideTile::weight_stages * WideTile::rows * pitch;
  const int stage_bytes = width * quarter_bytes;
  wide.tiles.activation_stages =
      std::min(WideTile::most_stages, (static_cast<int>(gpu.shared_bytes) - other_bytes) / stage_bytes);
  launcher.launch(kernel,
                  {blocks_of(int64_t{clusters} * cluster_blocks), WideTile::threads,
                   static_cast<size_t>(other_bytes + wide.tiles.activation_stages * stage_bytes)},
                  wide);
  return true;
}

}  // namespace gatefuse::cuda
