#include "backends/cuda/moe/routed_matmul.h"

namespace gatefuse::cuda {

RoutedMatmul::RoutedMatmul(Launcher& launcher, bool uses_tiles, const Slots& slots, bool has_ids)
    : launcher_(launcher),
      uses_tiles_(uses_tiles),
      slots_(slots),
      has_ids_(has_ids),
      sorted_(uses_tiles && has_ids ? take_sorted_slots(launcher.arena(), slots) : SortedSlots{}) {}

Tensor RoutedMatmul::take_slots(Type type, int64_t columns) {
  return launcher_.arena().take(type, {slots_.tokens, slots_.top_k, columns});
}

PrepareArguments RoutedMatmul::plan_preparation(MatmulInput& input, Type format) {
  const int choices = input.per_slot ? slots_.top_k : 1;
  const int64_t rows = int64_t{slots_.tokens} * choices;
  const int row_values = round_up(input.source.x.columns, span_values);
  Arena& arena = launcher_.arena();
  input.prepared = {arena.take<uint16_t>(rows * row_values), arena.take<float>(rows), row_values,
                    input.per_slot, kernels_of(format).order};
  return {input.source, choices, input.prepared};
}

void RoutedMatmul::sort(const Banks& banks) {
  if (!uses_tiles_ || !has_ids_ || slots_.experts == 0) return;
  const int tile_tokens = most_tile_tokens(launcher_.gpu(), banks);
  if (tile_tokens == sorted_tile_tokens_) return;
  launch_sort(launcher_, slots_, tile_tokens, sorted_);
  sorted_tile_tokens_ = tile_tokens;
  early_ = false;
}

TokenArguments RoutedMatmul::token_arguments(const MatmulInput& input) const {
  TokenArguments arguments{};
  arguments.x = input.source.x;
  arguments.norm_weight = input.source.norm_weight;
  arguments.eps = input.source.eps;
  arguments.slots = slots_;
  arguments.routing = routing_;
  arguments.early = early_;
  return arguments;
}

void RoutedMatmul::multiply_one_format(MatmulInput& input, const Banks& banks, const Tensor& out) {
  if (!uses_tiles_) {
    launch_token_matmul(launcher_, banks, out, token_arguments(input));
  } else {
    sort(banks);
    if (input.prepared.row_values == 0 || input.prepared.order != kernels_of(banks.first.type).order) {
      PrepareArguments preparation = plan_preparation(input, banks.first.type);
      preparation.releases_early = early_;
      launch_prepare(launcher_, preparation, slots_.tokens);
      early_ = true;
    }
    TileArguments arguments{};
    arguments.x = input.prepared;
    arguments.sorted = sorted_;
    arguments.tokens = slots_.tokens;
    arguments.top_k = slots_.top_k;
    arguments.early = early_;
    launch_tile_matmul(launcher_, banks, out, arguments);
  }
  early_ = true;
}

void RoutedMatmul::multiply(MatmulInput& input, const Banks& banks, const Tensor& out, bool clears) {
  if (slots_.experts == 0) {
    launch_finish_slots(launcher_, {slots_, {}, {}, {}, view_of(out)});
  } else if (banks.up && banks.up.type != banks.first.type) {
    const Tensor gate = take_slots(Type::f32, out.columns());
    const Tensor up = take_slots(Type::f32, out.columns());
    multiply_one_format(input, {banks.first, banks.first_bias}, gate);
    multiply_one_format(input, {banks.up, banks.up_bias}, up);
    // A routing within the token kernel leaves no ids to look at, but that kernel zeroes empty slots itself.
    const Slots slots = uses_tiles_ ? slots_ : Slots{{}, slots_.tokens, slots_.top_k};
    launch_finish_slots(launcher_, {slots, view_of(gate), view_of(up), banks.activation, view_of(out)});
  } else {
    multiply_one_format(input, banks, out);
    if (clears && uses_tiles_ && has_ids_) launch_finish_slots(launcher_, {slots_, {}, {}, {}, view_of(out)});
  }
}

void RoutedMatmul::multiply_and_combine(MatmulInput& input, const Banks& banks,
                                        const Combination& combination, Type partial_type,
                                        const Tensor& out) {
  if (!uses_tiles_) {
    TokenArguments arguments = token_arguments(input);
    arguments.combines = true;
    arguments.combination = combination;
    launch_token_matmul(launcher_, banks, out, arguments);
    return;
  }
  const Tensor values = take_slots(partial_type, out.columns());
  multiply(input, banks, values, false);
  launcher_.begin_stage("combine");
  launch_combine(launcher_, {view_of(values), slots_, combination, view_of(out)});
}

}  // namespace gatefuse::cuda
