// The choice between the two tile kernels, and the shapes of their launches.

#include <algorithm>
#include <bit>
#include <cmath>

#include "backends/cuda/matmul/general/launch.h"
#include "backends/cuda/matmul/hopper/boxes.h"
#include "backends/cuda/matmul/load.h"
#include "backends/cuda/matmul/matmul.h"
#include "backends/cuda/matmul/wide/arguments.h"

namespace gatefuse::cuda {

namespace {

constexpr int bytes_under_way = 54 * 1024;           // of weights, to one multiprocessor
constexpr int streamed_bytes_under_way = 72 * 1024;  // where few activations compete with them
// Up to this many tokens an expert, weights are read once and had better not stay in L2.
constexpr int most_load_of_one_tile = 20;
constexpr int fewest_boxes_to_join = 8;  // of a warpgroup; see Boxes
constexpr int most_parts = 16;
constexpr int block_rows = HopperTile::groups * HopperTile::group_rows;

bool uses_hopper(const Gpu& gpu, const Banks& banks) {
  return gpu.warpgroups && has_boxes(banks.side(0)) && has_boxes(banks.side(1)) &&
         period_of(banks.side(0)) == period_of(banks.side(1));
}

dim3 persistent_blocks(const Gpu& gpu, const TileArguments& arguments, int64_t experts, int tile_tokens,
                       int blocks_per_item) {
  const int64_t slots = int64_t{arguments.tokens} * arguments.top_k;
  const int64_t most_items = (slots / tile_tokens + std::min(slots, experts)) * arguments.row_blocks;
  return blocks_of(
      std::min<int64_t>(int64_t{blocks_of(most_items).x} * blocks_per_item, gpu.multiprocessors));
}

// The microseconds that the Hopper kernel takes over a dense matmul, fitted to an H200.
double dense_microseconds(const Gpu& gpu, const Banks& banks, int tokens, int parts) {
  constexpr double an_item = 2;
  constexpr double a_span = 0.72;
  constexpr double a_group_and_token = 0.0051;  // in each span
  constexpr double least_a_group = 0.3;
  const int tiles = divide_up(tokens, HopperTile::most_tokens);
  const int64_t spans = divide_up(divide_up(banks.first.columns(), span_values), parts);
  const double a_group = std::max(least_a_group, a_group_and_token * divide_up(tokens, tiles));
  const auto round = [&](int groups) {
    return an_item + static_cast<double>(spans) * (a_span + groups * a_group);
  };
  const int64_t items =
      int64_t{tiles} * parts * divide_up(int64_t{banks.rows()} * (banks.up ? 2 : 1), block_rows);
  const int64_t whole_rounds = items / gpu.multiprocessors;
  const int64_t left = items % gpu.multiprocessors;
  const int last_groups = 4 * left <= gpu.multiprocessors ? 1 : 2 * left <= gpu.multiprocessors ? 2 : 4;
  return static_cast<double>(whole_rounds) * round(HopperTile::groups) + (left != 0 ? round(last_groups) : 0);
}

// In tokens, or 0 if the wide kernel cannot serve or would be slower.
int choose_wide_width(const Gpu& gpu, const Banks& banks, const TileArguments& tiles) {
  if (!suits_wide(tiles)) return 0;
  const WideChoice wide = choose_wide(gpu, banks, tiles.tokens);
  return wide.microseconds < dense_microseconds(gpu, banks, tiles.tokens, 1) ? wide.width : 0;
}

void launch_hopper(Launcher& launcher, const Banks& banks, const TileArguments& tiles, int parts) {
  const Gpu& gpu = launcher.gpu();
  const MatmulKernels kernels = kernels_of(banks.first.type);
  const int panels = banks.up ? 2 : 1;
  const double load = expected_load(int64_t{tiles.tokens} * tiles.top_k, banks.experts());

  HopperArguments all{};
  HopperArguments::Plain& arguments = all.plain;
  const int stage_bytes = HopperTile::group_rows * kernels.pitch;
  // A block that takes only some warpgroups' rows would waste most of a tall box. That is the last round.
  const double items = expected_experts(int64_t{tiles.tokens} * tiles.top_k, banks.experts()) *
                       std::ceil(load / HopperTile::most_tokens) *
                       divide_up(panels * banks.rows(), block_rows);
  const int wide_width = parts == 1 ? choose_wide_width(gpu, banks, tiles) : 0;
  const bool is_tall = wide_width == 0 && panels * period_of(banks.side(0)) >= fewest_boxes_to_join &&
                       items >= 2 * gpu.multiprocessors;
  Boxes& boxes = arguments.boxes =
      boxes_of(banks.side(0), panels, is_tall ? std::countr_zero(unsigned{HopperTile::groups}) : 0);
  boxes.read_once = load <= most_load_of_one_tile;
  boxes.stages_under_way = divide_up(boxes.read_once ? streamed_bytes_under_way : bytes_under_way,
                                     stage_bytes << boxes.group_bits);
  for (int panel = 0; panel < panels && launcher.launches(); ++panel)
    all.maps[panel] = map_of(banks.side(panel), boxes);
  arguments.tiles = tiles;
  arguments.row_groups = divide_up(panels * banks.rows(), HopperTile::group_rows);
  arguments.parts = parts;
  arguments.part_spans = divide_up(tiles.weights.spans, parts);
  arguments.part_bytes = parts == 1 ? 0 : round_up(banks.rows(), 4) * static_cast<int>(sizeof(float));
  arguments.tiles.row_blocks = parts * divide_up(arguments.row_groups, HopperTile::groups);
  if (wide_width != 0) return launch_wide_matmul(launcher, banks.first.type, wide_width, all);

  // Small tiles wait for the weights, and large ones for the activations.
  const int room = static_cast<int>(gpu.shared_bytes) - HopperTile::fixed_bytes;
  const int level_bytes = HopperTile::groups * stage_bytes;
  const int least_activation_stages = load <= 16 ? 3 : 5;
  const int weight_stages =
      std::clamp((room - least_activation_stages * HopperTile::activation_bytes) / level_bytes, 2,
                 HopperTile::most_weight_stages);
  const int activation_stages =
      std::min(HopperTile::most_stages, (room - weight_stages * level_bytes) / HopperTile::activation_bytes);
  arguments.tiles.weight_stages = weight_stages;
  arguments.tiles.activation_stages = activation_stages;
  const size_t shared_bytes = HopperTile::fixed_bytes + weight_stages * level_bytes +
                              activation_stages * HopperTile::activation_bytes;
  launcher.launch(
      kernels.hopper_tile,
      {persistent_blocks(gpu, arguments.tiles, banks.experts(), HopperTile::most_tokens, HopperTile::groups),
       HopperTile::threads, shared_bytes},
      all);
}

}  // namespace

int64_t tile_part_values(const Gpu& gpu, const Banks& banks, int tokens) {
  if (!gpu.warpgroups || banks.first.rank != 2 || banks.up || banks.rows() > gpu.multiprocessors * block_rows)
    return 0;
  const int64_t parts = std::min<int64_t>(most_parts, divide_up(banks.first.columns(), span_values));
  const int64_t two_rounds = int64_t{2} * gpu.multiprocessors * block_rows * HopperTile::most_tokens;
  return parts == 1 ? 0 : std::min(parts * tokens * round_up(banks.rows(), 4), two_rounds);
}

int choose_tile_parts(const Gpu& gpu, const Banks& banks, int tokens, bool needs_launch) {
  constexpr double a_launch = 2.5;            // microseconds
  constexpr double sums_a_microsecond = 3e5;  // written and read again
  const int64_t room = tile_part_values(gpu, banks, tokens);
  if (room == 0 || !uses_hopper(gpu, banks)) return 1;
  const int64_t spans = divide_up(banks.first.columns(), span_values);
  const int64_t part_values = int64_t{tokens} * round_up(banks.rows(), 4);
  int best = 1;
  const auto adding = [&](int parts) {
    return parts > 1 || needs_launch
               ? a_launch + static_cast<double>(parts * part_values) / sums_a_microsecond
               : 0;
  };
  double least = choose_wide(gpu, banks, tokens).microseconds + adding(1);
  for (int parts = 1; parts == 1 || (parts <= most_parts && parts * part_values <= room); ++parts) {
    if ((parts - 1) * divide_up(spans, parts) >= spans) continue;  // The last part would be empty.
    const double time = dense_microseconds(gpu, banks, tokens, parts) + adding(parts);
    if (time >= least) continue;
    least = time;
    best = parts;
  }
  return best;
}

int most_tile_tokens(const Gpu& gpu, const Banks& banks, int64_t slots) {
  return uses_hopper(gpu, banks) ? HopperTile::most_tokens : general_tile_tokens(gpu, banks, slots);
}

void launch_tile_matmul(Launcher& launcher, const Banks& banks, TileArguments arguments, int parts) {
  arguments.weights = weights_of(banks, 1, 2);
  const int tiles = divide_up(arguments.tokens, most_tile_tokens(launcher.gpu(), banks, arguments.tokens));
  arguments.dense_tile_tokens = round_up(divide_up(arguments.tokens, tiles), 16);
  if (uses_hopper(launcher.gpu(), banks)) {
    launch_hopper(launcher, banks, arguments, parts);
  } else {
    launch_general_matmul(launcher, banks, arguments);
  }
}

}  // namespace gatefuse::cuda
