#include "backends/cuda/matmul/strip/launch.h"

#include <algorithm>

#include "backends/cuda/matmul/stream/shape.h"
#include "backends/cuda/matmul/strip/arguments.h"

namespace gatefuse::cuda {

bool suits_strip(const Gpu& gpu, const Tensor& bank) {
  return gpu.warpgroups && gpu.preference == Preference::none && bank.rank == 3 &&
         spans_of(bank) <= strip::Limits::most_warps && strip::kernel_of(bank.type) != nullptr;
}

void launch_strip_matmul(Launcher& launcher, const StreamMatmul& matmul, const Activations& prepared) {
  using strip::Limits;
  // Small blocks start sooner, and leave room for their neighbours in the stream to start early.
  constexpr int block_warps = 8;
  constexpr int largest_batch = 4;
  const Gpu& gpu = launcher.gpu();
  const Banks& banks = matmul.banks;
  const StreamArguments& given = matmul.arguments;
  const int slots = given.slots.tokens * given.slots.top_k;
  const int spans = spans_of(banks.first);
  strip::Arguments arguments{.weights = weights_of(banks, warp_pairs, 1),
                             .epilogue = epilogue_of(banks, matmul.out),
                             .x = given.x,
                             .norm_weight = given.norm_weight,
                             .eps = given.eps,
                             .prepared = prepared,
                             .slots = given.slots,
                             .early = given.early};
  arguments.has_extras = banks.first_bias || banks.up_bias || arguments.epilogue.scales.given;
  arguments.top_k_reciprocal = divide_up(1 << 20, given.slots.top_k);
  arguments.counts_bytes = round_up(4 * (given.slots.experts + 1), 16);
  arguments.sort_bytes = arguments.counts_bytes + 2 * round_up(slots, 32);
  arguments.strip_rows = strip_rows_of(banks);
  arguments.bands = static_cast<int>(strips_of(banks));
  arguments.teams = std::clamp(block_warps / spans, 1, Limits::most_teams);
  arguments.stages = 2;
  // The activations would queue behind the weights, unless those have a long start.
  arguments.first_stages = given.early ? arguments.stages : 1;
  arguments.spans = spans;
  arguments.batch = std::min(spans, largest_batch);
  arguments.staging = staging_of(arguments.weights, kernels_of(banks.first.type), spans);

  const size_t team_bytes =
      arguments.sets() * spans * Limits::sum_bytes + 2 * arguments.stages * arguments.staging.panel_bytes;
  const size_t shared_bytes = sizeof(strip::Memory) + arguments.sort_bytes + arguments.teams * team_bytes;
  const int64_t blocks = std::min<int64_t>(Limits::most_warps / (arguments.teams * spans),
                                           gpu.multiprocessor_bytes() / (shared_bytes + Gpu::reserved_bytes));
  const int64_t tiles = most_stream_tiles(slots, banks.experts());
  const int64_t runs = std::clamp<int64_t>(
      blocks * gpu.multiprocessors, 1, std::max(divide_up(tiles * arguments.bands, arguments.teams), tiles));
  arguments.runs = static_cast<int>(runs);
  arguments.run_share = divide_up(int64_t{1} << 32, runs);
  launcher.launch(strip::kernel_of(banks.first.type),
                  {.blocks = blocks_of(1, runs),
                   .threads = 32 * spans,
                   .shared_bytes = shared_bytes,
                   .teams = arguments.teams},
                  arguments);
}

}  // namespace gatefuse::cuda
