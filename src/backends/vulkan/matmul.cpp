#include "backends/vulkan/matmul.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backends/vulkan/operators.h"
#include "backends/vulkan/tiles.h"
#include "backends/vulkan/vector_kernel.h"

namespace gatefuse::vulkan {
namespace {

constexpr int64_t most_token_kernel_tokens = 16;
constexpr int64_t most_spread_weights = int64_t{32} << 20;  // beyond that, bandwidth counts for more
constexpr int64_t precise_part_values = 256;

int64_t most_tiles(const Slots& slots, uint32_t tile_tokens) {
  const int64_t count = int64_t{slots.tokens} * slots.top_k;
  return count / tile_tokens + std::min<int64_t>(slots.experts + 1, count);
}

}  // namespace

Matmul::Matmul(Launcher& launcher, bool tiles, const Arithmetic& arithmetic, int64_t tokens,
               const Tensor& ids, int64_t experts, int64_t first_expert)
    : launcher_(launcher),
      tiles_(tiles),
      arithmetic_(arithmetic),
      routed_(ids),
      of_experts_(ids),
      slots_{launcher.view(ids), narrow(tokens), narrow(ids ? ids.columns() : 1), narrow(first_expert),
             narrow(experts)},
      wide_(launcher, arithmetic.precision) {}

bool Matmul::needs_tiles(const Arithmetic& arithmetic, int64_t tokens, int64_t top_k, const Tensor& weight) {
  if (arithmetic.batch_invariant || tokens > most_token_kernel_tokens || weight.shape[0] == 0) return true;
  if (tokens <= 2) return false;
  if (weight.rank == 3) return tokens * top_k * 100 > weight.shape[0] * 75;
  return tokens > 8 || tokens * weight.shape[0] > 65536;  // few rows would make too few tiles
}

uint32_t Matmul::form_for(Type weight) const {
  if (!tiles_ || launcher_.set == KernelSet::baseline) return form_floats;
  if (has_matrix_matmuls(launcher_.set)) return matrix_form(launcher_, weight);
  return arithmetic_.precision == Precision::fast && is_quantized(weight) ? form_bytes : form_floats;
}

const char* Matmul::kernel_name(Type weight) const {
  if (!tiles_) return "token";
  const uint32_t form = form_for(weight);
  return form == form_floats ? "tile (f32)" : form == form_bytes ? "tile (dot)" : "tile (matrix)";
}

Tensor Matmul::take_slots(int64_t columns) const {
  return launcher_.arena.take(Type::f32, {slots_.tokens, slots_.top_k, columns});
}

void Matmul::sort() {
  if (!tiles_ || !routed_ || sorted_.tile_tokens != 0) return;
  const int64_t count = int64_t{slots_.tokens} * slots_.top_k;
  const uint32_t tile_tokens = tile_tokens_for(launcher_, count, std::max(slots_.experts, 1U));
  sorted_ = {.slots = slots_,
             .order = address_of(launcher_.arena.take<uint32_t>(count)),
             .tiles = address_of(launcher_.arena.take<uint32_t>(4 * most_tiles(slots_, fewest_tile_tokens))),
             .tile_tokens = tile_tokens,
             .tile_count = narrow(most_tiles(slots_, tile_tokens))};
  Kernel kernel = make_kernel("sort", launcher_.threads_for(count > 2048 ? 1024 : 128, 1024));
  kernel.constants[plain_constant] = is_plain({}, {slots_.ids});
  launcher_.launch(kernel, sorted_, slots_.experts + 1, static_cast<double>(count) * value_work);
}

bool Matmul::takes_over(const RouteArguments& route, const Activations& input, const Banks& banks) {
  constexpr uint32_t most_tokens = 2;  // every workgroup repeats the work
  constexpr uint32_t most_lane_experts = 16;
  const Type type = banks.first.weight.type;
  if (tiles_ || !has_matrix_matmuls(launcher_.set) || !has_vector_kernel(launcher_, type) ||
      !input.is_plain() || banks.second.weight.type != type || route.groups != 1 || route.parts != 1 ||
      slots_.tokens > most_tokens ||
      route.logits.columns > most_lane_experts * launcher_.capabilities.matrix.subgroup)
    return false;
  route_ = route;
  return true;
}

void Matmul::prepare(Activations& input, Type weight) const {
  if (tiles_) input.in_form(launcher_, form_for(weight));
}

MatmulArguments Matmul::arguments_for(const Activations::Operand& input, const Banks& banks,
                                      const Tensor& out) const {
  return {.order = sorted_.order,
          .tiles = sorted_.tiles,
          .codebook = launcher_.codebook_of(banks.first.weight.type),
          .first_scales = launcher_.view(banks.first.scale).data,
          .second_scales = launcher_.view(banks.second.scale).data,
          .row_bytes = narrow(banks.first.weight.row_bytes()),
          .parts = 1,
          .turns = 1,
          .x = launcher_.view(input.rows),
          .first = launcher_.view(with_rank(banks.first.weight, 3)),
          .result = launcher_.view(out),
          .second = launcher_.view(with_rank(banks.second.weight, 3)),
          .slots = slots_,
          .factors = launcher_.view(input.factors),
          .first_bias = launcher_.view(banks.first.bias),
          .second_bias = launcher_.view(banks.second.bias),
          .gating = gating_of(banks.activation)};
}

void Matmul::launch_tokens(const Activations& input, const Banks& banks, const Tensor& out,
                           const Combination& combination, bool may_round) {
  MatmulArguments arguments = arguments_for({}, banks, out);
  input.describe(launcher_, arguments);
  arguments.combination = combination;
  arguments.route = std::exchange(route_, {});
  const bool plain = arguments.plain_input != 0 && has_plain_end(arguments);
  if (!arithmetic_.batch_invariant) {
    if (may_round && arguments.plain_input != 0 && has_vector_kernel(launcher_, banks.first.weight.type)) {
      launch_vector(launcher_, arguments, banks.first.weight, banks.second.weight, plain, of_experts_);
      return;
    }
    const bool is_bare = !routed_ && !banks.second.weight && !banks.first.bias && !banks.first.scale &&
                         combination.residual.data == 0;
    if (is_bare && launch_thin(launcher_, arguments, banks.first.weight)) return;
  }
  constexpr uint32_t lanes = 8;
  // One token of a model waits for latency, which more threads hide.
  const bool is_small =
      routed_ || banks.first.weight.rows() * banks.first.weight.columns() <= most_spread_weights;
  const bool spreads = !is_quantized(banks.first.weight.type) || (plain && slots_.tokens == 1 && is_small);
  const uint32_t thread_rows = spreads                         ? (banks.second.weight ? 2 : 1)
                               : combination.weights.data != 0 ? 2
                                                               : 4;
  const uint32_t threads = launcher_.threads_for(256, 256);
  const bool combined = arguments.combination.weights.data != 0;
  const uint32_t choices = combined ? slots_.top_k : 1;
  const int64_t units = int64_t{slots_.tokens} * (combined ? 1 : slots_.top_k);
  const auto outputs = [&](uint32_t parts) {
    return threads / lanes / parts * thread_rows / (banks.second.weight ? 2 : 1);
  };
  const auto row_blocks = [&](uint32_t parts) { return divide_up(arguments.result.columns, outputs(parts)); };

  // Rows are cut into more parts only to fill the GPU, since each part's sums must be added up.
  const uint32_t chunks = divide_up(arguments.first.columns, lanes * run_values) * choices;
  uint32_t& parts = arguments.parts;
  while (parts < chunks && parts < threads / lanes / 4 &&
         (arithmetic_.batch_invariant || units * row_blocks(parts) * threads < 65536)) {
    parts *= 2;
  }
  const uint32_t window_runs = chunks > 8 && launcher_.capabilities.shared_bytes >= 40000 ? 192 : 64;
  Kernel kernel =
      make_kernel("token", threads, {thread_rows, window_runs, middle_code(banks.first.weight.type)});
  set_format(kernel, banks.first.weight, banks.second.weight);
  kernel.constants[plain_constant] = plain;
  launcher_.launch(kernel, arguments, units * row_blocks(parts),
                   16.0 * outputs(parts) * choices * arguments.first.columns);
}

void Matmul::launch_tiles(MatmulArguments arguments, const Banks& banks, uint32_t form) {
  uint32_t tile_tokens = routed_ ? sorted_.tile_tokens : tile_tokens_for(launcher_, slots_.tokens, 1);
  // A router's many tokens share the loads of its weights better in a wider tile.
  const bool is_long_router =
      arguments.parts > 1 && slots_.tokens >= 1024 && launcher_.capabilities.shared_bytes >= 32768;
  if (!routed_ && !has_halves(form)) tile_tokens = is_long_router ? 64 : std::min<uint32_t>(tile_tokens, 32);
  Tile tile = tile_of(launcher_, form, banks.first.weight.type, tile_tokens);
  set_tile_end(tile.kernel, arguments);
  arguments.turns = tile.turns;
  set_format(tile.kernel, banks.first.weight, banks.second.weight);
  if (has_halves(form))
    tile.kernel.constants[half_decode_constant] = arithmetic_.precision == Precision::fast;
  arguments.row_blocks = divide_up(arguments.result.columns, tile.rows / (banks.second.weight ? 2 : 1));
  const int64_t tiles = routed_ ? sorted_.tile_count : divide_up(slots_.tokens, tile_tokens);
  launcher_.launch(
      tile.kernel, arguments, tiles * tile.turns * arguments.parts * arguments.row_blocks,
      2.0 * tile.rows * tile_tokens * arguments.first.columns / arguments.parts / tile.turns / tile.speed);
}

void Matmul::multiply(Activations& input, const Banks& banks, const Tensor& out,
                      const Combination& combination) {
  if (banks.second.weight && banks.second.weight.type != banks.first.weight.type) {
    const auto alone = [&](const Projection& bank) {
      const Tensor products = take_slots(out.columns());
      multiply(input, {bank}, products);
      return out.rank == 3 ? products : products.select(1, 0);
    };
    queue(launcher_, GatedActivation{.gate = alone(banks.first),
                                     .up = alone(banks.second),
                                     .out = out,
                                     .activation = banks.activation});
  } else if (is_wide(banks.first.weight)) {
    multiply_wide(input, std::array{Product{banks, out}}, combination);
  } else if (tiles_) {
    sort();
    const uint32_t form = form_for(banks.first.weight.type);
    MatmulArguments arguments = arguments_for(input.in_form(launcher_, form), banks, out);
    arguments.combination = combination;
    launch_tiles(arguments, banks, form);
  } else {
    launch_tokens(input, banks, out, combination);
  }
}

bool Matmul::is_wide(const Tensor& weight) const {
  return tiles_ && !routed_ && WideKernel::serves(launcher_, slots_.tokens, weight);
}

bool Matmul::multiply_wide(Activations& input, std::span<const Product> products,
                           const Combination& combination) {
  if (std::ranges::none_of(products,
                           [&](const Product& product) { return is_wide(product.banks.first.weight); }))
    return false;
  const size_t earlier_launches = launcher_.launches.size();
  std::vector<WideKernel::Call> calls;
  for (const auto& [banks, out] : products) {
    const Tensor& weight = banks.first.weight;
    prepare(input, weight.type);
    if (!is_wide(weight)) continue;
    MatmulArguments arguments = arguments_for(input.in_form(launcher_, form_for(weight.type)), banks, out);
    arguments.combination = combination;
    calls.push_back({arguments, weight, banks.second.weight});
  }
  if (launcher_.launches.size() != earlier_launches) launcher_.alongside();
  wide_.launch(calls);
  return true;
}

bool Matmul::multiply_in_parts(Activations& input, std::span<const Projection> projections, const Tensor& out,
                               const Combination& combination) {
  constexpr int64_t most_parts = 8;
  constexpr int64_t least_part_values = 512;
  constexpr int64_t most_sums = int64_t{4} << 20;
  constexpr int64_t wanted_groups = 256;
  const Tensor& first = projections.front().weight;
  const auto has_bias = [](const Projection& projection) { return static_cast<bool>(projection.bias); };
  const int64_t allowed = std::min(first.columns() / least_part_values, most_parts);
  if (!tiles_ || !has_matrix_matmuls(launcher_.set) || arithmetic_.batch_invariant || allowed < 2 ||
      out.empty() || std::ranges::any_of(projections, has_bias))
    return false;
  // The room is no less for more tokens.
  const int64_t part_sums = slots_.tokens * round_up(out.columns(), 4);
  auto* room = launcher_.arena.take<float>(std::min(allowed * part_sums, most_sums));
  const uint32_t tile_tokens = tile_tokens_for(launcher_, slots_.tokens, 1);
  const Tile tile = tile_of(launcher_, form_for(first.type), first.type, tile_tokens);
  const int64_t groups =
      int64_t{divide_up(slots_.tokens, tile_tokens)} * tile.turns * divide_up(out.columns(), tile.rows);
  const int64_t parts = std::min({wanted_groups / groups, allowed, most_sums / part_sums});
  if (parts < 2) return false;

  const Tensor sums = Tensor::dense(room, Type::f32, {slots_.tokens, parts, round_up(out.columns(), 4)});
  for (const Projection& projection : projections) {
    if (projection.weight) prepare(input, projection.weight.type);
  }
  int64_t done = 0;
  for (const Projection& projection : projections) {
    if (!projection.weight) continue;
    if (done != 0) launcher_.alongside();
    const int64_t rows = projection.weight.rows();
    const uint32_t form = form_for(projection.weight.type);
    MatmulArguments arguments =
        arguments_for(input.in_form(launcher_, form), {projection}, sums.slice(2, done, rows));
    arguments.parts = parts;
    launch_tiles(arguments, {projection}, form);
    done += rows;
  }
  Combination unweighted = combination;
  if (combination.residual.data == 0) unweighted.scale = 1;
  launch_combine(launcher_, sums.slice(2, 0, done),
                 {.tokens = slots_.tokens, .top_k = narrow(parts), .experts = 1}, unweighted, out);
  return true;
}

void Matmul::multiply_and_combine(Activations& input, const Banks& banks, const Combination& combination,
                                  const Tensor& out) {
  if (tiles_) {
    const Tensor rows = take_slots(out.columns());
    launcher_.begin_stage("round");
    prepare(input, banks.first.weight.type);
    launcher_.begin_stage("down");
    multiply(input, banks, rows);
    launcher_.begin_stage("combine");
    launch_combine(launcher_, rows, slots_, combination, out);
    return;
  }
  launch_tokens(input, banks, out, combination);
}

Tensor Matmul::multiply_precisely(Activations& input, const Tensor& weight) {
  // A router has few rows, so only cutting them gives enough tiles.
  const int64_t parts = tiles_ ? std::clamp<int64_t>(weight.columns() / precise_part_values, 1, 8) : 1;
  const Tensor out = launcher_.arena.take(Type::f32, {slots_.tokens, parts, weight.shape[0]});
  if (tiles_) {
    MatmulArguments arguments = arguments_for(input.in_form(launcher_, form_floats), {{weight}}, out);
    arguments.parts = parts;
    launch_tiles(arguments, {{weight}}, form_floats);
  } else {
    launch_tokens(input, {{weight}}, out, {}, false);
  }
  return out;
}

void launch_combine(Launcher& launcher, const Tensor& rows, const Slots& slots,
                    const Combination& combination, const Tensor& out) {
  constexpr uint32_t threads = 128;
  const CombineArguments arguments{launcher.view(rows), launcher.view(out), slots, combination,
                                   divide_up(narrow(out.columns()), threads * 4)};
  Kernel kernel = make_kernel("combine", threads);
  kernel.constants[plain_constant] =
      is_plain({arguments.rows, arguments.result, combination.shared_rows, combination.residual},
               {slots.ids, combination.weights, combination.shared_gate});
  launcher.launch(kernel, arguments, int64_t{slots.tokens} * arguments.row_blocks,
                  threads * 4 * value_work * slots.top_k);
}

}  // namespace gatefuse::vulkan
