// The matmul and MoE operators as sequences of kernels.

#include "backends/cuda/operators.h"

#include <array>
#include <optional>

#include "backends/cuda/matmul/strip/launch.h"
#include "backends/cuda/matmul/vector/launch.h"
#include "backends/cuda/moe/dense.h"
#include "backends/cuda/moe/few_tokens.h"
#include "backends/cuda/moe/relay.h"
#include "backends/cuda/moe/routed_matmul.h"

namespace gatefuse::cuda {

namespace {

Slots slots_of(const Tensor& ids, int64_t experts, int64_t first_expert = 0) {
  return {view_of(ids), static_cast<int>(ids.shape[0]), static_cast<int>(ids.shape[1]),
          static_cast<int>(first_expert), static_cast<int>(experts)};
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
  RoutedMatmul matmul(launcher, way, arithmetic.precision, slots_of(ids, experts), true);
  matmul.multiply(input, banks, out, true);
  return matmul.kernel_name();
}

struct ExpertBanks {
  Banks gate_up;
  Banks down;
};

ExpertBanks banks_of(const Experts& experts, const SharedExpert& shared = {}) {
  ExpertBanks banks{Banks::of(experts.gate_up), Banks::down_of(experts)};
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

// Whether the shared expert is laid out as the routed ones are.
bool has_experts_form(const MoeWeights& weights) {
  const Experts& experts = weights.experts;
  const GateUp& gate_up = experts.gate_up;
  const auto is_like = [](const Tensor& matrix, const Tensor& bank) {
    return matrix.type == bank.type && matrix.shape[0] == bank.shape[1] && matrix.shape[1] == bank.shape[2] &&
           matrix.strides[0] == bank.strides[1];
  };
  const SharedExpert& shared = weights.shared;
  const bool has_scales = gate_up.gate_scale || gate_up.up_scale || experts.down_scale || shared.gate_scale ||
                          shared.up_scale || shared.down_scale;
  return !gate_up.gate_bias && !gate_up.up_bias && !experts.down_bias && !has_scales &&
         gate_up.gate.type == gate_up.up.type && is_like(shared.gate, gate_up.gate) &&
         is_like(shared.up, gate_up.up) && is_like(shared.down, experts.down);
}

// Whether the shared expert can be one more slot of each token, which saves its two launches. That depends on
// addresses and needs less memory, so a plan goes without.
bool shares_launches(const Launcher& launcher, const MoeLayer& layer, Way way) {
  const Experts& experts = layer.weights.experts;
  const SharedExpert& shared = layer.weights.shared;
  const auto is_aligned = [](const Tensor& matrix) {
    return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0;
  };
  const int top_k = layer.weights.routing.top_k;
  if (!shared.gate || !launcher.launches() || experts.count() == 0 || top_k == max_top_k ||
      !has_experts_form(layer.weights) || !is_aligned(shared.gate) || !is_aligned(shared.up) ||
      !is_aligned(shared.down))
    return false;
  if (way != Way::tiles) return way == Way::token;
  const ExpertBanks banks = banks_of(experts);
  const int64_t slots = layer.x.shape[0] * (top_k + 1);
  return uses_stream(launcher.gpu(), banks.gate_up, {view_of(layer.x), view_of(layer.norm_weight)}, slots) &&
         uses_stream(launcher.gpu(), banks.down, {View{.vectors = true}}, slots);
}

// The strip kernel's lead is less than the two launches of a shared expert, unless the tokens are many.
// They must be more still if the stream kernel would save those launches.
bool prefers_strip(const Gpu& gpu, const MoeLayer& layer) {
  constexpr int most_joined_tokens = 64;
  const MoeWeights& weights = layer.weights;
  if (!suits_strip(gpu, weights.experts.gate_up.gate)) return false;
  if (!weights.shared.gate) return true;
  const bool would_join =
      weights.shared.gate.shape[0] == weights.experts.ffn_size() && !has_experts_form(weights);
  return layer.x.shape[0] > (would_join ? most_joined_tokens : StreamTile::tokens);
}

// A shared expert that is no slot. Its two matmuls join the launches of the routed experts if all four
// stream, and otherwise come between those.
class SharedMatmuls {
 public:
  SharedMatmuls(Launcher& launcher, const MoeLayer& layer, Way way, RoutedMatmul& routed,
                const MatmulInput& input)
      : launcher_(launcher),
        routed_(routed),
        banks_(banks_of(layer.weights.shared_as_experts())),
        matmul_(launcher, way, layer.arithmetic.precision, dense_slots(layer.x), false),
        hidden_(matmul_.take_slots(intermediate_type(layer.arithmetic, way), banks_.down.first.columns())),
        // f32 on either kernel, so that a workspace for many tokens also serves a few.
        out_(matmul_.take_slots(Type::f32, layer.x.columns())) {
    const ExpertBanks experts = banks_of(layer.weights.experts);
    const auto joins = [&](const MatmulInput& both, const Banks& own, const Banks& other) {
      const auto has_one_format = [](const Banks& banks) {
        return !banks.up || banks.up.type == banks.first.type;
      };
      return has_one_format(own) && has_one_format(other) &&
             joins_routed_stream(launcher.gpu(), own, other) && matmul_.streams(both, own) &&
             routed.streams(both, other);
    };
    matmul_.allow_early_start();
    joins_ = launcher.launches() && !prefers_strip(launcher.gpu(), layer) &&
             joins(input, banks_.gate_up, experts.gate_up) &&
             joins(input_of(hidden_), banks_.down, experts.down);
  }

  void before_gate_up(MatmulInput& input) {
    if (joins_) routed_.bring_along(matmul_.plan_stream(input, banks_.gate_up, hidden_));
  }

  // Returns where the results will be.
  View before_down(MatmulInput& input) {
    MatmulInput hidden = input_of(hidden_);
    if (joins_) {
      routed_.bring_along(matmul_.plan_stream(hidden, banks_.down, out_));
    } else {
      launcher_.begin_stage("shared expert");
      matmul_.multiply(input, banks_.gate_up, hidden_, false);
      matmul_.multiply(hidden, banks_.down, out_, false);
    }
    return view_of(out_);
  }

 private:
  Launcher& launcher_;
  RoutedMatmul& routed_;
  ExpertBanks banks_;
  RoutedMatmul matmul_;
  Tensor hidden_;
  Tensor out_;
  bool joins_ = false;
};

// The router kernels read floats.
Tensor float_router(Launcher& launcher, const Tensor& router) {
  if (is_float(router.type)) return router;
  const Tensor decoded = launcher.arena().take(Type::f32, {router.shape[0], router.shape[1]});
  queue(launcher, Dequantize{router, decoded});
  return decoded;
}

// What a layer's router leaves for its experts.
struct Routed {
  Tensor ids;
  Tensor weights;
  Tensor shared_logit;  // optional

  static Routed take(Arena& arena, const MoeLayer& layer) {
    const int64_t tokens = layer.x.shape[0];
    const int top_k = layer.weights.routing.top_k;
    return {layer.chosen_ids ? layer.chosen_ids : arena.take(Type::i32, {tokens, top_k}),
            layer.chosen_weights ? layer.chosen_weights : arena.take(Type::f32, {tokens, top_k}),
            layer.weights.shared.router ? arena.take(Type::f32, {tokens}) : Tensor{}};
  }

  // With room for logits in that many parts, which still lack that bias.
  RoutingArguments routing(Arena& arena, const MoeLayer& layer, int64_t parts, const Tensor& bias) const {
    const int64_t experts = layer.weights.router.shape[0];
    const Tensor logits =
        arena.take(Type::f32, {layer.x.shape[0], parts, round_up(experts, 4)}).slice(2, 0, experts);
    return routing_of(layer.weights.routing, logits, bias, ids, weights);
  }

  Combination combination(const MoeLayer& layer) const {
    return {.weights = view_of(weights),
            .shared_gate = column_of(shared_logit),
            .residual = layer.is_block() ? view_of(layer.x) : View{},
            .scale = layer.is_block() ? layer.residual_scale : 1};
  }
};

NormedInput normed_input(const MoeLayer& layer) {
  return {view_of(layer.x), view_of(layer.norm_weight), layer.eps};
}

Tensor take_normed(Arena& arena, const MoeLayer& layer) {
  return layer.is_block() ? arena.take(Type::f32, {layer.x.shape[0], layer.x.columns()}) : layer.x;
}

// For a few tokens. Returns the routing if that is left to the matmul kernels, which saves a launch.
RoutingArguments queue_token_routing(Launcher& launcher, const MoeLayer& layer, const Routed& routed,
                                     const Tensor& normed, bool rehearses) {
  const auto tokens = static_cast<int>(layer.x.shape[0]);
  launcher.begin_stage("norm + router");
  const View router = view_of(float_router(launcher, layer.weights.router));
  const RoutingArguments routing = routed.routing(launcher.arena(), layer, 1, {});
  launch_token_router(launcher,
                      {normed_input(layer), router, view_of(layer.weights.router_bias),
                       view_of(layer.weights.shared.router), routing.logits, column_of(routed.shared_logit),
                       layer.is_block() ? view_of(normed) : View{}, rehearses},
                      tokens);
  if (tokens <= 2 && routing.has_few_experts() && !layer.is_cached()) return routing;
  launcher.begin_stage("top-k");
  launch_route(launcher, routing, tokens);
  return {};
}

// Whether the token kernel has one token's gate and up under way at once, in a block on each multiprocessor.
bool stages_at_once(const Gpu& gpu, const MoeLayer& layer) {
  const int64_t bytes = 2 * expert_bytes(layer.weights.experts.gate_up.gate) * layer.weights.routing.top_k;
  return gpu.warpgroups && layer.x.shape[0] == 1 && bytes <= int64_t{lone_gated_bytes} * gpu.multiprocessors;
}

// Routes the tokens, or leaves that to the token kernel, and returns the experts' input.
MatmulInput queue_routing(Launcher& launcher, const MoeLayer& layer, RoutedMatmul& matmul,
                          const Routed& routed) {
  const MoeWeights& layer_weights = layer.weights;
  const auto tokens = static_cast<int>(layer.x.shape[0]);
  if (matmul.uses_tiles()) {
    launcher.begin_stage("norm + router");
    const View router = view_of(float_router(launcher, layer_weights.router));
    MatmulInput input{normed_input(layer)};
    const RoutingArguments routing = routed.routing(
        launcher.arena(), layer, divide_up(layer.x.columns(), router_part_values), layer_weights.router_bias);
    launch_tile_router(launcher, {input.source, router, routing.logits, tokens},
                       layer.arithmetic.batch_invariant);
    launcher.begin_stage("top-k");
    input.is_old = true;
    // A plan goes without, since it must also serve the tile kernel.
    if (launcher.launches() && routing.has_few_experts() && !prefers_strip(launcher.gpu(), layer) &&
        matmul.streams(input, Banks::of(layer_weights.experts.gate_up))) {
      launch_few_routing(
          launcher,
          {input.source, routing, view_of(layer_weights.shared.router), column_of(routed.shared_logit)},
          tokens);
      return input;
    }
    PrepareArguments preparation = matmul.plan_preparation(input, layer_weights.experts.gate_up.gate.type);
    preparation.routing = routing;
    preparation.shared_router = view_of(layer_weights.shared.router);
    preparation.shared_logit = column_of(routed.shared_logit);
    launch_prepare(launcher, preparation, tokens);
    return input;
  }
  const Tensor normed = take_normed(launcher.arena(), layer);
  // Many small blocks of gate and up would spread unevenly if they started early.
  const bool rehearses = stages_at_once(launcher.gpu(), layer);
  matmul.route_within(queue_token_routing(launcher, layer, routed, normed, rehearses));
  return input_of(normed);
}

// Returns whether the vector kernel can serve. That depends on addresses and needs less memory, so a plan
// takes nothing for it.
bool queue_one_token(Launcher& launcher, const MoeLayer& layer, const Routed& routed) {
  if (!takes_vector(layer.arithmetic, layer.x)) return false;
  const Experts& experts = layer.weights.experts;
  if (experts.ffn_size() > longest_vector_row) return false;
  const SharedExpert& shared = layer.weights.shared;
  // The token kernel is quicker if it needs no more launches, unless a model's vector launches lie around it.
  const Way way = choose_way(launcher.gpu(), layer.arithmetic, 1, layer.weights.routing.top_k,
                             {experts.gate_up.gate, experts.down});
  if (!layer.settled && way == Way::token && (!shared.gate || has_experts_form(layer.weights))) return false;
  const Slots slots = slots_of(layer.ids_in_banks(routed.ids), experts.count(), experts.first_expert);
  Arena arena = launcher.arena();
  const Tensor normed = take_normed(arena, layer);
  const Tensor hidden = arena.take(Type::f32, {1, slots.top_k, experts.ffn_size()});
  const Tensor shared_hidden = shared.gate ? arena.take(Type::f32, {1, shared.gate.shape[0]}) : Tensor{};
  const ExpertBanks banks = banks_of(experts);
  const ExpertBanks shared_banks = banks_of(layer.weights.shared_as_experts());
  const std::array all_gate_up{VectorProduct{shared_banks.gate_up, view_of(normed), shared_hidden},
                               VectorProduct{banks.gate_up, view_of(normed), hidden}};
  const std::array all_down{VectorProduct{shared_banks.down, view_of(shared_hidden), layer.out},
                            VectorProduct{banks.down, view_of(hidden), layer.out}};
  const auto gate_up = std::span(all_gate_up).last(shared.gate ? 2 : 1);
  const auto down = std::span(all_down).last(gate_up.size());
  VectorCall first{.early = layer.settled, .slots = slots};
  VectorCall second{.combines = true,
                    .early = true,
                    .routes_early = true,
                    .slots = slots,
                    .combination = routed.combination(layer)};
  if (!suits_vector(launcher.gpu(), gate_up, first) || !suits_vector(launcher.gpu(), down, second))
    return false;
  if (!launcher.launches()) return true;

  launcher.arena() = arena;
  first.routing = second.routing = queue_token_routing(launcher, layer, routed, normed, true);
  if (layer.cached.only_routes) return true;
  launch_question(launcher, layer, routed.ids, routed.weights);
  launcher.begin_stage("gate/up");
  const int held = launch_vector_matmul(launcher, gate_up, first);
  launcher.begin_stage("down");
  launch_vector_matmul(launcher, down, second, held);
  launch_collection(launcher, layer);
  return true;
}

}  // namespace

const char* queue(Launcher& launcher, const Route& operation) {
  launch_route(launcher,
               routing_of(operation.routing, operation.logits, {}, operation.ids, operation.weights),
               static_cast<int>(operation.logits.shape[0]));
  return "route";
}

const char* queue(Launcher& launcher, const ExpertMatmul& operation) {
  return queue_routed(launcher, operation.arithmetic, operation.x,
                      Banks::of(Projection{operation.weight, operation.bias, operation.weight_scale}),
                      operation.ids, operation.out);
}

const char* queue(Launcher& launcher, const ExpertGateUp& operation) {
  return queue_routed(launcher, operation.arithmetic, operation.x, Banks::of(operation.gate_up),
                      operation.ids, operation.out);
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
  RoutedMatmul matmul(launcher, way, operation.arithmetic.precision, slots, true);
  MatmulInput input = input_of(operation.x);
  const ExpertBanks banks = banks_of(experts);
  MatmulInput hidden = queue_gate_up(launcher, matmul, input, banks, type);
  launcher.begin_stage("down");
  matmul.multiply_and_combine(hidden, banks.down, {view_of(operation.weights)}, type, operation.out);
  return matmul.kernel_name();
}

const char* queue(Launcher& launcher, const MoeLayer& operation) {
  if (operation.is_dense()) return queue_dense_layer(launcher, operation);
  const Routed routed = Routed::take(launcher.arena(), operation);
  const bool as_vector = queue_one_token(launcher, operation, routed);
  if (as_vector && launcher.launches()) return "vector";

  const Experts& experts = operation.weights.experts;
  const SharedExpert& shared = operation.weights.shared;
  const int64_t tokens = operation.x.shape[0];
  const int top_k = operation.weights.routing.top_k;
  const Way way =
      choose_way(launcher.gpu(), operation.arithmetic, tokens, top_k, {experts.gate_up.gate, experts.down});
  const Type type = intermediate_type(operation.arithmetic, way);
  Slots slots = slots_of(operation.ids_in_banks(routed.ids), experts.count(), experts.first_expert);
  slots.with_shared = shares_launches(launcher, operation, way);
  slots.top_k += slots.with_shared ? 1 : 0;
  const ExpertBanks banks = banks_of(experts, slots.with_shared ? shared : SharedExpert{});
  RoutedMatmul matmul(launcher, way, operation.arithmetic.precision, slots, true);
  MatmulInput input = queue_routing(launcher, operation, matmul, routed);
  if (operation.cached.only_routes) return "route";
  launch_question(launcher, operation, routed.ids, routed.weights);
  std::optional<SharedMatmuls> apart;
  if (shared.gate && !slots.with_shared)
    apart.emplace(launcher, operation, way, matmul, input).before_gate_up(input);
  MatmulInput hidden = queue_gate_up(launcher, matmul, input, banks, type);
  Combination combination = routed.combination(operation);
  if (apart) combination.shared = apart->before_down(input);
  launcher.begin_stage("down");
  matmul.multiply_and_combine(hidden, banks.down, combination, type, operation.out);
  launch_collection(launcher, operation);
  return as_vector ? "vector" : matmul.kernel_name();
}

}  // namespace gatefuse::cuda
