// The transposed matmul as a sequence of kernels. The matrix units read their right operand in either
// direction, so rows that were decoded into shared memory need no transposing.

#include <algorithm>

#include "backends/cuda/matmul/banks.h"
#include "backends/cuda/moe/stages.h"
#include "backends/cuda/operators.h"
#include "backends/cuda/transposed/arguments.h"

namespace gatefuse::cuda {

namespace {

using Shape = TransposedTile;

constexpr int64_t most_parts = 32;
constexpr int least_part_stages = 4;

Activations prepare(Launcher& launcher, const TransposedMatmul& call) {
  const Tensor& x = call.x;
  const int row_values = round_up(static_cast<int>(x.columns()), span_values);
  const Activations prepared{launcher.arena().take<uint16_t>(x.rows() * row_values),
                             launcher.arena().take<float>(x.rows()), row_values, x.rank == 3,
                             Order::sequential};
  launch_prepare(launcher, {{view_of(x)}, x.rank == 3 ? static_cast<int>(x.shape[1]) : 1, prepared},
                 static_cast<int>(x.shape[0]));
  return prepared;
}

// Cuts the rows into as many parts as give the idle multiprocessors work.
void choose_parts(const Gpu& gpu, int64_t tiles, TransposedArguments& arguments) {
  const int stages = divide_up(arguments.rows, Shape::rows);
  const auto parts = static_cast<int>(std::clamp<int64_t>(
      gpu.multiprocessors / std::max<int64_t>(tiles * arguments.spans, 1), 1, most_parts));
  arguments.part_stages = std::max(divide_up(stages, parts), least_part_stages);
  arguments.parts = divide_up(stages, arguments.part_stages);
}

// Returns the kernel's name.
const char* launch_items(Launcher& launcher, int64_t tiles, TransposedArguments arguments) {
  const View& out = arguments.out;
  const uintptr_t address_bits = reinterpret_cast<uintptr_t>(out.data) | out.strides[0] | out.strides[1];
  arguments.stores_eights = out.type != Type::f32 && out.columns % 8 == 0 && address_bits % 16 == 0;
  const dim3 items = blocks_of(tiles * arguments.parts * arguments.spans);
  const bool has_floats = is_float(arguments.weights.type);
  const bool on_hopper = launcher.gpu().warpgroups && !has_floats;
  const size_t shared_bytes = 1024 + Shape::stages(on_hopper).bytes(arguments.pitch);
  if (!on_hopper) {
    launcher.launch(general_transposed_kernel(has_floats), {items, Shape::threads, shared_bytes}, arguments);
    return "transposed (mma)";
  }
  const dim3 blocks = blocks_of(std::min<int64_t>(items.x, launcher.gpu().multiprocessors));
  launcher.launch(hopper_transposed_kernel(), {blocks, 2 * Shape::threads, shared_bytes}, arguments);
  return "transposed (wgmma)";
}

}  // namespace

const char* queue(Launcher& launcher, const TransposedMatmul& operation) {
  const Tensor bank = operation.bank();
  const Slots slots{view_of(operation.ids), static_cast<int>(operation.x.shape[0]),
                    static_cast<int>(operation.top_k()), 0, static_cast<int>(bank.shape[0])};
  if (operation.ids) launch_finish_slots(launcher, {slots, {}, {}, {}, view_of(operation.out)});
  if (slots.experts == 0) return "none";

  const Weights weights = weights_of(Banks::of(Projection{bank}), 0, 1);
  const int span_bytes = kernels_of(bank.type).span_bytes;
  // With room for a shift and a word that a decoder ignores, and in an odd number of pieces for the banks.
  const int pitch = is_float(bank.type) ? 0 : round_up(span_bytes + 15 + 4, 16) | 16;
  const Tensor& scales = operation.weight_scale;
  TransposedArguments arguments{.weights = view_of(bank),
                                .rows = static_cast<int>(bank.shape[1]),
                                .spans = weights.spans,
                                .row_bytes = weights.row_bytes,
                                .span_bytes = span_bytes,
                                .pitch = pitch,
                                .whole_pieces = weights.whole_pieces,
                                .scales = scales ? static_cast<const float*>(scales.data) : nullptr,
                                .x = prepare(launcher, operation),
                                .tokens = slots.tokens,
                                .top_k = slots.top_k,
                                .out = view_of(operation.out)};
  const int64_t all = operation.out.rows();
  int64_t tiles = divide_up(all, Shape::tokens);
  if (operation.ids) {
    arguments.sorted = take_sorted_slots(launcher.arena(), slots);
    launch_sort(launcher, slots, Shape::tokens, arguments.sorted);
    tiles = all / Shape::tokens + std::min<int64_t>(all, slots.experts);
  }
  // The room grows with the tokens, so that a workspace for many also serves a few.
  const int64_t columns = operation.out.columns();
  const int64_t part_values = round_up(columns, 4);
  auto* part_sums = launcher.arena().take<float>(std::min(
      most_parts * all * part_values, int64_t{launcher.gpu().multiprocessors} * Shape::tokens * span_values));
  choose_parts(launcher.gpu(), tiles, arguments);
  if (arguments.parts == 1) return launch_items(launcher, tiles, arguments);

  const Tensor sums =
      Tensor::dense(part_sums, Type::f32, {slots.tokens, slots.top_k, arguments.parts * part_values});
  const SumPartsArguments finish{view_of(sums), arguments.parts, slots, {}, {.out = arguments.out}, {}, 1};
  arguments.out = view_of(sums.slice(2, 0, columns));
  arguments.part_bytes = row_bytes(Type::f32, part_values);
  const char* kernel = launch_items(launcher, tiles, arguments);
  launch_sum_parts(launcher, {&finish, 1});
  return kernel;
}

}  // namespace gatefuse::cuda
