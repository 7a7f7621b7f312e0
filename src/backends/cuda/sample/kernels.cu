// Sample in two kernels. The first reads all logits once and sums up each tile. In the second, a block
// finishes a row from these summaries, and reads only the tiles that can still matter.
#include "backends/cuda/operators.h"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/sample/draw.cuh"
#include "backends/cuda/sample/likeliest.cuh"
#include "backends/cuda/sample/scan.cuh"

namespace gatefuse::cuda {
namespace sample {
namespace {

constexpr int scan_warps = 4;

__global__ __launch_bounds__(32 * scan_warps, 8) void scan_kernel(const __grid_constant__ Arguments arguments,
                                                                  uint64_t* clock) {
  touch_arguments(arguments);
  await_previous_kernel(clock);
  const int index = blockIdx.x / arguments.row_blocks;
  const Row row(arguments, index);
  sampling::Penalties penalties;
  if (arguments.penalties.data != nullptr)
    penalties = sampling::penalties_of(reinterpret_cast<const float*>(arguments.penalties.row(index)));
  const bool reports = arguments.log_probabilities != nullptr || arguments.top_tokens.columns != 0;
  const int first =
      (blockIdx.x % arguments.row_blocks * scan_warps + threadIdx.x / 32) * arguments.warp_tiles;
  const int end = min(first + arguments.warp_tiles, row.tile_count);
#pragma unroll 1
  for (int tile = first; tile < end; ++tile) scan_tile(row, penalties, reports, tile);
}

// Along the grid's second axis, a row's token is drawn and its likeliest are listed.
template <int row_blocks>
__device__ __forceinline__ void finish(const Arguments& arguments, uint64_t* clock) {
  __shared__ uint64_t scratch[block_threads];
  touch_arguments(arguments);
  const int index = blockIdx.x / row_blocks;
  const bool leads = blockIdx.x % row_blocks == 0;
  const bool lists = blockIdx.y == 1;
  // The kernel before this one writes no setting.
  const Row row(arguments, index);
  if (!leads && (lists || (row.settings.top_k == 0 && row.settings.top_p == 1))) return;
  await_previous_kernel(clock);
  float given_peak = -INFINITY;
  Entry greedy;
  for_tiles(row, [&](const Tile& tile) {
    given_peak = fmaxf(given_peak, tile.given.peak);
    greedy.take({level_of(tile.adjusted.peak), tile.winner});
  });
  greedy = block_best(greedy);
  const float peak = value_at(greedy.level);
  given_peak = row.adjusted != nullptr ? block_peak(given_peak) : peak;
  const bool usable = isfinite(given_peak);
  const float log_total =
      lists || arguments.log_probabilities != nullptr ? logf(row_mass(row, &Tile::given, given_peak)) : 0;
  const auto log_probability = [&](int token) {
    return token < 0 ? NAN : row.given[token] - given_peak - log_total;
  };

  if (lists) {
    const int token = usable ? likeliest(row, arguments.top_tokens.columns, scratch) : unusable_logits;
    if (threadIdx.x >= arguments.top_tokens.columns) return;
    reinterpret_cast<int32_t*>(arguments.top_tokens.row(index))[threadIdx.x] = token;
    reinterpret_cast<float*>(arguments.top_log_probabilities.row(index))[threadIdx.x] =
        log_probability(token);
    return;
  }
  int token = greedy.token;
  if (!usable || !isfinite(peak)) {
    token = usable && peak < 0 ? nothing_allowed : unusable_logits;
  } else if (row.settings.temperature != 0) {
    token = draw(row, peak, scratch);
  }
  if (threadIdx.x != 0 || !leads) return;
  arguments.tokens[index] = token;
  if (arguments.log_probabilities != nullptr) arguments.log_probabilities[index] = log_probability(token);
  if (token >= 0 && row.counts != nullptr && row.drafts == nullptr)
    row.counts[token] = sampling::with_another_draw(row.counts[token]);
}

__global__ __launch_bounds__(block_threads) void finish_kernel(const __grid_constant__ Arguments arguments,
                                                               uint64_t* clock) {
  finish<1>(arguments, clock);
}

// With few rows, several multiprocessors share the passes that a cut takes.
__global__ GATEFUSE_CLUSTER(cluster_blocks) __launch_bounds__(block_threads) void finish_in_clusters_kernel(
    const __grid_constant__ Arguments arguments, uint64_t* clock) {
  finish<cluster_blocks>(arguments, clock);
}

Table table_of(const Tensor& entries, const Tensor& rows) {
  if (!entries) return {};
  return {view_of(entries), static_cast<const int32_t*>(rows.data), static_cast<int>(entries.shape[0])};
}

}  // namespace
}  // namespace sample

const char* queue(Launcher& launcher, const Sample& operation) {
  using namespace sample;
  const int64_t rows = operation.logits.shape[0];
  const int tiles = static_cast<int>(divide_up(operation.logits.columns(), tile_tokens));
  const bool adjusts = operation.temperatures && (operation.bias || operation.mask || operation.counts);
  // With work for every multiprocessor, a warp takes more tiles for one reading of the settings.
  const int warp_tiles = rows * tiles >= 128 * launcher.gpu().multiprocessors ? 4 : 1;
  const Arguments arguments{view_of(operation.logits),
                            view_of(operation.penalties),
                            view_of(operation.top_tokens),
                            view_of(operation.top_log_probabilities),
                            sampling::SettingArrays::of(operation),
                            table_of(operation.bias, operation.bias_rows),
                            table_of(operation.mask, operation.mask_rows),
                            table_of(operation.counts, operation.count_rows),
                            static_cast<int32_t*>(operation.tokens.data),
                            reinterpret_cast<float*>(view_of(operation.log_probabilities).data),
                            launcher.arena().take<Tile>(rows * tiles),
                            launcher.arena().take<float>(adjusts ? rows * tiles * tile_tokens : 0),
                            tiles,
                            warp_tiles,
                            divide_up(tiles, scan_warps * warp_tiles)};
  launcher.launch(scan_kernel, {blocks_of(rows * arguments.row_blocks), 32 * scan_warps}, arguments);
  // Clusters came with dependent launches. They cannot fill all multiprocessors.
  const bool in_clusters =
      launcher.gpu().dependent_launch && 2 * rows * cluster_blocks <= launcher.gpu().multiprocessors;
  launcher.launch(
      in_clusters ? finish_in_clusters_kernel : finish_kernel,
      {blocks_of(in_clusters ? rows * cluster_blocks : rows, operation.top_tokens.empty() ? 1 : 2),
       block_threads},
      arguments);
  return in_clusters ? "tiles, clusters" : "tiles";
}

}  // namespace gatefuse::cuda
