// The shape of the token kernel's launch.

#include <algorithm>

#include "backends/cuda/matmul/matmul.h"

namespace gatefuse::cuda {

namespace {

// The size of equal parts of `count`, none larger than `most`.
int even_part(int count, int most) { return divide_up(count, divide_up(count, std::max(most, 1))); }

struct Allowance {
  int bytes;
  int strips;
  int warps;
  int warp_spans;
};

Rounds plan_rounds(const Weights& weights, int span_bytes, int slots, int held_spans, const Allowance& most) {
  Rounds rounds{};
  rounds.spans = even_part(
      weights.spans, std::min(most.bytes / (2 * warp_pairs * span_bytes), most_token_warps * held_spans));
  const bool whole_rows = rounds.spans == weights.spans;
  rounds.packed = whole_rows && weights.whole_pieces && weights.sides[0].stride == weights.row_bytes &&
                  weights.sides[1].stride == weights.row_bytes;
  // A row apart from the others gets room for its shift, and a pitch that spreads a warp over the banks.
  rounds.pitch = rounds.packed ? static_cast<int>(weights.row_bytes)
                               : round_up(rounds.spans * span_bytes + 15 - 32, 64) + 32;
  rounds.panel_bytes = panel_bytes_of(rounds.pitch, rounds.spans * span_bytes);
  const int room = most.bytes / (2 * rounds.panel_bytes);

  const int fewest_slot_warps = divide_up(rounds.spans, held_spans);
  rounds.slots = whole_rows ? even_part(slots, std::min(room, most_token_warps / fewest_slot_warps)) : 1;
  rounds.strips =
      whole_rows && rounds.slots == slots
          ? std::clamp(std::min(std::min(room, most_parcels) / slots, most.strips), 1, most_strips)
          : 1;
  rounds.warp_spans = divide_up(
      rounds.spans, std::min(divide_up(rounds.spans, most.warp_spans), most_token_warps / rounds.slots));
  const int slot_warps = divide_up(rounds.spans, rounds.warp_spans);
  rounds.slot_reciprocal = divide_up(1 << 12, rounds.slots);
  rounds.team_warps = rounds.slots * slot_warps;
  rounds.strips = std::min(rounds.strips, most_token_sums / rounds.team_warps);
  rounds.teams = std::clamp(most.warps / rounds.team_warps, 1, rounds.strips);
  // A warp finishes two strips.
  rounds.strips = std::min(rounds.strips, 2 * rounds.teams * rounds.team_warps);
  for (int warp = 0; warp < rounds.teams * rounds.team_warps; ++warp) {
    const int member = warp % rounds.team_warps;
    rounds.roles[warp] = {static_cast<uint8_t>(warp / rounds.team_warps), static_cast<uint8_t>(member),
                          static_cast<uint8_t>(member / slot_warps),
                          static_cast<uint8_t>(member % slot_warps * rounds.warp_spans)};
  }
  return rounds;
}

}  // namespace

void launch_token_matmul(Launcher& launcher, const Banks& banks, const Tensor& out,
                         TokenArguments arguments) {
  const Gpu& gpu = launcher.gpu();
  const MatmulKernels kernels = kernels_of(banks.first.type);
  arguments.weights = weights_of(banks, warp_pairs, 1);
  arguments.epilogue = epilogue_of(banks, out);
  arguments.strip_rows = banks.up ? warp_pairs : 2 * warp_pairs;
  const bool norms = arguments.norm_weight.columns != 0;
  const Slots& slots = arguments.slots;
  const int strips = divide_up(banks.rows(), arguments.strip_rows);
  const int choices = arguments.combines ? 1 : slots.top_k;
  const int block_slots = arguments.combines ? slots.top_k : 1;

  // If all weights fit the GPU's shared memory beside the next kernel's, each multiprocessor gets one block.
  // Otherwise several small blocks hide each other's waits.
  const int lone_bytes = std::min(109 * 1024, static_cast<int>(gpu.shared_bytes) - 6 * 1024);
  const int share = divide_up(strips, std::max(gpu.multiprocessors / (slots.tokens * choices), 1));
  const bool is_lone =
      share == 1 || 2 * warp_pairs * arguments.weights.row_bytes * share * block_slots <= lone_bytes;
  const int warp_spans = arguments.combines ? 3 : 2;
  const Allowance most = is_lone ? Allowance{lone_bytes, share, most_token_warps, warp_spans}
                                 : Allowance{42 * 1024, share, 4, warp_spans};
  Rounds& rounds = arguments.rounds = plan_rounds(arguments.weights, kernels.span_bytes, block_slots,
                                                  norms ? most_normed_spans : most_warp_spans, most);
  rounds.bulk = gpu.warpgroups && arguments.weights.whole_pieces;
  // A matmul that combines starts while the one before it still reads, so it takes less of the memory's
  // queue.
  const int kilobytes_under_way = arguments.combines ? (is_lone ? 21 : 14) : (is_lone ? 38 : 19);
  rounds.parcels_under_way = std::max(1, kilobytes_under_way * 1024 / (2 * rounds.panel_bytes));
  size_t shared_bytes = static_cast<size_t>(2 * rounds.strips * rounds.slots) * rounds.panel_bytes;
  // With less, two early blocks could share a multiprocessor and leave another idle.
  if (is_lone && arguments.early && gpu.warpgroups) shared_bytes = std::max<size_t>(shared_bytes, 110 * 1024);

  const int row_blocks = divide_up(strips, rounds.strips);
  for (int first = 0; first < row_blocks; first += UINT16_MAX) {
    arguments.first_strip = first * rounds.strips;
    const dim3 blocks(choices, slots.tokens, std::min(row_blocks - first, UINT16_MAX));
    launcher.launch(norms ? kernels.normed_token : kernels.token,
                    {blocks, 32 * (rounds.teams * rounds.team_warps + 1), shared_bytes}, arguments);
  }
}

}  // namespace gatefuse::cuda
