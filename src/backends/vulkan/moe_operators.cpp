// The matmul and MoE operators as sequences of launches.

#include "backends/vulkan/matmul.h"
#include "backends/vulkan/operators.h"
#include "backends/vulkan/vector_kernel.h"

namespace gatefuse::vulkan {
namespace {

Banks banks_of(const GateUp& gate_up) {
  return {{gate_up.gate, gate_up.gate_bias, gate_up.gate_scale},
          {gate_up.up, gate_up.up_bias, gate_up.up_scale},
          gate_up.activation};
}

Banks down_of(const Experts& experts) { return {{experts.down, experts.down_bias, experts.down_scale}}; }

Matmul dense_matmul(Launcher& launcher, const Arithmetic& arithmetic, const Tensor& x, const Tensor& weight) {
  return {launcher, Matmul::needs_tiles(arithmetic, x.shape[0], 1, weight), arithmetic, x.shape[0]};
}

// `logits` is [T, E], or [T, parts, E].
RouteArguments route_arguments(const Launcher& launcher, const Route& call, const Tensor& logit_bias) {
  const Routing& routing = call.routing;
  return {.logits = launcher.view(call.logits),
          .logit_bias = launcher.view(logit_bias),
          .bias = launcher.view(routing.bias),
          .ids = launcher.view(call.ids),
          .weights = launcher.view(call.weights),
          .parts = narrow(call.logits.rank == 3 ? call.logits.shape[1] : 1),
          .top_k = narrow(routing.top_k),
          .normalized = routing.normalize,
          .sigmoid = routing.score == Score::sigmoid,
          // Groups of one expert cannot change the choice.
          .groups = narrow(routing.groups == call.logits.columns() ? 1 : routing.groups),
          .top_groups = narrow(routing.top_groups),
          .scale = routing.scale};
}

void launch_route(Launcher& launcher, const RouteArguments& arguments, int64_t tokens) {
  constexpr uint32_t threads = 128;
  constexpr uint32_t other_shared_bytes = 1792;
  const uint32_t experts = arguments.logits.columns;
  const uint32_t capacity = round_up(round_up(experts, 8U) + round_up(arguments.groups, 8U), 1024U + 128);
  if (capacity * 4 + other_shared_bytes > launcher.capabilities.shared_bytes)
    fail(Status::unsupported, "vulkan: this device has too little shared memory to route among ", experts,
         " experts");
  Kernel kernel = make_kernel("route", threads, {capacity});
  kernel.constants[plain_constant] =
      arguments.groups == 1 && is_plain({}, {arguments.logits, arguments.logit_bias, arguments.bias});
  kernel.constants[plain_scores_constant] = has_plain_scores(arguments);
  launcher.launch(kernel, arguments, tokens, 4.0 * experts * experts);
}

const char* queue_routed(Launcher& launcher, const Arithmetic& arithmetic, const Tensor& x,
                         const Banks& banks, const Tensor& ids, const Tensor& out) {
  const bool tiles = Matmul::needs_tiles(arithmetic, x.shape[0], ids.columns(), banks.first.weight);
  Matmul matmul(launcher, tiles, arithmetic, x.shape[0], ids, banks.first.weight.shape[0]);
  Activations input(x);
  matmul.multiply(input, banks, out);
  return matmul.kernel_name(banks.first.weight.type);
}

void queue_experts(Launcher& launcher, Matmul& matmul, Activations& input, const Experts& experts,
                   const Combination& combination, const Tensor& out) {
  launcher.begin_stage("sort");
  matmul.sort();
  launcher.begin_stage("gate/up");
  const Tensor products = matmul.take_slots(experts.ffn_size());
  matmul.multiply(input, banks_of(experts.gate_up), products);
  launcher.begin_stage("down");
  Activations hidden(products);
  matmul.multiply_and_combine(hidden, down_of(experts), combination, out);
}

// The first half of the shared expert. It gives the input of the second.
Tensor queue_shared_gate_up(Launcher& launcher, const MoeLayer& call, Matmul& dense, Activations& input,
                            Combination& combination) {
  const SharedExpert& shared = call.weights.shared;
  launcher.begin_stage("shared expert");
  const Tensor products = dense.take_slots(shared.down.columns());
  dense.multiply(input, banks_of(call.weights.shared_as_experts().gate_up), products);
  if (shared.router) {
    launcher.alongside();
    Matmul one_row(launcher, false, call.arithmetic, call.x.shape[0]);
    combination.shared_gate = launcher.view(one_row.multiply_precisely(input, shared.router.repeat(0, 1)));
  }
  return products;
}

Tensor queue_shared_down(Launcher& launcher, const Experts& shared, Matmul& dense, const Tensor& products) {
  launcher.begin_stage("shared expert");
  const Tensor out = dense.take_slots(shared.down.shape[0]);
  Activations hidden(products);
  dense.multiply(hidden, down_of(shared), out);
  return out;
}

const char* queue_dense_layer(Launcher& launcher, const MoeLayer& call) {
  const Experts& expert = call.weights.experts;
  Matmul matmul = dense_matmul(launcher, call.arithmetic, call.x, expert.gate_up.gate.select(0, 0));
  launcher.begin_stage("gate/up");
  Activations input(call.x, call.norm_weight, call.eps);
  const Tensor products = matmul.take_slots(expert.ffn_size());
  matmul.multiply(input, banks_of(expert.gate_up), products);
  launcher.begin_stage("down");
  Activations hidden(products);
  const Banks down = down_of(expert);
  const Combination combination{.residual = launcher.view(call.is_block() ? call.x : Tensor{}),
                                .scale = call.residual_scale};
  if (!matmul.multiply_in_parts(hidden, {&down.first, 1}, call.out, combination))
    matmul.multiply(hidden, down, call.out, combination);
  return matmul.kernel_name(expert.gate_up.gate.type);
}

}  // namespace

const char* queue(Launcher& launcher, const Linear& call) {
  const Linear::Fusion& fusion = call.fusion;
  const auto matmul_for = [&](const Tensor& weight) {
    return dense_matmul(launcher, call.arithmetic, call.x, weight);
  };
  Activations input(call.x, fusion.norm_weight, fusion.eps);
  const Combination combination{.residual = launcher.view(fusion.residual), .scale = fusion.scale};
  if (matmul_for(call.weight).multiply_in_parts(input, call.projections(), call.out, combination))
    return matmul_for(call.weight).kernel_name(call.weight.type);
  std::vector<Product> products;
  int64_t first = 0;
  for (const Projection& projection : call.projections()) {
    if (!projection.weight) continue;
    products.push_back({{projection}, call.out.slice(1, first, projection.weight.shape[0])});
    first += projection.weight.shape[0];
  }
  bool has_begun = matmul_for(call.weight).multiply_wide(input, products, combination);
  // With the input ready for all of them, the projections run side by side.
  for (const auto& [banks, out] : products)
    matmul_for(banks.first.weight).prepare(input, banks.first.weight.type);
  for (const auto& [banks, out] : products) {
    Matmul matmul = matmul_for(banks.first.weight);
    if (matmul.is_wide(banks.first.weight)) continue;
    if (has_begun) launcher.alongside();
    matmul.multiply(input, banks, out, combination);
    has_begun = has_begun || out.columns() != 0;
  }
  return matmul_for(call.weight).kernel_name(call.weight.type);
}

const char* queue(Launcher& launcher, const ExpertMatmul& call) {
  return queue_routed(launcher, call.arithmetic, call.x, {{call.weight, call.bias, call.weight_scale}},
                      call.ids, call.out);
}

const char* queue(Launcher& launcher, const ExpertGateUp& call) {
  return queue_routed(launcher, call.arithmetic, call.x, banks_of(call.gate_up), call.ids, call.out);
}

const char* queue(Launcher& launcher, const Route& call) {
  launch_route(launcher, route_arguments(launcher, call, {}), call.logits.shape[0]);
  return "route";
}

const char* queue(Launcher& launcher, const Combine& call) {
  const Slots slots{
      .tokens = narrow(call.slots.shape[0]), .top_k = narrow(call.slots.shape[1]), .experts = 1};
  launch_combine(launcher, call.slots, slots,
                 {.weights = launcher.view(call.weights),
                  .scale = 1,
                  .shared_rows = launcher.view(call.shared),
                  .shared_gate = launcher.view(column_of(call.shared_gate))},
                 call.out);
  return "combine";
}

const char* queue(Launcher& launcher, const MoeExperts& call) {
  const Experts& experts = call.experts;
  const int64_t tokens = call.x.shape[0];
  const bool tiles = Matmul::needs_tiles(call.arithmetic, tokens, call.ids.columns(), experts.down);
  Matmul matmul(launcher, tiles, call.arithmetic, tokens, call.ids, experts.count(), experts.first_expert);
  Activations input(call.x);
  queue_experts(launcher, matmul, input, experts, {.weights = launcher.view(call.weights), .scale = 1},
                call.out);
  return matmul.kernel_name(experts.gate_up.gate.type);
}

const char* queue(Launcher& launcher, const MoeLayer& call) {
  if (call.is_dense()) return queue_dense_layer(launcher, call);
  const MoeWeights& layer = call.weights;
  const Experts& experts = layer.experts;
  const int64_t tokens = call.x.shape[0];
  const int top_k = layer.routing.top_k;
  const Tensor ids = call.chosen_ids ? call.chosen_ids : launcher.arena.take(Type::i32, {tokens, top_k});
  const Tensor weights =
      call.chosen_weights ? call.chosen_weights : launcher.arena.take(Type::f32, {tokens, top_k});
  // A cache's banks hold more experts than the layer's tokens spread over.
  const Tensor spread = experts.down.slice(0, 0, std::min(experts.count(), layer.router.shape[0]));
  const bool tiles = Matmul::needs_tiles(call.arithmetic, tokens, top_k, spread);
  Matmul matmul(launcher, tiles, call.arithmetic, tokens, call.ids_in_banks(ids), experts.count(),
                experts.first_expert);

  Activations input(call.x, call.norm_weight, call.eps);
  const bool router_tiles = call.arithmetic.batch_invariant || tokens > 32;
  launcher.begin_stage("norm + router");
  if (tiles) {
    input.in_form(launcher, matmul.form_for(experts.gate_up.gate.type), router_tiles);
    if (!router_tiles) launcher.alongside();
  }
  const Tensor logits =
      Matmul(launcher, router_tiles, call.arithmetic, tokens).multiply_precisely(input, layer.router);

  // The shared expert needs no routing, so its halves run beside the router and the top-k.
  Combination combination{.weights = launcher.view(weights), .scale = 1};
  Matmul dense(launcher, tiles, call.arithmetic, tokens);
  dense.count_as_expert();
  Tensor shared_products;
  if (layer.shared.gate && !call.cached.only_routes) {
    if (tiles == router_tiles) launcher.alongside();  // or else its input is made beside the router
    shared_products = queue_shared_gate_up(launcher, call, dense, input, combination);
  }
  launcher.begin_stage("top-k");
  const RouteArguments route =
      route_arguments(launcher, {logits, layer.routing, ids, weights}, layer.router_bias);
  const bool skips_top_k = !call.is_cached() && !call.cached.only_routes &&
                           matmul.takes_over(route, input, banks_of(experts.gate_up));
  if (!skips_top_k) launch_route(launcher, route, tokens);
  if (call.cached.only_routes) return "route";
  if (layer.shared.gate) {
    if (!skips_top_k) launcher.alongside();
    combination.shared_rows =
        launcher.view(queue_shared_down(launcher, layer.shared_as_experts(), dense, shared_products));
    if (skips_top_k) launcher.alongside();
  }
  if (call.is_block()) {
    combination.residual = launcher.view(call.x);
    combination.scale = call.residual_scale;
  }
  queue_experts(launcher, matmul, input, experts, combination, call.out);
  return matmul.kernel_name(experts.gate_up.gate.type);
}

}  // namespace gatefuse::vulkan
