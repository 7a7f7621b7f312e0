// Where the stream kernel serves, and the shape of its launch.

#include <algorithm>

#include "backends/cuda/matmul/load.h"
#include "backends/cuda/matmul/matmul.h"

namespace gatefuse::cuda {

namespace {

int strip_rows_of(const Banks& banks) { return banks.up ? warp_pairs : 2 * warp_pairs; }
int spans_of(const Tensor& bank) { return static_cast<int>(divide_up(bank.columns(), span_values)); }

int stream_panel_bytes(const Tensor& bank) {
  return panel_bytes_of(static_cast<int>(bank.row_bytes()),
                        spans_of(bank) * kernels_of(bank.type).span_bytes);
}

size_t shared_bytes_of(const Tensor& bank, int teams, int batch) {
  return StreamTile::fixed_bytes +
         static_cast<size_t>(teams) * ((batch + 1) * spans_of(bank) * StreamTile::sum_bytes +
                                       2 * StreamTile::stages * stream_panel_bytes(bank));
}

int64_t most_tiles(int64_t slots, int64_t experts) {
  return slots / StreamTile::tokens + std::min(slots, experts);
}

}  // namespace

bool suits_stream(const Gpu& gpu, const Tensor& bank) {
  return gpu.warpgroups && gpu.preference != Preference::token && !is_float(bank.type) &&
         bank.columns() <= StreamTile::most_warps * span_values &&
         shared_bytes_of(bank, 1, 1) <= gpu.shared_bytes;
}

bool uses_stream(const Gpu& gpu, const Banks& banks, const NormedInput& input, int64_t slots) {
  const int64_t experts = banks.experts();
  const int64_t strips = divide_up(banks.rows(), strip_rows_of(banks));
  const int64_t tiles = most_tiles(slots, experts);
  if (!suits_stream(gpu, banks.first) || slots > StreamTile::most_slots || experts > StreamTile::most_slots ||
      tiles * strips > INT32_MAX || tiles / gpu.multiprocessors + 3 > StreamTile::most_block_tiles)
    return false;
  const Weights weights = weights_of(banks, warp_pairs, 1);
  const View& norm = input.norm_weight;
  if (!weights.whole_pieces || weights.sides[0].stride != weights.row_bytes ||
      weights.sides[1].stride != weights.row_bytes || !input.x.vectors ||
      (norm.columns != 0 && !(norm.vectors && norm.type == Type::f32)))
    return false;
  if (gpu.preference == Preference::stream) return true;

  // It decodes an expert once for each tile. The tile kernel does so once in all, but moves fewer bytes a
  // second and takes about a microsecond for each span of a row, however few rows there are.
  const double load = expected_load(slots, experts);
  const double passes =
      experts == 1 ? divide_up(slots, StreamTile::tokens) : std::max(1.0, (load + 3.5) / StreamTile::tokens);
  const double microseconds_a_pass = expected_experts(slots, experts) *
                                     static_cast<double>(strips * weights.spans) /
                                     (StreamTile::most_warps * gpu.multiprocessors);
  return passes * microseconds_a_pass <= std::max<double>(1.25 * microseconds_a_pass, weights.spans + 2);
}

void launch_stream_matmul(Launcher& launcher, const Banks& banks, const Tensor& out, int64_t slots,
                          StreamArguments arguments) {
  const Gpu& gpu = launcher.gpu();
  arguments.weights = weights_of(banks, warp_pairs, 1);
  arguments.epilogue = epilogue_of(banks, out);
  arguments.strip_rows = strip_rows_of(banks);
  arguments.strips = divide_up(banks.rows(), arguments.strip_rows);
  arguments.panel_bytes = stream_panel_bytes(banks.first);
  const bool dense = banks.first.rank == 2;
  arguments.read_once = !dense || slots <= StreamTile::tokens;
  const int64_t items =
      (dense ? divide_up(slots, StreamTile::tokens) : most_tiles(slots, banks.experts())) * arguments.strips;

  // Small blocks start sooner, and leave room for their neighbours in the stream to start early.
  constexpr int block_warps = 8;
  constexpr int largest_batch = 4;
  constexpr size_t reserved_bytes = 1024;  // by the system, for each block
  const int spans = arguments.weights.spans;
  arguments.teams = std::max(block_warps / spans, 1);
  arguments.batch = std::min(spans, largest_batch);
  while (shared_bytes_of(banks.first, arguments.teams, arguments.batch) > gpu.shared_bytes) --arguments.batch;
  const size_t shared_bytes = shared_bytes_of(banks.first, arguments.teams, arguments.batch);
  const int64_t resident =
      std::min<int64_t>(StreamTile::most_warps / (arguments.teams * spans),
                        (gpu.shared_bytes + reserved_bytes) / (shared_bytes + reserved_bytes));
  launcher.launch(
      stream_kernel_of(banks.first.type),
      {.blocks = blocks_of(std::min(divide_up(items, arguments.teams), resident * gpu.multiprocessors)),
       .threads = 32 * spans,
       .shared_bytes = shared_bytes,
       .teams = arguments.teams},
      arguments);
}

}  // namespace gatefuse::cuda
