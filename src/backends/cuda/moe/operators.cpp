// The matmul and MoE operators as sequences of kernels.

#include "backends/cuda/operators.h"

#include <algorithm>

#include "backends/cuda/moe/routed_matmul.h"

namespace gatefuse::cuda {

namespace {

int64_t expert_bytes(const Tensor& bank) { return bank.shape[bank.rank - 2] * bank.row_bytes(); }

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

// Of values between two kernels. Both have f32's range.
Type intermediate_type(const Arithmetic& arithmetic, Way way) {
  return way != Way::token && arithmetic.precision == Precision::fast ? Type::bf16 : Type::f32;
}

Slots slots_of(const Tensor& ids, int64_t experts, int64_t first_expert = 0) {
  return {view_of(ids), static_cast<int>(ids.shape[0]), static_cast<int>(ids.shape[1]),
          static_cast<int>(first_expert), static_cast<int>(experts)};
}

Slots dense_slots(const Tensor& x) { return {{}, static_cast<int>(x.shape[0])}; }

Banks banks_of(const GateUp& gate_up) {
  return {gate_up.gate, gate_up.gate_bias, gate_up.up, gate_up.up_bias, gate_up.activation};
}

// A vector [T] as [T, 1].
View column_of(const Tensor& vector) {
  View view = view_of(vector);
  view.strides[0] = vector ? row_bytes(vector.type, 1) : 0;
  return view;
}

RoutingArguments routing_of(const Routing& routing, const Tensor& logits, const Tensor& logit_bias,
                            const Tensor& ids, const Tensor& weights) {
  return {view_of(logits),
          logits.rank == 3 ? static_cast<int>(logits.shape[1]) : 1,
          view_of(logit_bias),
          view_of(routing.bias),
          routing.top_k,
          routing.normalize,
          routing.score,
          routing.groups,
          routing.top_groups,
          routing.scale,
          view_of(ids),
          view_of(weights),
          routing.score == Score::softmax && !routing.bias && !logit_bias && routing.top_k < 32};
}

const char* queue_routed(Launcher& launcher, const Arithmetic& arithmetic, const Tensor& x,
                         const Banks& banks, const Tensor& ids, const Tensor& out) {
  const int64_t experts = banks.first.shape[0];
  const Way way = choose_way(launcher.gpu(), arithmetic, ids.shape[0], ids.shape[1], {banks.first});
  MatmulInput input = input_of(x);
  RoutedMatmul matmul(launcher, way, slots_of(ids, experts), true);
  matmul.multiply(input, banks, out, true);
  return matmul.kernel_name();
}

struct ExpertBanks {
  Banks gate_up;
  Banks down;
};

ExpertBanks banks_of(const Experts& experts, const SharedExpert& shared = {}) {
  ExpertBanks banks{banks_of(experts.gate_up), {experts.down, experts.down_bias}};
  banks.gate_up.shared_first = shared.gate;
  banks.gate_up.shared_up = shared.up;
  banks.down.shared_first = shared.down;
  return banks;
}

MatmulInput queue_gate_up(Launcher& launcher, RoutedMatmul& matmul, MatmulInput& input,
                          const ExpertBanks& banks, Type type) {
  launcher.begin_stage("sort");
  matmul.sort(input, banks.gate_up);
  launcher.begin_stage("gate/up");
  const Tensor hidden = matmul.take_slots(type, banks.down.first.columns());
  matmul.multiply(input, banks.gate_up, hidden, false);
  return input_of(hidden);
}

// Whether the shared expert can be one more slot of each token, which saves its two launches. That depends on
// addresses and needs less memory, so a plan goes without.
bool shares_launches(const Launcher& launcher, const MoeLayer& layer, Way way) {
  const Experts& experts = layer.weights.experts;
  const GateUp& gate_up = experts.gate_up;
  const SharedExpert& shared = layer.weights.shared;
  const auto is_like = [](const Tensor& matrix, const Tensor& bank) {
    return matrix.type == bank.type && matrix.shape[0] == bank.shape[1] && matrix.shape[1] == bank.shape[2] &&
           matrix.strides[0] == bank.strides[1] && reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0;
  };
  const int top_k = layer.weights.routing.top_k;
  if (!shared.gate || !launcher.launches() || experts.count() == 0 || top_k == max_top_k ||
      gate_up.gate_bias || gate_up.up_bias || experts.down_bias || gate_up.gate.type != gate_up.up.type ||
      !is_like(shared.gate, gate_up.gate) || !is_like(shared.up, gate_up.up) ||
      !is_like(shared.down, experts.down))
    return false;
  if (way != Way::tiles) return way == Way::token;
  const ExpertBanks banks = banks_of(experts);
  const int64_t slots = layer.x.shape[0] * (top_k + 1);
  return uses_stream(launcher.gpu(), banks.gate_up, {view_of(layer.x), view_of(layer.norm_weight)}, slots) &&
         uses_stream(launcher.gpu(), banks.down, {View{.vectors = true}}, slots);
}

Tensor queue_shared_expert(Launcher& launcher, const MoeLayer& layer, Way way, MatmulInput& input) {
  const SharedExpert& shared = layer.weights.shared;
  launcher.begin_stage("shared expert");
  RoutedMatmul matmul(launcher, way, dense_slots(layer.x), false);
  matmul.allow_early_start();
  const Type type = intermediate_type(layer.arithmetic, way);
  const Tensor hidden = matmul.take_slots(type, shared.down.columns());
  // f32 on either kernel, so that a workspace for many tokens also serves a few.
  const Tensor out = matmul.take_slots(Type::f32, layer.x.columns());
  matmul.multiply(input, {shared.gate, {}, shared.up, {}, layer.weights.experts.gate_up.activation}, hidden,
                  false);
  MatmulInput hidden_input = input_of(hidden);
  matmul.multiply(hidden_input, {shared.down}, out, false);
  return out;
}

// The router kernels read floats.
Tensor float_router(Launcher& launcher, const Tensor& router) {
  if (is_float(router.type)) return router;
  const Tensor decoded = launcher.arena().take(Type::f32, {router.shape[0], router.shape[1]});
  queue(launcher, Dequantize{router, decoded});
  return decoded;
}

// Routes the tokens, or leaves that to the token kernel, and returns the experts' input.
MatmulInput queue_routing(Launcher& launcher, const MoeLayer& layer, RoutedMatmul& matmul, const Tensor& ids,
                          const Tensor& weights, const Tensor& shared_logit) {
  const MoeWeights& layer_weights = layer.weights;
  const bool tiles = matmul.uses_tiles();
  const auto tokens = static_cast<int>(layer.x.shape[0]);
  const int64_t experts = layer_weights.router.shape[0];
  const int64_t hidden = layer.x.columns();
  launcher.begin_stage("norm + router");
  const View router = view_of(float_router(launcher, layer_weights.router));
  const View shared_router = view_of(layer_weights.shared.router);
  MatmulInput input{{view_of(layer.x), view_of(layer.norm_weight), layer.eps}};
  const Tensor logits =
      launcher.arena()
          .take(Type::f32, {tokens, tiles ? divide_up(hidden, router_part_values) : 1, round_up(experts, 4)})
          .slice(2, 0, experts);
  RoutingArguments routing =
      routing_of(layer_weights.routing, logits, layer_weights.router_bias, ids, weights);

  if (tiles) {
    launch_tile_router(launcher, {input.source, router, view_of(logits), tokens},
                       layer.arithmetic.batch_invariant);
    launcher.begin_stage("top-k");
    PrepareArguments preparation = matmul.plan_preparation(input, layer_weights.experts.gate_up.gate.type);
    preparation.routing = routing;
    preparation.shared_router = shared_router;
    preparation.shared_logit = column_of(shared_logit);
    launch_prepare(launcher, preparation, tokens);
    return input;
  }
  const Tensor normed = layer.is_block() ? launcher.arena().take(Type::f32, {tokens, hidden}) : Tensor{};
  // Many small blocks of gate and up would spread unevenly if they started early.
  const Gpu& gpu = launcher.gpu();
  const bool rehearses = gpu.warpgroups && tokens == 1 &&
                         2 * routing.top_k * expert_bytes(layer_weights.experts.gate_up.gate) <=
                             int64_t{lone_gated_bytes} * gpu.multiprocessors;
  launch_token_router(launcher,
                      {input.source, router, shared_router, view_of(logits), column_of(shared_logit),
                       view_of(normed), rehearses},
                      tokens);
  if (tokens <= 2 && routing.has_few_experts()) {
    matmul.route_within(routing);
  } else {
    launcher.begin_stage("top-k");
    launch_route(launcher, routing, tokens);
  }
  return input_of(normed ? normed : layer.x);
}

}  // namespace

const char* queue(Launcher& launcher, const Linear& operation) {
  const Linear::Fusion& fusion = operation.fusion;
  Way way = choose_way(launcher.gpu(), operation.arithmetic, operation.x.shape[0], 1, {operation.weight});
  if (way == Way::token && fusion.norm_weight && fusion.norm_weight.type != Type::f32) way = Way::tiles;
  MatmulInput input{{view_of(operation.x), view_of(fusion.norm_weight), fusion.eps}};
  const Banks banks{operation.weight, operation.bias};
  RoutedMatmul matmul(launcher, way, dense_slots(operation.x), false);
  if (fusion.settled) matmul.allow_early_start();

  if (fusion.residual) {
    matmul.multiply_and_combine(input, banks, {.residual = view_of(fusion.residual), .scale = fusion.scale},
                                Type::f32, operation.out);
  } else {
    matmul.multiply(input, banks, operation.out, false);
  }

  return matmul.kernel_name();
}

const char* queue(Launcher& launcher, const Route& operation) {
  launch_route(launcher,
               routing_of(operation.routing, operation.logits, {}, operation.ids, operation.weights),
               static_cast<int>(operation.logits.shape[0]));
  return "route";
}

const char* queue(Launcher& launcher, const ExpertMatmul& operation) {
  return queue_routed(launcher, operation.arithmetic, operation.x, {operation.weight, operation.bias},
                      operation.ids, operation.out);
}

const char* queue(Launcher& launcher, const ExpertGateUp& operation) {
  return queue_routed(launcher, operation.arithmetic, operation.x, banks_of(operation.gate_up), operation.ids,
                      operation.out);
}

const char* queue(Launcher& launcher, const Combine& operation) {
  const Slots slots{
      {}, static_cast<int>(operation.slots.shape[0]), static_cast<int>(operation.slots.shape[1])};
  const Combination combination{view_of(operation.weights), view_of(operation.shared),
                                column_of(operation.shared_gate)};
  launch_combine(launcher, {view_of(operation.slots), slots, combination, view_of(operation.out)});
  return "combine";
}

const char* queue(Launcher& launcher, const MoeExperts& operation) {
  const Experts& experts = operation.experts;
  const Slots slots = slots_of(operation.ids, experts.count(), experts.first_expert);
  const Way way = choose_way(launcher.gpu(), operation.arithmetic, slots.tokens, slots.top_k,
                             {experts.gate_up.gate, experts.down});
  const Type type = intermediate_type(operation.arithmetic, way);
  RoutedMatmul matmul(launcher, way, slots, true);
  MatmulInput input = input_of(operation.x);
  const ExpertBanks banks = banks_of(experts);
  MatmulInput hidden = queue_gate_up(launcher, matmul, input, banks, type);
  launcher.begin_stage("down");
  matmul.multiply_and_combine(hidden, banks.down, {view_of(operation.weights)}, type, operation.out);
  return matmul.kernel_name();
}

const char* queue(Launcher& launcher, const MoeLayer& operation) {
  const Experts& experts = operation.weights.experts;
  const SharedExpert& shared = operation.weights.shared;
  const int64_t tokens = operation.x.shape[0];
  const int top_k = operation.weights.routing.top_k;
  const Way way =
      choose_way(launcher.gpu(), operation.arithmetic, tokens, top_k, {experts.gate_up.gate, experts.down});
  const Type type = intermediate_type(operation.arithmetic, way);
  Arena& arena = launcher.arena();
  const Tensor ids = operation.chosen_ids ? operation.chosen_ids : arena.take(Type::i32, {tokens, top_k});
  const Tensor weights =
      operation.chosen_weights ? operation.chosen_weights : arena.take(Type::f32, {tokens, top_k});
  const Tensor shared_logit = shared.router ? arena.take(Type::f32, {tokens}) : Tensor{};

  Slots slots = slots_of(ids, experts.count(), experts.first_expert);
  slots.with_shared = shares_launches(launcher, operation, way);
  slots.top_k += slots.with_shared ? 1 : 0;
  const ExpertBanks banks = banks_of(experts, slots.with_shared ? shared : SharedExpert{});
  RoutedMatmul matmul(launcher, way, slots, true);
  MatmulInput input = queue_routing(launcher, operation, matmul, ids, weights, shared_logit);
  MatmulInput hidden = queue_gate_up(launcher, matmul, input, banks, type);
  Combination combination{.weights = view_of(weights), .shared_gate = column_of(shared_logit)};
  if (shared.gate && !slots.with_shared)
    combination.shared = view_of(queue_shared_expert(launcher, operation, way, input));
  if (operation.is_block()) {
    combination.residual = view_of(operation.x);
    combination.scale = operation.residual_scale;
  }
  launcher.begin_stage("down");
  matmul.multiply_and_combine(hidden, banks.down, combination, type, operation.out);
  return matmul.kernel_name();
}

}  // namespace gatefuse::cuda
