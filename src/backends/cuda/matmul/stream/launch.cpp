// Where the stream kernel serves, and the shape of its launch.

#include <algorithm>
#include <optional>
#include <vector>

#include "backends/cuda/matmul/load.h"
#include "backends/cuda/matmul/matmul.h"
#include "backends/cuda/matmul/stream/group.h"

namespace gatefuse::cuda {

namespace {

// Small blocks start sooner, and leave room for their neighbours in the stream to start early.
constexpr int block_warps = 8;
constexpr int most_parts = 16;

int strip_rows_of(const Banks& banks) { return banks.up ? warp_pairs : 2 * warp_pairs; }
int spans_of(const Tensor& bank) { return static_cast<int>(divide_up(bank.columns(), span_values)); }

int parts_of(const Tensor& bank) {
  const int spans = spans_of(bank);
  if (spans <= StreamTile::most_warps) return 1;
  // Two teams of half a block leave no warp idle, which pays unless the parts become many.
  constexpr int half_block = block_warps / 2;
  const bool halves = bank.rank == 2 && spans % block_warps == half_block && spans < 4 * block_warps;
  return divide_up(spans, halves ? half_block : block_warps);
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

// A matmul whose arguments lack only its runs.
struct ShapedMatmul {
  ShapedMatmul(const Gpu& gpu, const StreamMatmul& matmul);

  void set_runs(int64_t runs) {
    arguments.runs = static_cast<int>(runs);
    arguments.run_share = divide_up(int64_t{1} << 32, runs);
  }

  Grid grid() const {
    return {.blocks = blocks_of(parts, arguments.runs),
            .threads = 32 * arguments.part_spans,
            .shared_bytes = shared_bytes_of(arguments),
            .teams = arguments.teams};
  }

  StreamArguments arguments;
  int parts;
  int64_t resident_runs = 0;  // that the GPU has room for
  int64_t most_runs = 0;
  std::optional<SumPartsArguments> finish;
};

ShapedMatmul::ShapedMatmul(const Gpu& gpu, const StreamMatmul& matmul)
    : arguments(matmul.arguments), parts(parts_of(matmul.banks.first)) {
  const Banks& banks = matmul.banks;
  const Slots& slots = arguments.slots;
  const int64_t all_slots = int64_t{slots.tokens} * slots.top_k;
  const bool dense = banks.first.rank == 2;
  arguments.weights = weights_of(banks, warp_pairs, 1);
  arguments.epilogue = epilogue_of(banks, matmul.out);
  arguments.strip_rows = strip_rows_of(banks);
  arguments.strips = divide_up(banks.rows(), arguments.strip_rows);
  arguments.read_once = !dense || all_slots <= StreamTile::tokens;
  arguments.top_k_reciprocal = divide_up(1 << 20, slots.top_k);
  arguments.has_extras =
      banks.first_bias || banks.up_bias || arguments.epilogue.scales.given || arguments.residual.columns != 0;
  resident_runs = shape_block(gpu, banks, arguments) * gpu.multiprocessors / parts;
  // The activations would queue behind the weights, unless those have a long start.
  arguments.first_stages = arguments.early && !dense ? arguments.stages : 1;
  const int64_t tiles =
      dense ? divide_up(all_slots, StreamTile::tokens) : most_tiles(all_slots, banks.experts());
  most_runs = std::max(divide_up(tiles * arguments.strips, arguments.teams), tiles);
  if (parts == 1) return;

  const Tensor sums =
      Tensor::dense(matmul.part_sums, Type::f32, {slots.tokens, slots.top_k, stream_part_values(banks)});
  const bool is_prepared = arguments.prepared.values != nullptr;
  finish = {view_of(sums),
            parts,
            slots,
            is_prepared ? NormedInput{} : NormedInput{arguments.x, arguments.norm_weight, arguments.eps},
            arguments.epilogue,
            arguments.residual,
            arguments.scale};
  arguments.part_columns = round_up(banks.rows(), 4);
  arguments.epilogue.out = view_of(sums);
  arguments.epilogue.out.columns = banks.rows();
  arguments.residual = {};
}

// Each further run goes to the member whose blocks have the most to read.
void share_runs(std::span<ShapedMatmul> members) {
  const auto bytes_to_read = [](const ShapedMatmul& member) {
    const StreamArguments& arguments = member.arguments;
    return arguments.runs < member.most_runs
               ? divide_up(member.most_runs, arguments.runs) * arguments.staging.panel_bytes
               : 0;
  };
  for (ShapedMatmul& member : members) member.set_runs(1);
  const int64_t room = std::ranges::min_element(members, {}, &ShapedMatmul::resident_runs)->resident_runs;
  for (int64_t runs = std::ssize(members); runs < room; ++runs) {
    ShapedMatmul& slowest = *std::ranges::max_element(members, {}, bytes_to_read);
    if (bytes_to_read(slowest) != 0) slowest.set_runs(slowest.arguments.runs + 1);
  }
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

bool gains_from_group(const Banks& banks, int tokens) {
  return parts_of(banks.first) > 1 && tokens <= StreamTile::tokens;
}

void launch_stream_matmul(Launcher& launcher, const StreamMatmul& matmul) {
  ShapedMatmul shaped(launcher.gpu(), matmul);
  shaped.set_runs(std::clamp<int64_t>(shaped.resident_runs, 1, shaped.most_runs));
  launcher.launch(stream_kernel_of(matmul.banks.first.type), shaped.grid(), shaped.arguments);
  if (shaped.finish) launch_sum_parts(launcher, {&*shaped.finish, 1});
}

void launch_stream_group(Launcher& launcher, std::span<const StreamMatmul> matmuls) {
  if (matmuls.empty()) return;
  if (matmuls.size() == 1) return launch_stream_matmul(launcher, matmuls.front());
  std::vector<ShapedMatmul> members;
  members.reserve(matmuls.size());
  for (const StreamMatmul& matmul : matmuls) members.emplace_back(launcher.gpu(), matmul);
  share_runs(members);

  StreamGroup group{};
  std::ranges::fill(group.first_runs, UINT32_MAX);
  Grid grid = members.front().grid();
  grid.blocks.y = 0;
  std::vector<SumPartsArguments> finishes;
  for (size_t i = 0; i < members.size(); ++i) {
    const ShapedMatmul& member = members[i];
    group.first_runs[i] = grid.blocks.y;
    group.formats[i] = matmuls[i].banks.first.type;
    group.members[i] = member.arguments;
    grid.blocks.y += member.arguments.runs;
    grid.shared_bytes = std::max(grid.shared_bytes, member.grid().shared_bytes);
    if (member.finish) finishes.push_back(*member.finish);
  }
  launcher.launch(stream_group_kernel(), grid, group);
  launch_sum_parts(launcher, finishes);
}

}  // namespace gatefuse::cuda
