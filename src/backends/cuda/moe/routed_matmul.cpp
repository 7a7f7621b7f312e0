#include "backends/cuda/moe/routed_matmul.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "backends/cuda/matmul/strip/launch.h"

namespace gatefuse::cuda {

namespace {

// Whether the tile kernel can add a dense matmul's result to the residual, where that lies.
bool adds_in_place(const Combination& combination, const Tensor& out) {
  const View& residual = combination.residual;
  return residual.data != nullptr && residual.data == out.data && out.type == Type::f32 && residual.vectors &&
         combination.scale == 1;
}

}  // namespace

// The token kernel decodes an expert once for each of its slots, and the others once for a tile of them. So
// the former wins, by its shorter chain of launches, only while few slots share an expert.
Way choose_way(const Gpu& gpu, const Arithmetic& arithmetic, int64_t tokens, int64_t top_k,
               std::initializer_list<Tensor> banks) {
  const Tensor& first = *banks.begin();
  const int64_t experts = first.rank == 3 ? first.shape[0] : 1;
  if (arithmetic.batch_invariant) return Way::invariant_tiles;
  if (tokens > most_token_kernel_tokens || experts == 0) return Way::tiles;
  if (gpu.preference == Preference::token) return Way::token;
  if (std::ranges::all_of(banks, [&](const Tensor& bank) { return suits_stream(gpu, bank); })) {
    // The token kernel is fast while it stages all weights at once. With a down bank, there is an up bank
    // too.
    const int64_t most_bytes = int64_t{first.rank == 3 ? 32 : 14} << 20;
    const int64_t bytes = tokens * top_k * expert_bytes(first) * std::ssize(banks);
    if (tokens >= (first.rank == 3 ? 4 : 2) || bytes > most_bytes || gpu.preference == Preference::stream)
      return Way::tiles;
  }
  return tokens > 8 || (tokens > 2 && tokens * top_k > experts) ? Way::tiles : Way::token;
}

Type intermediate_type(const Arithmetic& arithmetic, Way way) {
  return way != Way::token && arithmetic.precision == Precision::fast ? Type::bf16 : Type::f32;
}

RoutedMatmul::RoutedMatmul(Launcher& launcher, Way way, Precision precision, const Slots& slots, bool has_ids)
    : launcher_(launcher),
      way_(way),
      in_bytes_(launcher.gpu().byte_products && precision == Precision::fast),
      slots_(slots),
      has_ids_(has_ids) {}

Tensor RoutedMatmul::take_slots(Type type, int64_t columns) {
  return launcher_.arena().take(type, {slots_.tokens, slots_.top_k, columns});
}

const char* RoutedMatmul::kernel_name() const {
  if (!uses_tiles()) return "token";
  if (streamed_) return "stream";
  return launcher_.gpu().warpgroups ? "tile (wgmma)" : order_ == Order::bytes ? "tile (int8)" : "tile (mma)";
}

bool RoutedMatmul::streams(const MatmulInput& input, const Banks& banks) const {
  return way_ == Way::tiles && slots_.experts != 0 &&
         uses_stream(launcher_.gpu(), banks, input.source, int64_t{slots_.tokens} * slots_.top_k);
}

void RoutedMatmul::reserve_prepared(MatmulInput& input, Type format) {
  const Order order = in_bytes_ && is_quantized(format) ? Order::bytes : kernels_of(format).order;
  if (input.prepared.row_values != 0 && input.prepared.order == order) return;
  const int64_t rows = int64_t{slots_.tokens} * (input.per_slot ? slots_.top_k : 1);
  const int row_values = round_up(input.source.x.columns, span_values);
  Arena& arena = launcher_.arena();
  input.prepared = {arena.take<uint16_t>(rows * row_values), arena.take<float>(rows), row_values,
                    input.per_slot, order};
  input.is_prepared = false;
}

PrepareArguments RoutedMatmul::plan_preparation(MatmulInput& input, Type format) {
  reserve_prepared(input, format);
  input.is_prepared = true;
  return {input.source, input.per_slot ? slots_.top_k : 1, input.prepared};
}

const SortedSlots& RoutedMatmul::reserve_sorted() {
  if (!sorted_) sorted_ = take_sorted_slots(launcher_.arena(), slots_);
  return *sorted_;
}

// The room does not depend on which kernel serves, and a plan leaves some for a shared slot.
float* RoutedMatmul::take_part_sums(const Banks& banks) {
  if (way_ != Way::tiles) return nullptr;
  const Gpu& gpu = launcher_.gpu();
  const int64_t slots = int64_t{slots_.tokens} * (slots_.top_k + (has_ids_ && !slots_.with_shared ? 1 : 0));
  const int64_t streamed = suits_stream(gpu, banks.first) ? stream_part_values(gpu, banks, slots) : 0;
  return launcher_.arena().take<float>(std::max(streamed, tile_part_values(gpu, banks, slots_.tokens)));
}

void RoutedMatmul::sort(const MatmulInput& input, const Banks& banks) {
  if (!uses_tiles() || !has_ids_ || slots_.experts == 0 || streams(input, banks)) return;
  const SortedSlots& sorted = reserve_sorted();
  const int tile_tokens = most_tile_tokens(launcher_.gpu(), banks, int64_t{slots_.tokens} * slots_.top_k);
  if (tile_tokens == sorted_tile_tokens_) return;
  launch_sort(launcher_, slots_, tile_tokens, sorted);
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

StreamMatmul RoutedMatmul::plan_stream(MatmulInput& input, const Banks& banks, const Tensor& out,
                                       const Combination& combination) {
  // A workspace is planned without the addresses, so it must also serve the tile kernel.
  if (!launcher_.launches()) {
    if (has_ids_) reserve_sorted();
    reserve_prepared(input, banks.first.type);
  }
  streamed_ = true;
  return {banks,
          out,
          take_part_sums(banks),
          {.x = input.source.x,
           .norm_weight = input.source.norm_weight,
           .eps = input.source.eps,
           .residual = combination.residual,
           .scale = combination.scale,
           .slots = slots_,
           .early = std::exchange(early_, true),
           .keeps_inputs = input.is_old && slots_.tokens <= StreamTile::tokens}};
}

int RoutedMatmul::tile_parts(const Banks& banks, const Combination& combination, const Tensor& out) const {
  const bool needs_launch = combination.residual.columns != 0 && !adds_in_place(combination, out);
  return way_ == Way::tiles ? choose_tile_parts(launcher_.gpu(), banks, slots_.tokens, needs_launch) : 1;
}

void RoutedMatmul::tile(MatmulInput& input, const Banks& banks, const Combination& combination,
                        const Tensor& out) {
  sort(input, banks);
  float* part_sums = take_part_sums(banks);
  reserve_prepared(input, banks.first.type);
  if (!input.is_prepared) {
    PrepareArguments preparation = plan_preparation(input, banks.first.type);
    preparation.releases_early = early_;
    launch_prepare(launcher_, preparation, slots_.tokens);
    early_ = true;
  }
  TileArguments arguments{};
  arguments.x = input.prepared;
  arguments.sorted = sorted_.value_or(SortedSlots{});
  arguments.tokens = slots_.tokens;
  arguments.top_k = slots_.top_k;
  arguments.early = early_;
  arguments.epilogue = epilogue_of(banks, out);
  streamed_ = false;
  order_ = input.prepared.order;
  const int parts = tile_parts(banks, combination, out);
  if (parts == 1) {
    arguments.epilogue.adds = adds_in_place(combination, out);
    launch_tile_matmul(launcher_, banks, arguments, 1);
    return;
  }
  const Tensor sums = Tensor::dense(part_sums, Type::f32, {slots_.tokens, parts * round_up(banks.rows(), 4)});
  const SumPartsArguments finish{
      view_of(sums), parts, slots_, {}, arguments.epilogue, combination.residual, combination.scale};
  arguments.epilogue = {.out = view_of(sums.slice(1, 0, banks.rows()))};
  launch_tile_matmul(launcher_, banks, arguments, parts);
  launch_sum_parts(launcher_, {&finish, 1});
}

void RoutedMatmul::multiply_one_format(MatmulInput& input, const Banks& banks, const Tensor& out,
                                       const Combination& combination) {
  if (!uses_tiles()) {
    occupation_ = launch_token_matmul(launcher_, banks, out, token_arguments(input), occupation_);
  } else if (streams(input, banks) && !companion_ && suits_strip(launcher_.gpu(), banks.first)) {
    const bool takes_prepared =
        input.is_prepared && !input.per_slot && input.prepared.order == Order::interleaved;
    const Activations prepared = takes_prepared ? input.prepared : Activations{};
    launch_strip_matmul(launcher_, plan_stream(input, banks, out), prepared);
  } else if (streams(input, banks)) {
    std::vector group{plan_stream(input, banks, out, combination)};
    if (companion_) group.push_back(*companion_);
    companion_.reset();
    launch_stream_matmuls(launcher_, group);
  } else {
    tile(input, banks, combination, out);
  }
  early_ = true;
}

void RoutedMatmul::multiply(MatmulInput& input, const Banks& banks, const Tensor& out, bool clears) {
  if (slots_.experts == 0) {
    launch_finish_slots(launcher_, {slots_, {}, {}, {}, view_of(out)});
  } else if (banks.up && banks.up.type != banks.first.type) {
    const Tensor gate = take_slots(Type::f32, out.columns());
    const Tensor up = take_slots(Type::f32, out.columns());
    multiply_one_format(input, Banks::of(Projection{banks.first, banks.first_bias, banks.first_scale}), gate);
    multiply_one_format(input, Banks::of(Projection{banks.up, banks.up_bias, banks.up_scale}), up);
    // A routing within the token kernel leaves no ids to look at, but that kernel zeroes empty slots itself.
    const Slots slots = uses_tiles() ? slots_ : Slots{{}, slots_.tokens, slots_.top_k};
    launch_finish_slots(launcher_, {slots, view_of(gate), view_of(up), banks.activation, view_of(out)});
  } else {
    multiply_one_format(input, banks, out);
    if (clears && uses_tiles() && has_ids_)
      launch_finish_slots(launcher_, {slots_, {}, {}, {}, view_of(out)});
  }
}

void RoutedMatmul::multiply_and_combine(MatmulInput& input, const Banks& banks,
                                        const Combination& combination, Type partial_type,
                                        const Tensor& out) {
  if (!uses_tiles()) {
    TokenArguments arguments = token_arguments(input);
    arguments.combines = true;
    arguments.combination = combination;
    launch_token_matmul(launcher_, banks, out, arguments, occupation_);
    return;
  }
  const Tensor values = take_slots(partial_type, out.columns());
  if (!has_ids_ &&
      (streams(input, banks) || adds_in_place(combination, out) || tile_parts(banks, combination, out) > 1))
    return multiply_one_format(input, banks, out, combination);
  multiply(input, banks, values, false);
  launcher_.begin_stage("combine");
  launch_combine(launcher_, {view_of(values), slots_, combination, view_of(out), streamed_});
}

}  // namespace gatefuse::cuda
