// Where the stream kernel serves, and its launch.

#include <algorithm>
#include <utility>
#include <vector>

#include "backends/cuda/matmul/load.h"
#include "backends/cuda/matmul/stream/shape.h"

namespace gatefuse::cuda {

namespace {

constexpr int long_part_spans = 8;
constexpr int short_part_spans = 4;
constexpr int most_spans = 128;

// Of rows that are too long for a team.
int parts_of(const Gpu& gpu, const Tensor& bank) {
  const int spans = spans_of(bank);
  // Only Hopper has the shared memory for more than a long part.
  if (spans <= (gpu.warpgroups ? StreamTile::most_multipliers : long_part_spans)) return 1;
  if (bank.rank != 2 || (!gpu.warpgroups && spans > 8 * long_part_spans))
    return divide_up(spans, long_part_spans);
  // Very long rows take one team of a roomy block, and others two teams if those divide them.
  constexpr int roomy_part_spans = 6;
  if (spans > 8 * long_part_spans) return divide_up(spans, StreamTile::roomy_multipliers);
  if (spans % roomy_part_spans == 0) return spans / roomy_part_spans;
  // Short parts leave no warp idle, which pays unless they become many.
  const bool are_short = spans % long_part_spans == short_part_spans && spans < 4 * long_part_spans;
  return divide_up(spans, are_short ? short_part_spans : long_part_spans);
}

// Each block reads the activations of its part. If a small matmul has many, that takes longer than its
// products, and than a launch that adds up short parts.
int parts_for_many_tokens(const Gpu& gpu, const Tensor& bank, int64_t strips) {
  const int spans = spans_of(bank);
  constexpr int64_t most_products = 32;  // of a strip and a span, on a multiprocessor
  const bool cuts = bank.rank == 2 && parts_of(gpu, bank) == 1 && spans > long_part_spans &&
                    strips * spans <= most_products * gpu.multiprocessors;
  return cuts ? divide_up(spans, short_part_spans) : parts_of(gpu, bank);
}

int parts_of(const Gpu& gpu, std::span<const StreamMatmul> matmuls) {
  const StreamMatmul& first = matmuls.front();
  const int tokens = first.arguments.slots.tokens;
  if (tokens <= StreamTile::tokens / 2 || tokens > StreamTile::tokens)
    return parts_of(gpu, first.banks.first);
  int64_t strips = 0;
  for (const StreamMatmul& matmul : matmuls) strips += strips_of(matmul.banks);
  return parts_for_many_tokens(gpu, first.banks.first, strips);
}

// Of a slot's row of partial sums.
int64_t part_values(const Banks& banks, int64_t parts) {
  return parts == 1 ? 0 : parts * (banks.up ? 2 : 1) * round_up(int64_t{banks.rows()}, 4);
}

// Partial sums take room, so long rows stream only while each expert has about one tile.
int64_t most_slots(const Gpu& gpu, const Banks& banks) {
  if (parts_of(gpu, banks.first) == 1) return StreamTile::most_slots;
  return std::min<int64_t>(StreamTile::most_slots,
                           std::max<int64_t>(4 * banks.experts(), gpu.warpgroups ? 16 : 32));
}

// All but what depends on the shape of the blocks.
StreamArguments arguments_of(const StreamMatmul& matmul, int parts) {
  const Banks& banks = matmul.banks;
  StreamArguments arguments = matmul.arguments;
  const int slots = arguments.slots.tokens * arguments.slots.top_k;
  const auto is_f32 = [](const View& view) { return view.type == Type::f32; };
  const bool has_residual = arguments.residual.columns != 0;
  arguments.epilogue = epilogue_of(banks, matmul.out);
  arguments.scale = has_residual ? arguments.scale : 1;
  arguments.format = banks.first.type;
  arguments.has_extras = banks.first_bias || banks.up_bias || arguments.epilogue.scales.given || has_residual;
  arguments.has_f32_extras =
      is_f32(arguments.residual) && std::ranges::all_of(arguments.epilogue.biases, is_f32);
  arguments.read_once = banks.first.rank != 2 || slots <= StreamTile::tokens;
  arguments.span_bytes = kernels_of(arguments.format).span_bytes;
  arguments.part_spans = divide_up(spans_of(banks.first), parts);
  arguments.counts_bytes = round_up(4 * (arguments.slots.experts + 1), 16);
  arguments.sort_bytes = arguments.counts_bytes + 2 * round_up(slots, 32);
  arguments.top_k_reciprocal = divide_up(1 << 20, arguments.slots.top_k);
  arguments.part_spans_reciprocal = divide_up(1 << 16, arguments.part_spans);
  return arguments;
}

// Has the kernel store plain sums, and returns what finishes them.
SumPartsArguments leave_to_sum(const StreamMatmul& matmul, int parts, StreamArguments& arguments) {
  const Slots& slots = arguments.slots;
  const View sums = view_of(Tensor::dense(matmul.part_sums, Type::f32,
                                          {slots.tokens, slots.top_k, part_values(matmul.banks, parts)}));
  const SumPartsArguments finish{sums,
                                 parts,
                                 slots,
                                 {arguments.x, arguments.norm_weight, arguments.eps},
                                 arguments.epilogue,
                                 arguments.residual,
                                 arguments.scale};
  arguments.part_columns = round_up(matmul.banks.rows(), 4);
  arguments.epilogue.out = sums;
  arguments.epilogue.out.columns = matmul.banks.rows();
  arguments.has_extras = false;
  return finish;
}

}  // namespace

bool suits_stream(const Gpu& gpu, const Tensor& bank) {
  return gpu.preference != Preference::token && is_quantized(bank.type) &&
         bank.columns() <= most_spans * span_values;
}

int64_t stream_part_values(const Gpu& gpu, const Banks& banks, int64_t slots) {
  const int short_parts = parts_for_many_tokens(gpu, banks.first, strips_of(banks));
  return std::max(std::min(slots, most_slots(gpu, banks)) * part_values(banks, parts_of(gpu, banks.first)),
                  std::min<int64_t>(slots, StreamTile::tokens) * part_values(banks, short_parts));
}

bool uses_stream(const Gpu& gpu, const Banks& banks, const NormedInput& input, int64_t slots) {
  const int64_t experts = banks.experts();
  const int64_t strips = strips_of(banks);
  const int64_t tiles = most_stream_tiles(slots, experts);
  if (!suits_stream(gpu, banks.first) || slots > most_slots(gpu, banks) || experts > StreamTile::most_slots ||
      tiles * strips > INT32_MAX || part_values(banks, parts_of(gpu, banks.first)) > INT32_MAX / 4 ||
      divide_up(banks.rows(), 512) > UINT16_MAX ||
      tiles / std::max(gpu.multiprocessors / parts_of(gpu, banks.first), 1) + 3 >
          StreamTile::most_block_tiles)
    return false;
  const Weights weights = weights_of(banks, warp_pairs, 1);
  const View& norm = input.norm_weight;
  if (!weights.whole_pieces || !input.x.vectors ||
      std::ranges::any_of(weights.sides,
                          [](const Side& side) { return !std::in_range<int>(2 * side.stride); }) ||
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
      all_strips * weights.spans / (StreamTile::most_multipliers * gpu.multiprocessors);
  // The general tile kernel is slower still, and cuts no rows into parts.
  if (!gpu.warpgroups)
    return passes * microseconds_a_pass <=
           std::max<double>(1.7 * microseconds_a_pass, 1.5 * weights.spans + 2);
  // Rows that are cut into parts come more slowly than the tile kernel's, if that has work for most of the
  // GPU. One tile of a dense matrix comes as fast, and suffers less when the clock drops.
  const double tile_items = all_strips * 2 * warp_pairs / (HopperTile::groups * HopperTile::group_rows);
  if (parts_of(gpu, banks.first) > 1 && (experts > 1 || slots > StreamTile::tokens) &&
      kernels_of(banks.first.type).aligned && tile_items >= 0.8 * gpu.multiprocessors)
    return false;
  // The tile kernel can cut dense rows into parts, and then wins unless the matrix is small.
  constexpr double most_bytes_of_passes = 44e6;
  const double bytes = all_strips * 2 * warp_pairs * static_cast<double>(weights.row_bytes);
  if (banks.first.rank == 2 && !banks.up && passes > 1 && passes * bytes > most_bytes_of_passes) return false;
  return passes * microseconds_a_pass <= std::max<double>(1.45 * microseconds_a_pass, weights.spans + 2);
}

bool joins_routed_stream(const Gpu& gpu, const Banks& dense, const Banks& routed) {
  return dense.first.columns() == routed.first.columns() && parts_of(gpu, routed.first) == 1;
}

void launch_stream_matmuls(Launcher& launcher, std::span<const StreamMatmul> matmuls) {
  if (matmuls.empty()) return;
  const int parts = parts_of(launcher.gpu(), matmuls);
  StreamGroup group{};
  std::vector<SumPartsArguments> finishes;
  for (size_t i = 0; i < matmuls.size(); ++i) {
    group.members[i] = arguments_of(matmuls[i], parts);
    if (parts > 1) finishes.push_back(leave_to_sum(matmuls[i], parts, group.members[i]));
  }
  const Grid grid = shape_group(launcher.gpu(), matmuls, parts, group);
  launcher.launch(stream_kernel(), grid, group);
  if (parts > 1) launch_sum_parts(launcher, finishes);
}

}  // namespace gatefuse::cuda
