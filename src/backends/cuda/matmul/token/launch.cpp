// The shape of the token kernel's launch.

#include <algorithm>

#include "backends/cuda/matmul/matmul.h"

namespace gatefuse::cuda {

namespace {

constexpr int static_bytes = Gpu::reserved_bytes + sizeof(TokenMemory);
constexpr int granule_bytes = 128;  // in which shared memory is handed out

// The size of equal parts of `count`, none larger than `most`.
int even_part(int count, int most) { return divide_up(count, divide_up(count, std::max(most, 1))); }

struct Allowance {
  int bytes;
  int strips;
  int warps;
};

Rounds plan_rounds(const Weights& weights, const MatmulKernels& kernels, int slots, const Allowance& most) {
  Rounds rounds{};
  rounds.spans = even_part(weights.spans, std::min(most.bytes / (2 * warp_pairs * kernels.span_bytes),
                                                   most_token_warps * most_warp_units));
  rounds.staging = staging_of(weights, kernels, rounds.spans);
  const bool whole_rows = rounds.spans == weights.spans;
  const int room = most.bytes / (2 * rounds.staging.panel_bytes);
  const int most_steps = most_token_warps / rounds.spans;
  rounds.slots =
      whole_rows ? even_part(slots, std::min({room, most_parcels, most_steps * most_warp_units})) : 1;
  rounds.slot_reciprocal = divide_up(1 << 12, rounds.slots);
  if (rounds.slots == 1) {
    rounds.warp_units = most_warp_units;
    rounds.team_warps = divide_up(rounds.spans, rounds.warp_units);
    rounds.unit_bytes = kernels.span_bytes;
  } else {
    rounds.slot_step = even_part(rounds.slots, most_steps);
    rounds.warp_units = divide_up(rounds.slots, rounds.slot_step);
    rounds.team_warps = rounds.slot_step * rounds.spans;
    rounds.unit_bytes = rounds.slot_step * 2 * rounds.staging.panel_bytes;
  }

  const int most_in_one_round = std::min(
      {room / slots, most_parcels / slots, most.strips, most_strips, most_token_sums / rounds.team_warps});
  rounds.strips = whole_rows && rounds.slots == slots ? std::max(most_in_one_round, 1) : 1;
  rounds.teams = std::clamp(most.warps / rounds.team_warps, 1, rounds.strips);
  // A warp finishes two strips.
  rounds.strips = std::min(rounds.strips, 2 * rounds.teams * rounds.team_warps);
  for (int warp = 0; warp < rounds.teams * rounds.team_warps; ++warp) {
    const int member = warp % rounds.team_warps;
    const bool by_slots = rounds.slots != 1;
    rounds.roles[warp] = {
        static_cast<uint8_t>(warp / rounds.team_warps), static_cast<uint8_t>(member),
        static_cast<uint8_t>(by_slots ? member / rounds.spans : 0),
        static_cast<uint8_t>(by_slots ? member % rounds.spans : member * rounds.warp_units)};
  }
  return rounds;
}

// Returns the dynamic shared memory that a block needs.
int lay_out_memory(TokenArguments& arguments, int span_bytes) {
  const Rounds& rounds = arguments.rounds;
  const int sums = std::max(rounds.strips * rounds.team_warps * 2 * warp_pairs, few_experts);
  arguments.sums_offset = 2 * rounds.strips * rounds.slots * rounds.staging.panel_bytes;
  arguments.unwritten_offset = arguments.sums_offset + sums * static_cast<int>(sizeof(float));
  return arguments.unwritten_offset + (arguments.rehearses ? span_bytes + 32 : 0);
}

// Blocks that start early go wherever there is room, and two on one multiprocessor would take twice as long.
// So a block asks for over half of what is left by the kernel before it, if that is on every multiprocessor.
int bytes_to_fit_once(const Gpu& gpu, int held_bytes) {
  return (gpu.multiprocessor_bytes() - held_bytes) / 2 + 1 - static_bytes;
}

}  // namespace

Occupation launch_token_matmul(Launcher& launcher, const Banks& banks, const Tensor& out,
                               TokenArguments arguments, Occupation before) {
  const Gpu& gpu = launcher.gpu();
  const MatmulKernels kernels = kernels_of(banks.first.type);
  const Slots& slots = arguments.slots;
  const bool norms = arguments.norm_weight.columns != 0;
  const bool is_dense = slots.ids.columns == 0;
  const int block_slots = arguments.combines ? slots.top_k : 1;
  arguments.weights = weights_of(banks, warp_pairs, 1);
  arguments.epilogue = epilogue_of(banks, out);
  arguments.strip_rows = banks.up ? warp_pairs : 2 * warp_pairs;
  const int all_choices = slots.tokens * slots.top_k / block_slots;
  arguments.choices = Divisor::of(slots.top_k / block_slots);
  arguments.all_choices = Divisor::of(all_choices);

  // If all weights fit the GPU's shared memory beside the next kernel's, each multiprocessor gets one block,
  // which is called lone. Otherwise several small blocks hide each other's waits. Gate and up are two thirds
  // of an expert.
  const int strips = divide_up(banks.rows(), arguments.strip_rows);
  const int share = divide_up(strips, std::max(gpu.multiprocessors / all_choices, 1));
  const int64_t share_bytes = 2 * warp_pairs * arguments.weights.row_bytes * share * block_slots;
  const int lone_bytes =
      std::min(banks.up ? lone_gated_bytes : 108 * 1024, static_cast<int>(gpu.shared_bytes) - 8 * 1024);
  const bool follows_small_blocks = arguments.early && !is_dense && before.shared_bytes == 0;
  const bool is_lone = share == 1 || (share_bytes <= lone_bytes - lone_bytes / 32 && !follows_small_blocks);
  const Allowance most = is_lone ? Allowance{lone_bytes, share, most_token_warps}
                         : arguments.combines && gpu.warpgroups ? Allowance{90 * 1024, share, 8}
                                                                : Allowance{42 * 1024, share, 4};
  Rounds& rounds = arguments.rounds = plan_rounds(arguments.weights, kernels, block_slots, most);
  rounds.bulk = gpu.warpgroups && arguments.weights.whole_pieces;
  const int parcel_bytes = 2 * rounds.staging.panel_bytes;
  // A matmul that combines starts while the one before it still reads, so it takes less of the memory's
  // queue.
  const int bytes_under_way = (is_lone && (is_dense || !arguments.combines) ? 38
                               : arguments.combines && !is_dense            ? 21
                                                                            : 19) *
                              1024;
  rounds.parcels_under_way = std::max(is_lone ? 2 : 1, bytes_under_way / parcel_bytes);

  int64_t blocks = int64_t{all_choices} * divide_up(strips, rounds.strips);
  const bool starts_early = is_lone && gpu.dependent_launch && blocks <= gpu.multiprocessors &&
                            (arguments.early || arguments.routing.top_k != 0);
  // Without the room that Hopper has, a block starts only as the small ones before it end, too late to
  // rehearse.
  arguments.rehearses = starts_early && arguments.early && (gpu.warpgroups || !follows_small_blocks);
  arguments.rehearses_routing = starts_early && !arguments.early;
  int bytes = lay_out_memory(arguments, kernels.span_bytes);
  if (starts_early && is_dense) {
    // A model's projections. The one that norms fits once beside a down matmul, and gate and up beside the
    // other.
    bytes = std::max(bytes, norms ? 86 * 1024 : bytes_to_fit_once(gpu, 0) - granule_bytes - 1);
  } else if (starts_early) {
    const bool is_beside = before.shared_bytes + bytes + static_bytes <= gpu.multiprocessor_bytes();
    bytes = std::max(bytes, bytes_to_fit_once(gpu, is_beside ? before.shared_bytes : 0));
    // These weights are needed later than those of the kernel before, which should have the memory first.
    constexpr double with_its_start = 1.3;  // of the time that its bytes take
    if (is_beside && gpu.bytes_a_nanosecond > 0)
      rounds.delay = static_cast<int>(with_its_start * static_cast<double>(before.weight_bytes) /
                                      gpu.bytes_a_nanosecond);
  }
  if (starts_early && !norms) blocks = gpu.multiprocessors;
  launcher.launch(
      norms ? kernels.normed_token : kernels.token,
      {blocks_of(blocks), 32 * (rounds.teams * rounds.team_warps + 2), static_cast<size_t>(bytes)},
      arguments);
  if (!starts_early || norms) return {};
  return {round_up(bytes + static_bytes, granule_bytes), share_bytes / share * strips * all_choices};
}

}  // namespace gatefuse::cuda
