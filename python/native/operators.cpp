// Pairs the Python arguments of each operator with the fields of its struct, and gives its results' shapes.
#include "operators.h"

namespace gatefuse::python {
namespace {

#define ARRAY(field) given.array(#field, call.field)
#define UPDATED(field) given.array(#field, call.field, Access::update)
#define OPTION(field) given.option(#field, call.field)

void read(Arguments& given, Arithmetic& call) {
  given.choice("precision", call.precision, {"fast", "exact"});
  OPTION(batch_invariant);
}

void read(Arguments& given, Routing& call) {
  OPTION(top_k);
  OPTION(normalize);
  given.choice("score", call.score, {"softmax", "sigmoid"});
  ARRAY(bias);
  OPTION(groups);
  OPTION(top_groups);
  OPTION(scale);
}

void read(Arguments& given, GateUp& call) {
  ARRAY(gate);
  ARRAY(up);
  ARRAY(gate_bias);
  ARRAY(up_bias);
  OPTION(activation);
}

void read(Arguments& given, Experts& call) {
  read(given, call.gate_up);
  ARRAY(down);
  ARRAY(down_bias);
  OPTION(first_expert);
}

void read(Arguments& given, AttentionOptions& call) {
  OPTION(scale);
  OPTION(batch_invariant);
}

void output_like(Arguments& given, Tensor& out, const Tensor& model, Type type) {
  given.output(out, type, std::span(model.shape).first(model.rank));
}

void read(Arguments& given, Dequantize& call) {
  given.array("w", call.weight);
  output_like(given, call.out, call.weight, Type::f32);
}

void read(Arguments& given, GatherRows& call) {
  ARRAY(ids);
  given.array("w", call.weight);
  given.output(call.out, Type::f32, {call.ids.shape[0], call.weight.shape[1]});
}

void read(Arguments& given, Linear& call) {
  ARRAY(x);
  given.array("w", call.weight);
  ARRAY(bias);
  read(given, call.arithmetic);
  given.output(call.out, call.x.type, {call.x.shape[0], call.weight.shape[0]});
}

void read(Arguments& given, Route& call) {
  ARRAY(logits);
  read(given, call.routing);
  given.result("ids", call.ids, Type::i32, {call.logits.shape[0], call.routing.top_k});
  given.result("weights", call.weights, Type::f32, {call.logits.shape[0], call.routing.top_k});
}

void read(Arguments& given, ExpertMatmul& call) {
  ARRAY(x);
  given.array("w", call.weight);
  ARRAY(ids);
  ARRAY(bias);
  read(given, call.arithmetic);
  given.output(call.out, call.x.type, {call.ids.shape[0], call.ids.shape[1], call.weight.shape[1]});
}

void read(Arguments& given, ExpertGateUp& call) {
  ARRAY(x);
  read(given, call.gate_up);
  ARRAY(ids);
  read(given, call.arithmetic);
  given.output(call.out, call.x.type, {call.ids.shape[0], call.ids.shape[1], call.gate_up.gate.shape[1]});
}

void read(Arguments& given, Combine& call) {
  ARRAY(slots);
  ARRAY(weights);
  ARRAY(shared);
  ARRAY(shared_gate);
  given.output(call.out, call.slots.type, {call.slots.shape[0], call.slots.shape[2]});
}

void read(Arguments& given, MoeExperts& call) {
  ARRAY(x);
  read(given, call.experts);
  ARRAY(ids);
  ARRAY(weights);
  read(given, call.arithmetic);
  output_like(given, call.out, call.x, call.x.type);
}

void read(Arguments& given, MoeWeights& call) {
  ARRAY(router);
  ARRAY(router_bias);
  read(given, call.routing);
  read(given, call.experts);
  given.array("shared_gate", call.shared.gate);
  given.array("shared_up", call.shared.up);
  given.array("shared_down", call.shared.down);
  given.array("shared_router", call.shared.router);
}

void read(Arguments& given, MoeLayer& call) {
  const bool in_place = given.has("out") && given.find("out").is(given.find("x"));
  given.array("x", call.x, in_place ? Access::update : Access::read);
  read(given, call.weights);
  read(given, call.arithmetic);
  ARRAY(norm_weight);
  OPTION(eps);
  OPTION(residual_scale);
  output_like(given, call.out, call.x, call.x.type);
  given.array("chosen_ids", call.chosen_ids, Access::write);
  given.array("chosen_weights", call.chosen_weights, Access::write);
}

bool wants_norm(Arguments& given) {
  bool norm = true;
  given.option("norm", norm);
  if (!norm && given.has("out")) given.subject("out").refuse("expected it only with norm, got it without");
  if (!norm && !given.has("y")) given.subject("y").refuse("expected an array, since norm is off, got None");
  return norm;
}

void read(Arguments& given, ResidualNorm& call) {
  given.array("x", call.x, given.has("y") ? Access::update : Access::read);
  ARRAY(y);
  ARRAY(weight);
  ARRAY(rows);
  ARRAY(gate);
  ARRAY(scale);
  ARRAY(shift);
  ARRAY(bias);
  ARRAY(layer_scale);
  OPTION(eps);
  OPTION(out_scale);
  if (wants_norm(given)) output_like(given, call.out, call.x, call.x.type);
}

void read(Arguments& given, QkNormRope& call) {
  UPDATED(q);
  UPDATED(k);
  given.array("v", call.v, given.has("v_bias") ? Access::update : Access::read);
  given.table("cos", call.cos);
  given.table("sin", call.sin);
  ARRAY(positions);
  ARRAY(q_weight);
  ARRAY(k_weight);
  ARRAY(q_bias);
  ARRAY(k_bias);
  ARRAY(v_bias);
  OPTION(norm);
  OPTION(interleaved);
  OPTION(eps);
  OPTION(q_scale);
  OPTION(bias_scale);
}

void read(Arguments& given, GatedActivation& call) {
  ARRAY(gate);
  ARRAY(up);
  ARRAY(gate_bias);
  ARRAY(up_bias);
  given.option("kind", call.activation);
  OPTION(out_scale);
  output_like(given, call.out, call.gate, call.gate.type);
}

void read(Arguments& given, SplitQkv& call) {
  ARRAY(qkv);
  for (const auto& [name, part] :
       {std::pair{"q_width", &call.q}, {"k_width", &call.k}, {"v_width", &call.v}}) {
    int64_t width = 0;
    given.option(name, width);
    if (width < 0 || width > INT32_MAX / 2)
      given.subject(name).refuse("expected a count of columns, got ", width);
    given.result(name, *part, call.qkv.type, {call.qkv.shape[0], width});
  }
}

void read(Arguments& given, KvAppend& call) {
  ARRAY(k);
  ARRAY(v);
  UPDATED(k_cache);
  UPDATED(v_cache);
  ARRAY(slots);
  ARRAY(positions);
}

void read(Arguments& given, Attention& call) {
  ARRAY(q);
  ARRAY(k);
  ARRAY(v);
  OPTION(causal);
  OPTION(out_scale);
  read(given, call.options);
  output_like(given, call.out, call.q, call.q.type);
}

void read(Arguments& given, CachedAttention& call) {
  ARRAY(q);
  ARRAY(k_cache);
  ARRAY(v_cache);
  ARRAY(query_starts);
  ARRAY(key_lengths);
  ARRAY(slots);
  ARRAY(sinks);
  if (given.has("window")) {
    OPTION(window);
    if (call.window < 1)
      given.subject("window").refuse("expected at least 1 key, or None, got ", call.window);
  }
  read(given, call.options);
  output_like(given, call.out, call.q, call.q.type);
}

void read(Arguments& given, Sequences& call) {
  ARRAY(starts);
  ARRAY(slots);
  ARRAY(lengths);
}

void read(Arguments& given, CausalConv& call) {
  ARRAY(x);
  ARRAY(weight);
  UPDATED(state);
  read(given, call.sequences);
  OPTION(silu);
  output_like(given, call.out, call.x, call.x.type);
}

void read(Arguments& given, GatedDelta& call) {
  ARRAY(q);
  ARRAY(k);
  ARRAY(v);
  ARRAY(decay);
  ARRAY(decay_bias);
  ARRAY(decay_scale);
  ARRAY(strength);
  UPDATED(state);
  read(given, call.sequences);
  OPTION(tiled_heads);
  OPTION(eps);
  output_like(given, call.out, call.v, call.v.type);
}

void read(Arguments& /*given*/, Sample& /*call*/) { fail(Status::unsupported, "sample has no binding"); }

template <class... Calls>
Operation find_among(std::string_view name, std::type_identity<std::variant<Calls...>> /*list*/) {
  Operation operation;
  if (((name == Calls::name && (operation.emplace<Calls>(), true)) || ...)) return operation;
  fail(Status::invalid_argument, "expected the name of an operator, got '", name, "'");
}

}  // namespace

Operation operation_named(std::string_view name) { return find_among(name, std::type_identity<Operation>()); }

void read_operation(Arguments& given, Operation& operation) {
  std::visit([&](auto& call) { read(given, call); }, operation);
}

}  // namespace gatefuse::python
