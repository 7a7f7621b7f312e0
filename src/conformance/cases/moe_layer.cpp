#include "conformance/cases/setting.h"
#include "conformance/layer_judge.h"
#include "synthetic/weights.h"

namespace gatefuse::conformance {
namespace {

struct Extras {
  bool block = false;
  bool reports_choice = true;
  Type router_format = Type::f32;
  bool router_bias = false;
  Routing routing;  // top_k comes from the Setting
  bool selection_bias = false;
  int64_t shared_size = 0;
  Type shared_format = Type::q8_0;
  bool shared_gated = false;
  int64_t first_expert = 0;  // the banks hold the experts from here on
  bool nan_token = false;
};

void add_router(Problem& problem, MoeWeights& weights, const Setting& setting, const Extras& extras,
                float deviation) {
  synthetic::Random& random = problem.random;
  const int64_t experts = setting.experts;
  problem.constant(weights.router,
                   synthetic::weights(extras.router_format, {experts, setting.columns}, random, deviation));
  // Without a bias, tiny tokens would have nothing but ties.
  if (extras.router_bias || setting.ids != Ids::uniform || !setting.has_plain_range()) {
    const HostTensor bias =
        synthetic::gaussian(setting.side, {experts}, random, setting.ids == Ids::skewed ? 2 : 0.5F);
    if (setting.ids == Ids::last)
      synthetic::fill_gaussian(bias.view().slice(0, experts - 1, 1), random, 0, 12);
    problem.constant(weights.router_bias, bias);
  }
  weights.routing = extras.routing;
  weights.routing.top_k = setting.top_k;
  if (extras.selection_bias)
    problem.constant(weights.routing.bias, synthetic::gaussian(Type::f32, {experts}, random, 0.2F));
}

void add_shared(Problem& problem, SharedExpert& shared, const Setting& setting, const Extras& extras,
                float deviation) {
  const int64_t size = extras.shared_size;
  const int64_t hidden = setting.columns;
  const Type format = extras.shared_format;
  add_weights(problem, shared.gate, setting, format, {size, hidden}, setting.weight_deviation);
  add_weights(problem, shared.up, setting, format, {size, hidden}, setting.weight_deviation);
  add_weights(problem, shared.down, setting, fitting_format(format, size), {hidden, size},
              setting.down_deviation);
  for (Tensor* scale : {&shared.gate_scale, &shared.up_scale, &shared.down_scale})
    add_scales(problem, *scale, setting, 1);
  if (extras.shared_gated)
    problem.constant(shared.router, synthetic::gaussian(setting.side, {hidden}, problem.random, deviation));
}

void build(Problem& problem, const Setting& setting, const Extras& extras) {
  auto& call = problem.start<MoeLayer>();
  add_activations(problem, call.x, setting);
  if (extras.nan_token) synthetic::fill_gaussian(call.x.select(0, setting.tokens / 2), problem.random, NAN);
  if (extras.block) {
    problem.constant(call.norm_weight,
                     synthetic::gaussian(setting.side, {setting.columns}, problem.random, 0.2F, 1));
    call.eps = problem.random.below(2) == 0 ? 1e-6F : 0.25F;
    call.residual_scale = problem.random.below(2) == 0 ? 1 : 0.22F;
  }
  // Keeps the logits near 1, where the scores tell experts apart.
  const float largest_input = extras.block ? 1 : setting.input_deviation * (setting.uneven_tokens ? 1e3F : 1);
  const float router_deviation =
      1 / std::sqrt(static_cast<float>(setting.columns)) / std::max(largest_input, 1.0F);
  add_router(problem, call.weights, setting, extras, router_deviation);
  Setting held = setting;
  held.experts -= extras.first_expert;
  add_experts(problem, call.weights.experts, held);
  call.weights.experts.first_expert = extras.first_expert;
  if (extras.shared_size != 0) add_shared(problem, call.weights.shared, setting, extras, router_deviation);
  add_hidden_output(problem, call.out, call.x, setting);
  if (extras.reports_choice) {
    problem.output(call.chosen_ids, Type::i32, {setting.tokens, setting.top_k});
    problem.output(call.chosen_weights, Type::f32, {setting.tokens, setting.top_k});
  }
  call.arithmetic = setting.arithmetic;
  call.settled = extras.block;
  problem.expect([&problem, &call, judge = LayerJudge(call)](const Outputs& outputs) {
    return judge.judge(problem.result(outputs, call.out), problem.result(outputs, call.chosen_ids),
                       problem.result(outputs, call.chosen_weights));
  });
}

void add(Cases& cases, const Setting& setting, const Extras& extras) {
  std::string suffix = join_text(extras.block ? ",block" : "", extras.reports_choice ? ",choice" : "");
  if (extras.router_format != Type::f32) suffix += join_text(",router-", extras.router_format);
  if (extras.shared_size != 0) {
    suffix += join_text(extras.shared_gated ? ",gated" : ",ungated", "-shared-", extras.shared_format, "-",
                        extras.shared_size);
  }
  add_case(
      cases, MoeLayer::name, Uses::experts, setting,
      [extras](Problem& problem, const Setting& same) { build(problem, same, extras); }, suffix);
}

void add_common(Cases& cases) {
  synthetic::Random random(4);
  for (const std::vector<Setting>& list : {bank_settings(4), matmul_settings(4), gated_settings(4)}) {
    for (Setting setting : list) {
      // A router gives only distinct and valid ids.
      if (setting.ids != Ids::uniform && setting.ids != Ids::skewed && setting.ids != Ids::last) continue;
      // Other tokens change the load on the experts, and with it the kernel.
      if (setting.property == Property::isolation) setting.arithmetic.batch_invariant = true;
      setting.id_type = Type::i32;
      Extras extras{.block = setting.has_plain_range() && random.below(2) == 0,
                    .reports_choice = random.below(2) == 0};
      if (random.below(4) == 0 && setting.layout != Layout::distant) {
        extras.shared_size = 64;
        extras.shared_format = setting.format;
        extras.shared_gated = random.below(2) == 0;
        extras.router_format = setting.has_plain_range() ? turn(float_types, random.below(3)) : Type::f32;
      }
      add(cases, setting, extras);
    }
  }
}

// The routing rules and extras of real models, at small sizes.
void add_models(Cases& cases, int64_t tokens, Precision precision) {
  const bool block = precision == Precision::fast;
  const auto model = [&](Setting setting, Extras extras) {
    setting.tokens = tokens;
    setting.arithmetic.precision = precision;
    setting.in_place = extras.block = block;
    setting.small = tokens == 3 && block && setting.experts <= 32;
    add(cases, setting, extras);
  };
  model({.label = "like-qwen3", .experts = 128, .top_k = 8, .down_format = Type::q6_k},
        {.reports_choice = false});
  model({.label = "like-qwen2", .rows = 96, .experts = 15, .top_k = 4, .down_format = Type::q8_0},
        {.routing = {.normalize = false},
         .shared_size = 768,
         .shared_format = Type::q6_k,
         .shared_gated = true});
  model({.label = "like-qwen3.5", .rows = 512, .experts = 40, .top_k = 8, .down_format = Type::q4_k},
        {.shared_size = 512, .shared_format = Type::q4_k, .shared_gated = true});
  model({.label = "like-gpt-oss",
         .rows = 288,
         .columns = 288,
         .experts = 8,
         .top_k = 4,
         .format = Type::mxfp4,
         .activation = {ActivationKind::swiglu_clamped},
         .bias = true},
        {.router_bias = true});
  model({.label = "like-deepseek", .rows = 64, .experts = 32, .top_k = 8},
        {.routing = {.score = Score::sigmoid, .groups = 8, .top_groups = 4, .scale = 2.5F},
         .selection_bias = true,
         .shared_size = 256,
         .shared_format = Type::q5_k});
}

// One expert needs no routing, unless its weight is not 1.
void add_dense(Cases& cases) {
  size_t index = 0;
  for (const int64_t tokens : {1, 2, 8, 32, 150}) {
    for (const auto& [rows, columns] : {std::pair{256, 256}, {96, 288}, {4352, 256}, {256, 4352}}) {
      const Type format = fitting_format(turn(formats::decodable_types, ++index), columns);
      add(cases,
          {.label = "dense",
           .tokens = tokens,
           .rows = rows,
           .columns = columns,
           .experts = 1,
           .top_k = 1,
           .format = format,
           .up_format = index % 7 == 0 ? Type::q8_0 : format,
           .arithmetic = {turn(precisions, index / 4)},
           .bias = index % 3 == 0,
           .in_place = true,
           .small = rows == 96},
          {.block = index % 5 != 0, .reports_choice = false});
    }
  }
  add(cases, {.label = "dense", .rows = 17408, .columns = 1024, .experts = 1, .top_k = 1, .in_place = true},
      {.block = true, .reports_choice = false});
  // A GPU may round the gated products for down while it adds up their parts.
  for (const int64_t tokens : {9, 20, 50}) {
    for (const auto& [rows, columns] : {std::pair{288, 4352}, {4352, 256}}) {
      add(cases,
          {.label = "dense-shares",
           .tokens = tokens,
           .rows = rows,
           .columns = columns,
           .experts = 1,
           .top_k = 1,
           .format = Type::q4_k,
           .up_format = tokens == 20 ? Type::q5_k : Type::q4_k,
           .down_format = rows == 288 ? Type::q8_0 : Type::q6_k,
           .arithmetic = {Precision::exact},
           .activation = {static_cast<ActivationKind>(++index % 4)},
           .bias = tokens != 20,
           .scaled = tokens == 50,
           .in_place = true,
           .small = tokens == 9 && rows == 288},
          {.block = tokens != 50, .reports_choice = false});
    }
  }
  // For so many tokens a GPU may first decode dense weights, and so those of a shared expert.
  for (const Type up_format : {Type::q4_k, Type::q5_k}) {
    add(cases,
        {.label = "prompt",
         .tokens = 2060,
         .rows = 288,
         .experts = 1,
         .top_k = 1,
         .up_format = up_format,
         .bias = up_format == Type::q5_k,
         .in_place = true},
        {.block = true, .reports_choice = false});
  }
  add(cases, {.label = "prompt", .tokens = 2060, .rows = 32, .in_place = true},
      {.block = true, .shared_size = 288, .shared_gated = true});
  const Setting lone{.label = "dense", .tokens = 3, .experts = 1, .top_k = 1};
  add(cases, lone, {.reports_choice = false, .routing = {.normalize = false, .score = Score::sigmoid}});
  add(cases, lone, {.block = true, .reports_choice = false, .routing = {.scale = 2.5F}});
  add(cases,
      {.label = "dense",
       .tokens = 70,
       .experts = 1,
       .top_k = 1,
       .arithmetic = {.batch_invariant = true},
       .in_place = true,
       .property = Property::batches},
      {.block = true, .reports_choice = false});
}

// Sizes at which a few tokens give each of a GPU's blocks several strips.
void add_few_tokens(Cases& cases, int64_t tokens) {
  const auto one = [&](Setting setting, const Extras& extras) {
    setting.label = "few-tokens";
    setting.tokens = tokens;
    setting.arithmetic.precision = Precision::exact;
    setting.in_place = true;
    add(cases, setting, extras);
  };
  one({.rows = 512, .columns = 2048, .experts = 10, .top_k = 8, .down_format = Type::q5_k},
      {.block = true, .shared_size = 512, .shared_gated = true});
  one({.rows = 736,
       .columns = 2880,
       .experts = 6,
       .top_k = 4,
       .format = Type::mxfp4,
       .activation = {ActivationKind::swiglu_clamped},
       .bias = true},
      {.block = true, .router_bias = true, .first_expert = 3});
  one({.rows = 32, .experts = 300, .top_k = 10, .down_format = Type::q4_0},
      {.shared_size = 4352, .shared_format = Type::q6_k, .first_expert = 100});
}

}  // namespace

void add_moe_layer_cases(Cases& cases) {
  add_common(cases);
  add_dense(cases);
  for (const int64_t tokens : {1, 4, 7}) add_few_tokens(cases, tokens);
  for (const int64_t tokens : {1, 3, 20, 130}) {
    for (const Precision precision : precisions) add_models(cases, tokens, precision);
    for (const Type format : formats::decodable_types) {
      add(cases,
          {.label = "router",
           .tokens = tokens,
           .rows = 32,
           .columns = 512,
           .experts = 33,
           .small = tokens == 3},
          {.block = tokens % 2 == 1, .router_format = format, .router_bias = tokens > 1});
    }
    add(cases, {.label = "partial", .tokens = tokens, .experts = 9, .top_k = 4}, {.first_expert = 5});
    add(cases, {.label = "nan-token", .tokens = tokens + 1}, {.block = tokens > 3, .nan_token = true});
    add(cases, {.label = "range-norm", .tokens = tokens, .input = Type::f16, .input_deviation = 1e4F},
        {.block = true});
    add(cases, {.label = "range-norm", .tokens = tokens, .uneven_tokens = true}, {.block = true});
  }
  // A shared expert like the others can be one more slot.
  for (const int64_t tokens : {1, 2, 7, 30}) {
    for (const Type format : {Type::q6_k, Type::q4_0, Type::f16}) {
      const Extras extras{.block = tokens != 2,
                          .shared_size = 256,
                          .shared_format = format,
                          .shared_gated = format != Type::q4_0,
                          .first_expert = tokens == 7 ? 11 : 0};
      for (const int64_t columns : {512, 4352}) {
        if (columns > 512 && tokens > 2) continue;
        add(cases,
            {.label = "shared-alike",
             .tokens = tokens,
             .columns = columns,
             .experts = columns > 512 ? 3 : 24,
             .format = format},
            extras);
      }
    }
  }
  // One of their size in another format can share their launches.
  for (const int64_t tokens : {5, 8, 9, 36}) {
    add(cases,
        {.label = "shared-joined",
         .tokens = tokens,
         .rows = 256,
         .columns = 512,
         .experts = 70,
         .top_k = 4,
         .in_place = true,
         .small = tokens == 5},
        {.block = tokens != 9, .shared_size = 256, .shared_gated = tokens != 8});
  }
  for (const int64_t tokens : {1, 8, 24}) {
    add(cases,
        {.label = "real-size",
         .tokens = tokens,
         .rows = 768,
         .columns = 2048,
         .experts = 9,
         .top_k = 8,
         .down_format = tokens == 8 ? Type::q4_k : Type::q6_k,
         .in_place = true},
        {.block = true});
  }
}

}  // namespace gatefuse::conformance
