// The experts and the whole layer. All of x is encoded before any of out is written, so they may be one.
#include <cstring>
#include <numeric>
#include <optional>

#include "backends/cpu/operators.h"
#include "backends/cpu/products.h"

namespace gatefuse::cpu {
namespace {

// Gate, up and down of the routed experts, or of the shared one.
class FeedForward {
 public:
  FeedForward(Context& context, Inputs& inputs, const Schedule& schedule, const Experts& experts,
              Precision precision)
      : schedule_(schedule),
        activation_(experts.gate_up.activation),
        gate_(inputs.feed(context, experts.gate_up.gate, experts.gate_up.gate_bias, precision)),
        up_(inputs.feed(context, experts.gate_up.up, experts.gate_up.up_bias, precision)),
        hidden_(
            context.arena.take(Type::f32, {schedule.tokens() * schedule.top_k(), experts.down.columns()})),
        hidden_inputs_(hidden_.rows(), hidden_.columns(), Inputs::Rows::by_slot),
        down_(hidden_inputs_.feed(context, experts.down, experts.down_bias, precision)) {}

  const char* kernel_name() const { return gate_.kernel->name; }

  void run_gate_up(Context& context) const {
    project_gated(context, schedule_, gate_, up_, activation_, {hidden_, true});
    context.end_stage("gate/up");
    context.for_rows(schedule_.filled_slots(), hidden_.columns(), [&](int64_t position) {
      hidden_inputs_.encode_row(context, position, hidden_, hidden_.at(position));
    });
    context.end_stage("rounding");
  }

  Term down(const Tensor& weights) const {
    return {&schedule_, &down_, static_cast<const float*>(weights.data)};
  }

 private:
  const Schedule& schedule_;
  Activation activation_;
  Bank gate_;
  Bank up_;
  Tensor hidden_;
  Inputs hidden_inputs_;
  Bank down_;
};

class SharedFeedForward {
 public:
  SharedFeedForward(Context& context, Inputs& inputs, const Schedule& dense, const MoeLayer& layer)
      : dense_(dense),
        expert_(context, inputs, dense, as_experts(layer.weights), layer.arithmetic.precision),
        weights_(context.arena.take(Type::f32, {dense.tokens(), 1})) {
    const Tensor& router = layer.weights.shared.router;
    if (router) router_ = inputs.feed(context, router.repeat(0, 1), {}, Precision::exact);
  }

  // Runs all but the down projection.
  Term prepare(Context& context) const {
    if (router_) project(context, dense_, *router_, {weights_});
    for (float& weight : std::span(static_cast<float*>(weights_.data), dense_.tokens())) {
      weight = router_ ? static_cast<float>(logistic(weight)) : 1;
    }
    context.end_stage("router");
    expert_.run_gate_up(context);
    return expert_.down(weights_);
  }

 private:
  static Experts as_experts(const MoeWeights& weights) {
    const SharedExpert& shared = weights.shared;
    return {{shared.gate, shared.up, {}, {}, weights.experts.gate_up.activation}, shared.down};
  }

  const Schedule& dense_;
  FeedForward expert_;
  Tensor weights_;
  std::optional<Bank> router_;
};

// In double, since the squares of f32 activations may not fit an f32.
double sum_of_squares(const Context& context, const Tensor& x, const std::byte* row) {
  constexpr int chains = 8;
  double sums[chains] = {};
  for_pieces(x.columns(), [&](int64_t first, int count) {
    float values[piece_values];
    context.load(x, row, first, count, values);
    std::fill(values + count, values + round_up(count, chains), 0.0F);
    for (int i = 0; i < count; i += chains) {
      for (int chain = 0; chain < chains; ++chain)
        sums[chain] += double{values[i + chain]} * values[i + chain];
    }
  });
  return std::accumulate(sums, sums + chains, 0.0);
}

void encode_normalized(const Context& context, const MoeLayer& layer, const Inputs& inputs) {
  const Tensor& x = layer.x;
  context.for_rows(x.shape[0], 4 * x.columns(), [&](int64_t token) {
    const double mean_square = sum_of_squares(context, x, x.at(token)) / static_cast<double>(x.columns());
    const auto factor = static_cast<float>(1 / std::sqrt(mean_square + layer.eps));
    for_pieces(x.columns(), [&](int64_t first, int count) {
      float values[piece_values];
      float weights[piece_values];
      context.load(x, x.at(token), first, count, values);
      context.load(layer.norm_weight, layer.norm_weight.at(), first, count, weights);
      for (int i = 0; i < count; ++i) values[i] = values[i] * factor * weights[i];
      inputs.encode_piece(token, first, count, values);
    });
  });
}

void copy_if_wanted(const Tensor& from, const Tensor& to) {
  for (int64_t token = 0; to && token < to.shape[0]; ++token)
    std::memcpy(to.at(token), from.at(token), from.strides[0]);
}

}  // namespace

void execute(Context& context, const MoeExperts& operation) {
  const int64_t tokens = operation.ids.shape[0];
  const int64_t top_k = operation.ids.shape[1];
  Schedule schedule(context, tokens, top_k, operation.experts.count());
  Inputs inputs(tokens, operation.x.columns(), Inputs::Rows::by_token);
  const FeedForward experts(context, inputs, schedule, operation.experts, operation.arithmetic.precision);
  const Tensor weights = context.arena.take(Type::f32, {tokens, top_k});
  const WeightedSum sum(context, operation.out);
  context.kernel_name = experts.kernel_name();
  if (context.planning()) return;

  inputs.encode(context, operation.x, schedule);
  context.end_stage("rounding");
  for (int64_t token = 0; token < tokens; ++token) {
    context.load(operation.weights, operation.weights.at(token), 0, top_k,
                 reinterpret_cast<float*>(weights.at(token)));
  }
  schedule.sort(operation.ids, operation.experts.first_expert);
  context.end_stage("top-k, sort");
  experts.run_gate_up(context);
  const Term term = experts.down(weights);
  sum.run(context, {&term, 1}, {}, 1);
  context.end_stage("down, combine");
}

void execute(Context& context, const MoeLayer& operation) {
  const MoeWeights& weights = operation.weights;
  const int64_t tokens = operation.x.shape[0];
  const int64_t top_k = weights.routing.top_k;
  const Schedule dense(context, tokens);
  Schedule schedule(context, tokens, top_k, weights.experts.count());
  Inputs inputs(tokens, operation.x.columns(), Inputs::Rows::by_token);
  const Bank router = inputs.feed(context, weights.router, weights.router_bias, Precision::exact);
  const Route route{context.arena.take(Type::f32, {tokens, weights.router.shape[0]}), weights.routing,
                    context.arena.take(Type::i32, {tokens, top_k}),
                    context.arena.take(Type::f32, {tokens, top_k})};
  const FeedForward experts(context, inputs, schedule, weights.experts, operation.arithmetic.precision);
  std::optional<SharedFeedForward> shared;
  if (weights.shared.gate) shared.emplace(context, inputs, dense, operation);
  const WeightedSum sum(context, operation.out);
  context.kernel_name = experts.kernel_name();
  if (context.planning()) return;

  if (operation.is_block()) {
    encode_normalized(context, operation, inputs);
    context.end_stage("norm");
  } else {
    inputs.encode(context, operation.x, dense);
    context.end_stage("rounding");
  }
  project(context, dense, router, {route.logits});
  context.end_stage("router");
  execute(context, route);
  copy_if_wanted(route.ids, operation.chosen_ids);
  copy_if_wanted(route.weights, operation.chosen_weights);
  schedule.sort(route.ids, weights.experts.first_expert);
  context.end_stage("top-k, sort");
  experts.run_gate_up(context);
  const Term terms[] = {experts.down(route.weights), shared ? shared->prepare(context) : Term{}};
  sum.run(context, std::span(terms, shared ? 2 : 1), operation.is_block() ? operation.x : Tensor{},
          operation.is_block() ? operation.residual_scale : 1);
  context.end_stage("down, combine");
}

}  // namespace gatefuse::cpu
