#include <algorithm>

#include "backends/cuda/matmul/wide/arguments.h"
#include "backends/cuda/tensor_map.h"

namespace gatefuse::cuda {

namespace {

constexpr int cluster_blocks = WideTile::cluster_blocks;

int row_blocks_of(int64_t rows) { return static_cast<int>(divide_up(rows, WideTile::rows * cluster_blocks)); }

}  // namespace

WideChoice choose_wide(const Gpu& gpu, const Banks& banks, int tokens) {
  // Fitted to an H200.
  constexpr double an_item = 3;
  constexpr double a_token = 0.0103;  // in each span
  constexpr int decoding_in_tokens = 28;
  WideChoice best;
  if (banks.experts() != 1 || tokens <= HopperTile::most_tokens) return best;
  const int64_t row_blocks = row_blocks_of(int64_t{banks.rows()} * (banks.up ? 2 : 1));
  const auto spans = static_cast<double>(divide_up(banks.first.columns(), span_values));
  for (const int width : {128, 192, 256}) {
    // The last round takes as long as a full one.
    const int64_t rounds =
        divide_up(row_blocks * divide_up(tokens, width), gpu.multiprocessors / cluster_blocks);
    const double time =
        static_cast<double>(rounds) * (an_item + spans * a_token * (width + decoding_in_tokens));
    if (time < best.microseconds && wide_kernel(banks.first.type, width) != nullptr) best = {width, time};
  }
  return best;
}

bool suits_wide(const TileArguments& tiles) {
  const Epilogue& epilogue = tiles.epilogue;
  if (tiles.sorted.slots != nullptr || tiles.top_k != 1 || !epilogue.out.vectors) return false;
  const ActivationKind kind = epilogue.activation.kind;
  return !epilogue.gated || (epilogue.out.type == Type::bf16 && epilogue.biases[0].data == nullptr &&
                             epilogue.biases[1].data == nullptr &&
                             (kind == ActivationKind::swiglu || kind == ActivationKind::geglu));
}

void launch_wide_matmul(Launcher& launcher, Type format, int width, const HopperArguments& arguments) {
  const Gpu& gpu = launcher.gpu();
  const TileArguments& tiles = arguments.plain.tiles;
  const int pitch = kernels_of(format).pitch;
  const int row_blocks = row_blocks_of(int64_t{arguments.plain.row_groups} * HopperTile::group_rows);
  const int clusters = gpu.multiprocessors / cluster_blocks;
  const int token_blocks = divide_up(tiles.tokens, width);
  const WideKernel kernel = wide_kernel(format, width);
  WideArguments wide{.weights = {arguments.maps[0], arguments.maps[1]},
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
}

}  // namespace gatefuse::cuda
