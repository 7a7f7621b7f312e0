// The operators without routing: projections, and plain feed-forward layers.
//
// Whether the vector kernel serves depends on addresses. It needs less workspace than the others, so a plan
// is theirs. So does whether the narrow kernel serves, and a plan has room for both it and the others.

#include "backends/cuda/moe/dense.h"

#include <algorithm>
#include <array>
#include <vector>

#include "backends/cuda/matmul/narrow/launch.h"
#include "backends/cuda/matmul/vector/launch.h"
#include "backends/cuda/moe/few_tokens.h"
#include "backends/cuda/moe/routed_matmul.h"
#include "backends/cuda/operators.h"

namespace gatefuse::cuda {

namespace {

// Beyond this many values, even a model's down matrix is quicker on the stream kernel.
constexpr int64_t longest_vector_down = 2 * longest_vector_row;

// The token kernel takes only a norm of f32.
Way dense_way(const Gpu& gpu, const Arithmetic& arithmetic, const Tensor& x, const Tensor& norm_weight,
              std::initializer_list<Tensor> matrices) {
  const Way way = choose_way(gpu, arithmetic, x.shape[0], 1, matrices);
  return way == Way::token && norm_weight && norm_weight.type != Type::f32 ? Way::tiles : way;
}

// A few rows of floats are like a router, whose kernel spreads them over the GPU. The others would give them
// to one block or two. Returns whether it served.
bool queue_few_float_rows(Launcher& launcher, const Linear& operation, const NormedInput& input,
                          const Banks& banks, const Tensor& out) {
  constexpr int most_rows = 256;
  constexpr int64_t most_tokens = 512;
  const int64_t tokens = operation.x.shape[0];
  const int64_t parts = divide_up(operation.x.columns(), router_part_values);
  if (!is_float(banks.first.type) || banks.rows() > most_rows || parts == 1 || parts > most_rows ||
      operation.arithmetic.batch_invariant)
    return false;
  const Tensor sums =
      launcher.arena().take(Type::f32, {std::min(tokens, most_tokens), parts, round_up(banks.rows(), 4)});
  if (tokens > most_tokens) return false;
  const Slots slots = dense_slots(operation.x);
  launch_tile_router(
      launcher, {input, view_of(banks.first), view_of(sums.slice(2, 0, banks.rows())), slots.tokens}, false);
  const Linear::Fusion& fusion = operation.fusion;
  const SumPartsArguments finish{view_of(sums),
                                 static_cast<int>(parts),
                                 slots,
                                 input,
                                 epilogue_of(banks, out),
                                 view_of(fusion.residual),
                                 fusion.residual ? fusion.scale : 1};
  launch_sum_parts(launcher, {&finish, 1});
  return true;
}

}  // namespace

const char* queue(Launcher& launcher, const Linear& operation) {
  const Linear::Fusion& fusion = operation.fusion;
  const Tensor& x = operation.x;
  const Combination combination{.residual = view_of(fusion.residual),
                                .scale = fusion.residual ? fusion.scale : 1};
  std::array<VectorProduct, VectorBlock::most_matrices> all;
  size_t count = 0;
  int64_t first = 0;
  for (const Projection& projection : operation.projections()) {
    const Tensor& weight = projection.weight;
    if (!weight || weight.shape[0] == 0) continue;
    all.at(count++) = {Banks::of(projection), view_of(x), operation.out.slice(1, first, weight.shape[0])};
    first += weight.shape[0];
  }
  const auto products = std::span(all).first(count);
  const VectorCall call{.early = fusion.settled,
                        .norm_weight = view_of(fusion.norm_weight),
                        .eps = fusion.eps,
                        .combination = combination};
  const bool as_vector = takes_vector(operation.arithmetic, x) &&
                         (fusion.settled || x.columns() <= longest_vector_row) &&
                         suits_vector(launcher.gpu(), products, call);
  if (as_vector && launcher.launches()) {
    launch_vector_matmul(launcher, products, call);
    return "vector";
  }

  const char* name = "router";
  MatmulInput input{{view_of(x), call.norm_weight, call.eps}};
  const auto tokens = static_cast<int>(x.shape[0]);
  std::vector<StreamMatmul> group;
  std::vector<NarrowProduct> narrow;
  std::vector<const VectorProduct*> floats;
  for (const VectorProduct& product : products) {
    const Banks& banks = product.banks;
    if (launcher.launches() && is_quantized(products.front().banks.first.type) &&
        suits_float_rows(operation.arithmetic, input.source, banks, tokens)) {
      floats.push_back(&product);
      continue;
    }
    const bool is_light = products.size() == 1 && is_too_light_for_narrow(tokens, banks.first);
    if (!is_light && suits_narrow(launcher, operation.arithmetic, tokens, banks.first)) {
      narrow.push_back({banks, product.out});
      if (launcher.launches()) continue;
    }
    if (queue_few_float_rows(launcher, operation, input.source, banks, product.out)) continue;
    RoutedMatmul matmul(launcher,
                        dense_way(launcher.gpu(), operation.arithmetic, x, fusion.norm_weight, {banks.first}),
                        operation.arithmetic.precision, dense_slots(x), false);
    if (fusion.settled) matmul.allow_early_start();
    if (fusion.residual) {
      matmul.multiply_and_combine(input, banks, combination, Type::f32, product.out);
    } else if (matmul.streams(input, banks) && launcher.launches()) {
      group.push_back(matmul.plan_stream(input, banks, product.out));
    } else {
      matmul.multiply(input, banks, product.out, false);
    }
    name = matmul.kernel_name();
  }
  launch_stream_matmuls(launcher, group);
  if (!narrow.empty()) {
    queue_narrow_projections(launcher, {input.source, tokens, fusion.settled, combination}, narrow);
    if (tokens <= most_narrow_tokens) name = "narrow";
  }
  for (const VectorProduct* rows : floats) launch_float_rows(launcher, input.source, rows->banks, rows->out);
  return as_vector ? "vector" : name;
}

const char* queue_dense_layer(Launcher& launcher, const MoeLayer& layer) {
  const Experts& experts = layer.weights.experts;
  Banks gate_up = Banks::of(experts.gate_up);
  Banks down = Banks::down_of(experts);
  for (Tensor* bank : {&gate_up.first, &gate_up.up, &down.first}) *bank = bank->select(0, 0);
  const Combination combination =
      layer.is_block() ? Combination{.residual = view_of(layer.x), .scale = layer.residual_scale}
                       : Combination{};
  const Gpu& gpu = launcher.gpu();
  MatmulInput input{{view_of(layer.x), view_of(layer.norm_weight), layer.eps}};

  Arena vector_arena = launcher.arena();
  const Tensor row = vector_arena.take(Type::f32, {1, experts.ffn_size()});
  const std::array first{VectorProduct{gate_up, input.source.x, row}};
  const std::array second{VectorProduct{down, view_of(row), layer.out}};
  const VectorCall first_call{
      .early = layer.settled, .norm_weight = input.source.norm_weight, .eps = layer.eps};
  const VectorCall second_call{.early = true, .combination = combination};
  const bool as_vector = takes_vector(layer.arithmetic, layer.x) && suits_vector(gpu, first, first_call) &&
                         suits_vector(gpu, second, second_call);
  const Way way = dense_way(gpu, layer.arithmetic, layer.x, layer.norm_weight, {gate_up.first, down.first});
  const Type type = intermediate_type(layer.arithmetic, way);
  RoutedMatmul matmul(launcher, way, layer.arithmetic.precision, dense_slots(layer.x), false);
  const auto queue_down = [&](MatmulInput hidden) {
    if (layer.is_block()) {
      matmul.multiply_and_combine(hidden, down, combination, type, layer.out);
    } else {
      matmul.multiply(hidden, down, layer.out, false);
    }
  };
  launcher.begin_stage("gate/up");
  if (as_vector && launcher.launches()) {
    // In a model, it follows the mixer's output projection.
    const int held = launch_vector_matmul(launcher, first, first_call,
                                          layer.settled ? HeldBytes(leading_vector_bytes(gpu)) : HeldBytes());
    launcher.begin_stage("down");
    if (experts.ffn_size() > longest_vector_down && matmul.streams(input_of(row), down)) {
      launcher.arena() = vector_arena;
      matmul.allow_early_start();
      queue_down(input_of(row));
    } else {
      launch_vector_matmul(launcher, second, second_call, held);
    }
    return "vector";
  }

  const auto tokens = static_cast<int>(layer.x.shape[0]);
  const bool is_light =
      is_too_light_for_narrow(tokens, gate_up.first) && is_too_light_for_narrow(tokens, down.first);
  const bool may_be_narrow =
      !is_light &&
      std::ranges::all_of(std::array{gate_up.first, gate_up.up, down.first}, [&](const Tensor& matrix) {
        return suits_narrow(launcher, layer.arithmetic, tokens, matrix);
      });
  if (may_be_narrow) {
    queue_narrow_layer(launcher, {input.source, tokens, layer.settled, combination}, gate_up,
                       {down, layer.out});
    if (launcher.launches()) return "narrow";
  }

  if (layer.settled) matmul.allow_early_start();
  const Tensor hidden = matmul.take_slots(type, experts.ffn_size());
  matmul.multiply(input, gate_up, hidden, false);
  launcher.begin_stage("down");
  queue_down(input_of(hidden));
  if (may_be_narrow && tokens <= most_narrow_tokens) return "narrow";
  return as_vector ? "vector" : matmul.kernel_name();
}

}  // namespace gatefuse::cuda
