// Where the stream kernel serves, and the shape of its launch.

#include <algorithm>

#include "backends/cuda/matmul/load.h"
#include "backends/cuda/matmul/matmul.h"

namespace gatefuse::cuda {

namespace {

// Small blocks start sooner, and leave room for their neighbours in the stream to start early.
constexpr int block_warps = 8;
constexpr int most_parts = 16;

int strip_rows_of(const Banks& banks) { return banks.up ? warp_pairs : 2 * warp_pairs; }
int spans_of(const Tensor& bank) { return static_cast<int>(divide_up(bank.columns(), span_values)); }

int parts_of(const Tensor& bank) {
  return spans_of(bank) <= StreamTile::most_warps ? 1 : divide_up(spans_of(bank), block_warps);
}

int64_t most_tiles(int64_t slots, int64_t experts) {
  return slots / StreamTile::tokens + std::min(slots, experts + 1);
}

size_t shared_bytes_of(const StreamArguments& arguments) {
  return sizeof(StreamMemory) + arguments.sort_bytes +
         static_cast<size_t>(arguments.teams) *
             (arguments.sets() * arguments.part_spans * StreamTile::sum_bytes +
              2 * arguments.stages * arguments.staging.panel_bytes);
}

// Fills in the shape of a block, and returns how many fit a multiprocessor.
int64_t shape_block(const Gpu& gpu, const Banks& banks, StreamArguments& arguments) {
  constexpr int largest_batch = 4;
  const Slots& slots = arguments.slots;
  const int spans = arguments.part_spans = divide_up(arguments.weights.spans, parts_of(banks.first));
  arguments.staging = staging_of(arguments.weights, kernels_of(banks.first.type), spans);
  arguments.counts_bytes = round_up(4 * (slots.experts + 1), 16);
  arguments.sort_bytes = arguments.counts_bytes + 2 * round_up(slots.tokens * slots.top_k, 32);
  arguments.teams = std::clamp(block_warps / spans, 1, StreamTile::most_teams);
  arguments.stages = 2;
  arguments.batch = std::min(spans, largest_batch);
  // All weights of a small matrix can be under way at once, with one block on each multiprocessor.
  const int64_t items = divide_up(slots.tokens, StreamTile::tokens) * arguments.strips;
  if (banks.first.rank == 2 && arguments.weights.spans <= block_warps &&
      items <= int64_t{StreamTile::most_stages} * arguments.teams * gpu.multiprocessors) {
    arguments.stages = StreamTile::most_stages;
    return 1;
  }
  return std::min<int64_t>(StreamTile::most_warps / (arguments.teams * spans),
                           gpu.multiprocessor_bytes() / (shared_bytes_of(arguments) + Gpu::reserved_bytes));
}

}  // namespace

bool suits_stream(const Gpu& gpu, const Tensor& bank) {
  return gpu.warpgroups && gpu.preference != Preference::token && is_quantized(bank.type) &&
         bank.columns() <= most_parts * block_warps * span_values;
}

int64_t stream_part_values(const Banks& banks) {
  const int64_t parts = parts_of(banks.first);
  return parts == 1 ? 0 : parts * (banks.up ? 2 : 1) * round_up(int64_t{banks.rows()}, 4);
}

// Partial sums take room, so long rows stream only while each expert has about one tile.
int64_t most_stream_slots(const Banks& banks) {
  if (parts_of(banks.first) == 1) return StreamTile::most_slots;
  return std::min<int64_t>(StreamTile::most_slots, std::max<int64_t>(4 * banks.experts(), 16));
}

bool uses_stream(const Gpu& gpu, const Banks& banks, const NormedInput& input, int64_t slots) {
  const int64_t experts = banks.experts();
  const int64_t strips = divide_up(banks.rows(), strip_rows_of(banks));
  const int64_t tiles = most_tiles(slots, experts);
  if (!suits_stream(gpu, banks.first) || slots > most_stream_slots(banks) ||
      experts > StreamTile::most_slots || tiles * strips > INT32_MAX ||
      stream_part_values(banks) > INT32_MAX / 4 || divide_up(banks.rows(), 512) > UINT16_MAX ||
      tiles / std::max(gpu.multiprocessors / parts_of(banks.first), 1) + 3 > StreamTile::most_block_tiles)
    return false;
  const Weights weights = weights_of(banks, warp_pairs, 1);
  const View& norm = input.norm_weight;
  if (!weights.whole_pieces || !input.x.vectors ||
      (norm.columns != 0 && !(norm.vectors && norm.type == Type::f32)))
    return false;
  if (gpu.preference == Preference::stream) return true;

  // It decodes an expert once for each tile. The tile kernel does so once in all, but moves fewer bytes a
  // second and takes about a microsecond for each span of a row, however few rows there are.
  const double load = expected_load(slots, experts);
  const double passes =
      experts == 1 ? divide_up(slots, StreamTile::tokens) : std::max(1.0, (load + 3.5) / StreamTile::tokens);
  const double all_strips = expected_experts(slots, experts) * static_cast<double>(strips);
  const double microseconds_a_pass =
      all_strips * weights.spans / (StreamTile::most_warps * gpu.multiprocessors);
  // Rows that are cut into parts come more slowly than the tile kernel's, if that has work for most of the
  // GPU. One tile of a dense matrix comes as fast, and suffers less when the clock drops.
  const double tile_items = all_strips * 2 * warp_pairs / (HopperTile::groups * HopperTile::group_rows);
  if (parts_of(banks.first) > 1 && (experts > 1 || slots > StreamTile::tokens) &&
      kernels_of(banks.first.type).aligned && tile_items >= 0.8 * gpu.multiprocessors)
    return false;
  // The tile kernel can cut dense rows into parts, and then wins unless the matrix is small.
  constexpr double most_bytes_of_passes = 44e6;
  const double bytes = all_strips * 2 * warp_pairs * static_cast<double>(weights.row_bytes);
  if (banks.first.rank == 2 && !banks.up && passes > 1 && passes * bytes > most_bytes_of_passes) return false;
  return passes * microseconds_a_pass <= std::max<double>(1.45 * microseconds_a_pass, weights.spans + 2);
}

void launch_stream_matmul(Launcher& launcher, const Banks& banks, const Tensor& out, float* part_sums,
                          StreamArguments arguments) {
  const Slots& slots = arguments.slots;
  const int64_t all_slots = int64_t{slots.tokens} * slots.top_k;
  const bool dense = banks.first.rank == 2;
  const int parts = parts_of(banks.first);
  arguments.weights = weights_of(banks, warp_pairs, 1);
  arguments.epilogue = epilogue_of(banks, out);
  arguments.strip_rows = strip_rows_of(banks);
  arguments.strips = divide_up(banks.rows(), arguments.strip_rows);
  arguments.read_once = !dense || all_slots <= StreamTile::tokens;
  arguments.top_k_reciprocal = divide_up(1 << 20, slots.top_k);
  arguments.has_extras =
      banks.first_bias || banks.up_bias || arguments.epilogue.scales.given || arguments.residual.columns != 0;
  const int64_t resident = shape_block(launcher.gpu(), banks, arguments);
  // The activations would queue behind the weights, unless those have a long start.
  arguments.first_stages = arguments.early && !dense ? arguments.stages : 1;
  const int64_t tiles =
      dense ? divide_up(all_slots, StreamTile::tokens) : most_tiles(all_slots, banks.experts());
  const int64_t runs =
      std::clamp<int64_t>(resident * launcher.gpu().multiprocessors / parts, 1,
                          std::max(divide_up(tiles * arguments.strips, arguments.teams), tiles));
  arguments.run_share = divide_up(int64_t{1} << 32, runs);

  SumPartsArguments finish{};
  if (parts > 1) {
    const Tensor sums =
        Tensor::dense(part_sums, Type::f32, {slots.tokens, slots.top_k, stream_part_values(banks)});
    const bool is_prepared = arguments.prepared.values != nullptr;
    finish = {view_of(sums),
              parts,
              slots,
              is_prepared ? NormedInput{} : NormedInput{arguments.x, arguments.norm_weight, arguments.eps},
              arguments.epilogue,
              arguments.residual,
              arguments.scale};
    arguments.part_columns = round_up(banks.rows(), 4);
    arguments.epilogue.out = finish.sums;
    arguments.epilogue.out.columns = banks.rows();
    arguments.residual = {};
  }
  launcher.launch(stream_kernel_of(banks.first.type),
                  {.blocks = blocks_of(parts, runs),
                   .threads = 32 * arguments.part_spans,
                   .shared_bytes = shared_bytes_of(arguments),
                   .teams = arguments.teams},
                  arguments);
  if (parts > 1) launch_sum_parts(launcher, finish);
}

}  // namespace gatefuse::cuda
