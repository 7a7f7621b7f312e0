// The shape of the token kernel's launch.

#include <algorithm>

#include "backends/cuda/matmul/matmul.h"

namespace gatefuse::cuda {

namespace {

// The size of equal parts of `count`, none larger than `most`.
int even_part(int count, int most) { return divide_up(count, divide_up(count, most)); }

Rounds plan_rounds(const Gpu& gpu, const Weights& weights, int span_bytes, int slots, int most_bytes,
                   int warp_spans) {
  const int most_units =
      std::clamp(most_bytes / (2 * warp_pairs * span_bytes), 1, most_token_warps * warp_spans);
  Rounds rounds{};
  rounds.spans = even_part(weights.spans, most_units);
  rounds.warp_spans = even_part(rounds.spans, warp_spans);
  rounds.slot_warps = divide_up(rounds.spans, rounds.warp_spans);
  rounds.warp_reciprocal = divide_up(1 << 8, rounds.slot_warps);
  const bool whole_rows = rounds.spans == weights.spans;
  rounds.packed = whole_rows && weights.whole_pieces && weights.sides[0].stride == weights.row_bytes &&
                  weights.sides[1].stride == weights.row_bytes;
  // A row apart from the others gets room for its shift, and a pitch that spreads a warp over the banks.
  rounds.pitch = rounds.packed ? static_cast<int>(weights.row_bytes)
                               : round_up(rounds.spans * span_bytes + 15 - 32, 64) + 32;
  rounds.panel_bytes = round_up(warp_pairs * rounds.pitch + 15, 16);
  const int most_slots = std::min({most_units / weights.spans, most_token_warps / rounds.slot_warps,
                                   std::max(most_bytes / (2 * rounds.panel_bytes), 1)});
  rounds.slots = whole_rows ? even_part(slots, most_slots) : 1;
  rounds.bulk = gpu.warpgroups && weights.whole_pieces && tune("BULK", 1);
  rounds.read_once = tune("TOKEN_ONCE", 1);
  return rounds;
}

}  // namespace

void launch_token_matmul(Launcher& launcher, const Banks& banks, const Tensor& out,
                         TokenArguments arguments) {
  const Gpu& gpu = launcher.gpu();
  const MatmulKernels kernels = kernels_of(banks.first.type);
  arguments.weights = weights_of(banks, warp_pairs, 1);
  arguments.epilogue = epilogue_of(banks, out);
  const Slots& slots = arguments.slots;
  const int block_rows = banks.up ? warp_pairs : 2 * warp_pairs;
  const int row_blocks = divide_up(banks.rows(), block_rows);
  const int choices = arguments.combines ? 1 : slots.top_k;
  const bool has_few_blocks = int64_t{row_blocks} * slots.tokens * choices <= 2 * gpu.multiprocessors;

  // Blocks hide each other's waits. A lone one must have all its weights under way at once.
  const int most_bytes = tune(arguments.combines ? "DOWN_KB" : "UP_KB", has_few_blocks ? 82 : 41) * 1024;
  arguments.rounds = plan_rounds(
      gpu, arguments.weights, kernels.span_bytes, arguments.combines ? slots.top_k : 1, most_bytes,
      tune(arguments.combines ? "DOWN_UNITS" : "UP_UNITS", arguments.combines ? 3 : 2));
  const int warps = arguments.rounds.slots * arguments.rounds.slot_warps;
  arguments.stamp = tune(arguments.combines ? "DOWN_STAMP" : "UP_STAMP", 0);
  // The last row may end within a span, whose rest is read and ignored.
  const size_t shared_bytes = 2 * arguments.rounds.slots * arguments.rounds.panel_bytes + kernels.span_bytes;

  for (int first = 0; first < row_blocks; first += UINT16_MAX) {
    arguments.first_row = first * block_rows;
    const dim3 blocks(choices, slots.tokens, std::min(row_blocks - first, UINT16_MAX));
    launcher.launch(kernels.token, {blocks, 32 * warps, shared_bytes}, arguments);
  }
}

}  // namespace gatefuse::cuda
