#include "backends/cuda/matmul/stream/shape.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "backends/cuda/matmul/load.h"

namespace gatefuse::cuda {

namespace {

constexpr int half_block = StreamTile::most_multipliers / 2;

class Member {
 public:
  Member(const Banks& banks, StreamArguments& arguments)
      : banks_(&banks),
        arguments_(&arguments),
        slots_(int64_t{arguments.slots.tokens} * arguments.slots.top_k),
        tiles_(is_dense() ? divide_up(slots_, StreamTile::tokens)
                          : most_stream_tiles(slots_, banks.experts())) {}

  StreamArguments& arguments() const { return *arguments_; }
  bool is_dense() const { return banks_->first.rank == 2; }
  int64_t most_tiles() const { return tiles_; }
  int64_t most_strips() const { return tiles_ * strips_of(*banks_); }
  int64_t most_items() const { return tiles_ * arguments_->bands; }

  // Routing that is not uniform takes fewer experts. So a dense matmul beside a routed one counts double.
  double expected_bytes() const {
    const double tiles =
        is_dense() ? 2 * static_cast<double>(tiles_) : expected_experts(slots_, banks_->experts());
    return tiles * arguments_->bands * arguments_->staging.panel_bytes;
  }

  size_t shared_bytes() const {
    const StreamArguments& own = *arguments_;
    return sizeof(StreamMemory) + own.sort_bytes + own.sums_bytes + own.kept_bytes +
           size_t{1} * own.stages * stage_bytes();
  }

  // With the least memory that it can do with.
  void set_teams(int teams) const {
    StreamArguments& own = *arguments_;
    own.teams = teams;
    own.teams_reciprocal = divide_up(1 << 16, teams);
    own.multipliers = teams * own.part_spans;
    own.weights = weights_of(*banks_, teams * warp_pairs, 1);
    own.band_rows = teams * strip_rows_of(*banks_);
    own.bands = divide_up(banks_->rows(), own.band_rows);
    own.tile_cost = is_dense() ? 0 : std::min(4, own.bands / 8);
    own.shift_varies = std::ranges::any_of(
        own.weights.sides, [&](const Side& side) { return side.stride * own.band_rows % 16 != 0; });
    own.staging = staging_of(own.weights, kernels_of(own.format), own.part_spans);
    own.staging.panel_bytes += round_up((teams - 1) * warp_pairs * own.staging.pitch, 16);
    own.kept_bytes = own.keeps_inputs ? input_bytes(own.slots.tokens) : 0;
    own.stages = 2;
    hold(1);
  }

  void set_runs(int64_t runs) const {
    arguments_->runs = static_cast<int>(runs);
    arguments_->run_share = divide_up(int64_t{1} << 32, runs);
  }

  // Shares out a block's memory. A deep ring would only keep all other loads waiting, so the sums get the
  // rest.
  void fill(size_t room, int blocks) const {
    constexpr int ring_bytes = 80 * 1024;  // of a multiprocessor
    constexpr int most_held_bands = 32;
    StreamArguments& own = *arguments_;
    const auto items =
        static_cast<int>(std::min<int64_t>(divide_up(most_items(), own.runs), most_held_bands));
    const int least_stages = shared_bytes() <= room ? 2 : 1;
    hold(std::min(items, 2));
    own.stages = std::min(items, std::clamp(ring_bytes / blocks / stage_bytes(), 3, StreamTile::most_stages));
    while (own.stages > least_stages && shared_bytes() > room) --own.stages;
    hold(items);
    while (own.held_bands > 1 && shared_bytes() > room) hold(own.held_bands - 1);
    // The activations would queue behind more.
    own.first_stages = own.keeps_inputs ? INT32_MAX : 2;
  }

 private:
  int stage_bytes() const { return 2 * arguments_->staging.panel_bytes; }
  int input_bytes(int64_t tokens) const {
    return static_cast<int>(std::min<int64_t>(tokens, StreamTile::tokens)) * arguments_->part_spans *
           StreamTile::sum_bytes;
  }
  void hold(int bands) const {
    StreamArguments& own = *arguments_;
    own.held_bands = bands;
    own.sums_bytes =
        std::max(bands * own.multipliers * StreamTile::sum_bytes, own.keeps_inputs ? 0 : input_bytes(slots_));
  }

  const Banks* banks_;
  StreamArguments* arguments_;
  int64_t slots_;
  int64_t tiles_;
};

// Each further run goes to the member whose blocks have the most to read.
void share_runs(std::span<const Member> members, int64_t runs) {
  if (members.size() == 1)
    return members.front().set_runs(std::clamp<int64_t>(runs, 1, members.front().most_items()));
  const auto bytes_to_read = [](const Member& member) {
    return member.arguments().runs < member.most_items() ? member.expected_bytes() / member.arguments().runs
                                                         : 0;
  };
  for (const Member& member : members) {
    member.set_runs(divide_up(member.most_tiles(), StreamTile::most_block_tiles - 3));
    runs -= member.arguments().runs;
  }
  for (; runs > 0; --runs) {
    const Member& slowest = *std::ranges::max_element(members, {}, bytes_to_read);
    if (bytes_to_read(slowest) != 0) slowest.set_runs(slowest.arguments().runs + 1);
  }
}

struct Occupancy {
  int multipliers;  // the most in a block
  int blocks = 1;   // on a multiprocessor
  int shares = 1;   // of its memory, of which a block takes one
};

Occupancy choose_occupancy(const Gpu& gpu, std::span<const Member> members, int parts) {
  const Member& first = members.front();
  const int spans = first.arguments().part_spans;
  int64_t strips = 0;
  for (const Member& member : members) strips += member.most_strips();
  // If all weights can be under way at once, one small block leaves room for the kernels around it.
  constexpr int64_t few_products = 20;  // of a strip and a span, on a multiprocessor
  if (first.is_dense() && strips * spans * parts <= few_products * gpu.multiprocessors)
    return {half_block, 1, 2};
  // One of two blocks multiplies while the other finishes sums or takes up a tile.
  if (half_block % spans <= 1) return {half_block, 2, 2};
  return {StreamTile::roomy_multipliers};
}

}  // namespace

Grid shape_group(const Gpu& gpu, std::span<const StreamMatmul> matmuls, int parts, StreamGroup& group) {
  std::vector<Member> members;
  members.reserve(matmuls.size());
  for (const StreamMatmul& matmul : matmuls)
    members.emplace_back(matmul.banks, group.members[members.size()]);
  const StreamArguments& first = members.front().arguments();
  Occupancy occupancy = choose_occupancy(gpu, members, parts);
  int teams = std::clamp(occupancy.multipliers / first.part_spans, 1, StreamTile::most_teams);
  // Less what a small kernel needs to start early.
  const auto room = [&] {
    return static_cast<size_t>((gpu.multiprocessor_bytes() - 2 * Gpu::reserved_bytes) / occupancy.shares -
                               Gpu::reserved_bytes);
  };
  const auto all_fit = [&] {
    for (const Member& member : members) member.set_teams(teams);
    return std::ranges::all_of(members,
                               [&](const Member& member) { return member.shared_bytes() <= room(); });
  };
  if (first.part_spans > half_block || !all_fit()) occupancy.blocks = occupancy.shares = 1;
  while (!all_fit() && teams > 1) --teams;
  share_runs(members, occupancy.blocks * gpu.multiprocessors / parts);

  // A warp starts one copy at a time, so many single rows take more of them.
  // So do pieces, where a block has the multiprocessor to itself.
  const bool takes_many = gpu.warpgroups
                              ? !first.staging.packed && teams > 1 && first.multipliers > half_block
                              : occupancy.shares == 1;
  const int copiers = takes_many ? StreamTile::most_copiers : 2;
  Grid grid{.blocks = blocks_of(parts, 0), .threads = 32 * (first.multipliers + copiers)};
  std::ranges::fill(group.first_runs, UINT32_MAX);
  for (size_t i = 0; i < members.size(); ++i) {
    StreamArguments& arguments = members[i].arguments();
    arguments.bulk = gpu.warpgroups;
    arguments.copiers = arguments.bulk && arguments.staging.packed ? 2 : copiers;
    members[i].fill(room(), occupancy.blocks);
    group.first_runs[i] = std::exchange(grid.blocks.y, grid.blocks.y + arguments.runs);
    grid.shared_bytes = std::max(grid.shared_bytes, members[i].shared_bytes());
  }
  return grid;
}

}  // namespace gatefuse::cuda
