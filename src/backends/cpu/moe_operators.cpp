// The experts and the whole layer. All of x is encoded before any of out is written, so they may be one.
#include <cstring>
#include <numeric>
#include <optional>

#include "backends/cpu/operators.h"
#include "backends/cpu/products.h"
#include "backends/cpu/weighted_sum.h"

namespace gatefuse::cpu {
namespace {

// F32 rows a cache line further apart than they need be, lest a column fall in one cache set.
Tensor take_slot_rows(Context& context, const Schedule& schedule, int64_t columns) {
  constexpr int64_t line = vector_alignment / sizeof(float);
  const int64_t padded = (divide_up(columns, line) | 1) * line;
  return context.arena.take(Type::f32, {schedule.tokens() * schedule.top_k(), padded}).slice(1, 0, columns);
}

// Gate, up and down of the routed experts, or of the shared one.
class FeedForward {
 public:
  FeedForward(Context& context, Inputs& inputs, const Schedule& schedule, const Experts& experts,
              Arithmetic arithmetic)
      : schedule_(schedule),
        activation_(experts.gate_up.activation),
        gate_(inputs.feed(context, schedule,
                          {experts.gate_up.gate, experts.gate_up.gate_bias, experts.gate_up.gate_scale},
                          arithmetic)),
        up_(inputs.feed(context, schedule,
                        {experts.gate_up.up, experts.gate_up.up_bias, experts.gate_up.up_scale}, arithmetic)),
        hidden_inputs_(schedule.tokens() * schedule.top_k(), experts.down.columns(), Inputs::Rows::by_slot),
        down_(hidden_inputs_.feed(context, schedule, {experts.down, experts.down_bias, experts.down_scale},
                                  arithmetic)),
        results_(take_slot_rows(context, schedule, std::max(experts.down.columns(), down_.weight.shape[1]))) {
  }

  const char* kernel_name() const { return gate_.kernel->name; }

  void run(Context& context) const {
    const Tensor hidden = results_.slice(1, 0, down_.weight.columns());
    project_gated(context, schedule_, gate_, up_, activation_, hidden);
    context.end_stage("gate/up");
    hidden_inputs_.encode(context, hidden, schedule_);
    context.end_stage("rounding");
    project(context, schedule_, down_, results_.slice(1, 0, down_.weight.shape[1]));
    context.end_stage("down");
  }

  void add_slot(WeightedSum& sum, int64_t slot, float weight) const {
    sum.add(results_, results_.at(slot), weight);
  }

  // Adds those of a token's slots that are not empty.
  void add_slots(const Context& context, WeightedSum& sum, const Tensor& ids, const Tensor& weights,
                 int64_t token, float scale) const {
    const int64_t top_k = schedule_.top_k();
    float values[max_top_k];
    context.load(weights, weights.at(token), 0, top_k, values);
    for (int64_t choice = 0; choice < top_k; ++choice) {
      if (schedule_.holds(id_at(ids, ids.at(token), choice)))
        add_slot(sum, token * top_k + choice, scale * values[choice]);
    }
  }

 private:
  const Schedule& schedule_;
  Activation activation_;
  Bank gate_;
  Bank up_;
  Inputs hidden_inputs_;
  Bank down_;
  Tensor results_;  // of gate and up until they are encoded, and then of down
};

class SharedFeedForward {
 public:
  SharedFeedForward(Context& context, Inputs& inputs, const Schedule& dense, const MoeLayer& layer)
      : dense_(dense),
        expert_(context, inputs, dense, layer.weights.shared_as_experts(), layer.arithmetic),
        logits_(context.arena.take(Type::f32, {dense.tokens(), 1})) {
    const Tensor& router = layer.weights.shared.router;
    if (router) router_ = inputs.feed(context, dense, {router.repeat(0, 1)}, {Precision::exact});
  }

  void run(Context& context) const {
    if (router_) project(context, dense_, *router_, logits_);
    context.end_stage("router");
    expert_.run(context);
  }

  void add(WeightedSum& sum, int64_t token, float scale) const {
    const double weight = router_ ? logistic(static_cast<const float*>(logits_.data)[token]) : 1;
    expert_.add_slot(sum, token, scale * static_cast<float>(weight));
  }

 private:
  const Schedule& dense_;
  FeedForward expert_;
  Tensor logits_;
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
      float buffer[piece_values];
      context.load(x, x.at(token), first, count, values);
      const float* weights = context.view(layer.norm_weight, layer.norm_weight.at(), first, count, buffer);
      for (int i = 0; i < count; ++i) values[i] = values[i] * factor * weights[i];
      inputs.encode_piece(token, first, count, values);
    });
  });
}

void copy_if_wanted(const Tensor& from, const Tensor& to) {
  for (int64_t token = 0; to && token < to.shape[0]; ++token)
    std::memcpy(to.at(token), from.at(token), from.strides[0]);
}

void encode_input(Context& context, const MoeLayer& layer, const Inputs& inputs, const Schedule& dense) {
  if (layer.is_block()) {
    encode_normalized(context, layer, inputs);
    context.end_stage("norm");
  } else {
    inputs.encode(context, layer.x, dense);
    context.end_stage("rounding");
  }
}

void execute_dense(Context& context, const MoeLayer& layer) {
  const int64_t tokens = layer.x.shape[0];
  const Schedule dense(context, tokens);
  Inputs inputs(tokens, layer.x.columns(), Inputs::Rows::by_token);
  const FeedForward expert(context, inputs, dense, layer.weights.experts, layer.arithmetic);
  context.kernel_name = expert.kernel_name();
  if (context.planning()) return;

  encode_input(context, layer, inputs, dense);
  expert.run(context);
  context.for_rows(tokens, layer.out.columns(), [&](int64_t token) {
    WeightedSum sum;
    expert.add_slot(sum, token, layer.is_block() ? layer.residual_scale : 1);
    if (layer.is_block()) sum.add(layer.x, layer.x.at(token), 1);
    sum.write(context, layer.out, layer.out.at(token));
  });
  context.end_stage("combine");
}

}  // namespace

void execute(Context& context, const MoeExperts& operation) {
  const int64_t tokens = operation.ids.shape[0];
  const int64_t top_k = operation.ids.shape[1];
  Schedule schedule(context, tokens, top_k, operation.experts.count(), operation.experts.first_expert);
  Inputs inputs(tokens, operation.x.columns(), Inputs::Rows::by_token);
  const FeedForward experts(context, inputs, schedule, operation.experts, operation.arithmetic);
  context.kernel_name = experts.kernel_name();
  if (context.planning()) return;

  inputs.encode(context, operation.x, schedule);
  context.end_stage("rounding");
  schedule.sort(operation.ids);
  context.end_stage("top-k, sort");
  experts.run(context);
  context.for_rows(tokens, top_k * operation.out.columns(), [&](int64_t token) {
    WeightedSum sum;
    experts.add_slots(context, sum, operation.ids, operation.weights, token, 1);
    sum.write(context, operation.out, operation.out.at(token));
  });
  context.end_stage("combine");
}

void execute(Context& context, const MoeLayer& operation) {
  if (operation.is_dense()) return execute_dense(context, operation);
  const MoeWeights& weights = operation.weights;
  const int64_t tokens = operation.x.shape[0];
  const int64_t top_k = weights.routing.top_k;
  const Schedule dense(context, tokens);
  Schedule schedule(context, tokens, top_k, weights.experts.count(), weights.experts.first_expert);
  Inputs inputs(tokens, operation.x.columns(), Inputs::Rows::by_token);
  const Bank router = inputs.feed(context, dense, {weights.router, weights.router_bias}, {Precision::exact});
  const Route route{context.arena.take(Type::f32, {tokens, weights.router.shape[0]}), weights.routing,
                    context.arena.take(Type::i32, {tokens, top_k}),
                    context.arena.take(Type::f32, {tokens, top_k})};
  const FeedForward experts(context, inputs, schedule, weights.experts, operation.arithmetic);
  std::optional<SharedFeedForward> shared;
  if (weights.shared.gate) shared.emplace(context, inputs, dense, operation);
  context.kernel_name = experts.kernel_name();
  if (context.planning()) return;

  encode_input(context, operation, inputs, dense);
  project(context, dense, router, route.logits);
  context.end_stage("router");
  execute(context, route);
  copy_if_wanted(route.ids, operation.chosen_ids);
  copy_if_wanted(route.weights, operation.chosen_weights);
  if (operation.cached.only_routes) return;
  const Tensor& ids = operation.ids_in_banks(route.ids);
  schedule.sort(ids);
  context.end_stage("top-k, sort");
  experts.run(context);
  if (shared) shared->run(context);
  const float scale = operation.is_block() ? operation.residual_scale : 1;
  context.for_rows(tokens, top_k * operation.out.columns(), [&](int64_t token) {
    WeightedSum sum;
    experts.add_slots(context, sum, ids, route.weights, token, scale);
    if (shared) shared->add(sum, token, scale);
    if (operation.is_block()) sum.add(operation.x, operation.x.at(token), 1);
    sum.write(context, operation.out, operation.out.at(token));
  });
  context.end_stage("combine");
}

}  // namespace gatefuse::cpu
