// Every field of every C struct reaches its operator, and zero gives the documented default.
#include <gtest/gtest.h>

#include <deque>

#include "capi/device.h"
#include "gatefuse/gatefuse.hpp"

namespace gatefuse {
namespace {

class Recorder : public Device {
 public:
  const DeviceInfo& info() const override { return info_; }

  Operation operation;
  Execution execution;

 private:
  Plan plan_checked(const Operation& /*operation*/) const override { return {}; }
  void run_checked(const Operation& given, const Execution& given_execution) override {
    operation = given;
    execution = given_execution;
  }

  DeviceInfo info_{.fuses = true, .fuses_gates = true, .fuses_delta = true};
};

constexpr int64_t tokens = 3, experts = 8, top_k = 2, hidden = 5, ffn = 7;

class COperators : public testing::Test {
 protected:
  // Each has memory of its own, so an address tells which field it came from.
  gf_tensor make(std::initializer_list<int64_t> shape, gf_type type = GF_F32) {
    return gf::dense(memory_.emplace_back(1024).data(), type, shape);
  }
  template <class Own, class Call>
  Own arrival(const Call& call) {
    const gf_execution execution{sizeof(gf_execution), &device_, &memory_, 9};
    gf::check(gf_run(&device_, &call.op, &execution));
    EXPECT_EQ(recorder_->execution.stream, &device_);
    EXPECT_EQ(recorder_->execution.workspace, &memory_);
    EXPECT_EQ(recorder_->execution.workspace_bytes, 9);
    return std::get<Own>(recorder_->operation);
  }
  static void expect_same(std::initializer_list<std::pair<gf_tensor, Tensor>> pairs) {
    for (const auto& [given, own] : pairs) {
      EXPECT_TRUE(same_view(
          own, Tensor::dense(given.data, static_cast<Type>(given.type), std::span(given.shape, given.rank))))
          << to_text(own);
    }
  }
  static void expect_exact(const Arithmetic& arithmetic) {
    EXPECT_EQ(arithmetic.precision, Precision::exact);
    EXPECT_TRUE(arithmetic.batch_invariant);
  }
  void set_gate_up(auto& call) {
    call.x = make({tokens, hidden});
    call.gate = make({experts, ffn, hidden});
    call.up = make({experts, ffn, hidden});
    call.gate_bias = make({experts, ffn});
    call.up_bias = make({experts, ffn});
    call.precision = GF_PRECISION_EXACT;
    call.batch_invariant = 2;
  }

 private:
  std::deque<std::vector<float>> memory_;
  std::shared_ptr<Recorder> recorder_ = std::make_shared<Recorder>();
  gf_device device_{recorder_};
};

std::string text_of(const Activation& own) {
  return join_text(static_cast<int>(own.kind), " ", own.gate_cap, " ", own.up_cap, " ", own.limit, " ",
                   own.alpha);
}

std::string text_of(const Routing& own) {
  return join_text(own.top_k, own.normalize ? " normalized " : " ", static_cast<int>(own.score), " ",
                   own.top_groups, "/", own.groups, " x", own.scale);
}

TEST_F(COperators, Dense) {
  gf_dequantize decode = GF_DEQUANTIZE_INIT;
  decode.weight = make({ffn, 32}, GF_Q8_0);
  decode.out = make({ffn, 32}, GF_BF16);
  const auto decoded = arrival<Dequantize>(decode);
  expect_same({{decode.weight, decoded.weight}, {decode.out, decoded.out}});

  gf_gather_rows gather = GF_GATHER_ROWS_INIT;
  gather.weight = decode.weight;
  gather.ids = make({ffn}, GF_I64);
  gather.out = decode.out;
  const auto gathered = arrival<GatherRows>(gather);
  expect_same({{gather.weight, gathered.weight}, {gather.ids, gathered.ids}, {gather.out, gathered.out}});

  gf_linear linear = GF_LINEAR_INIT;
  linear.x = make({tokens, 32});
  linear.weight = decode.weight;
  linear.out = make({tokens, ffn});
  EXPECT_EQ(arrival<Linear>(linear).arithmetic.precision, Precision::fast);
  EXPECT_FALSE(arrival<Linear>(linear).arithmetic.batch_invariant);
  linear.precision = linear.batch_invariant = 1;
  expect_exact(arrival<Linear>(linear).arithmetic);
}

TEST_F(COperators, FusedLinear) {
  gf_linear call = GF_LINEAR_INIT;
  for (gf_tensor* weight : {&call.weight, &call.weight2, &call.weight3, &call.weight4})
    *weight = make({ffn, hidden});
  for (gf_tensor* bias : {&call.bias2, &call.bias3, &call.bias4}) *bias = make({ffn});
  call.x = make({tokens, hidden});
  call.norm_weight = make({hidden});
  call.out = make({tokens, 4 * ffn});
  Linear::Fusion own = arrival<Linear>(call).fusion;
  expect_same({{call.norm_weight, own.norm_weight},
               {call.weight2, own.others[0].weight},
               {call.bias2, own.others[0].bias},
               {call.weight3, own.others[1].weight},
               {call.bias3, own.others[1].bias},
               {call.weight4, own.others[2].weight},
               {call.bias4, own.others[2].bias}});
  EXPECT_EQ(std::tuple(own.eps, own.scale, own.settled), std::tuple(1e-6F, 1.0F, false));

  // A caller of the first release has a struct that ends before these fields.
  call.op.size = offsetof(gf_linear, norm_weight);
  call.out = make({tokens, ffn});
  EXPECT_FALSE(arrival<Linear>(call).is_fused());

  gf_linear added = GF_LINEAR_INIT;
  added.x = call.x;
  added.weight = call.weight;
  added.out = added.residual = call.out;
  added.residual_scale = 3;
  added.settled = 1;
  own = arrival<Linear>(added).fusion;
  expect_same({{added.residual, own.residual}});
  EXPECT_EQ(std::pair(own.scale, own.settled), std::pair(3.0F, true));
}

TEST_F(COperators, Route) {
  gf_route call = GF_ROUTE_INIT;
  call.logits = make({tokens, experts});
  call.ids = make({tokens, top_k}, GF_I32);
  call.weights = make({tokens, top_k});
  call.top_k = top_k;
  EXPECT_EQ(text_of(arrival<Route>(call).routing), "2 normalized 0 1/1 x1");
  call.score = GF_SCORE_SIGMOID;
  call.unnormalized = 1;
  call.scale = 2.5F;
  call.groups = 4;
  call.top_groups = 3;
  call.selection_bias = make({experts});
  const auto own = arrival<Route>(call);
  EXPECT_EQ(text_of(own.routing), "2 1 3/4 x2.5");
  expect_same({{call.logits, own.logits},
               {call.ids, own.ids},
               {call.weights, own.weights},
               {call.selection_bias, own.routing.bias}});
}

TEST_F(COperators, ExpertGateUpAndMatmul) {
  gf_expert_gate_up call = GF_EXPERT_GATE_UP_INIT;
  set_gate_up(call);
  call.ids = make({tokens, top_k}, GF_I32);
  call.out = make({tokens, top_k, ffn});
  EXPECT_EQ(text_of(arrival<ExpertGateUp>(call).gate_up.activation), "0 4 25 7 1.702");
  call.activation = GF_ACTIVATION_GEGLU;
  call.gate_cap = 1;
  call.up_cap = 2;
  call.limit = 5;
  call.alpha = 6;
  const auto own = arrival<ExpertGateUp>(call);
  const GateUp& pair = own.gate_up;
  EXPECT_EQ(text_of(pair.activation), "3 1 2 5 6");
  expect_same({{call.x, own.x},
               {call.gate, pair.gate},
               {call.up, pair.up},
               {call.gate_bias, pair.gate_bias},
               {call.up_bias, pair.up_bias}});
  expect_exact(own.arithmetic);
  call.reserved = 1;
  EXPECT_THROW(arrival<ExpertGateUp>(call), gf::Error);

  const gf_expert_matmul single{
      {sizeof(single), GF_OP_EXPERT_MATMUL}, call.x, call.up, call.ids, call.out, 1, 1, call.up_bias};
  const auto matmul = arrival<ExpertMatmul>(single);
  expect_same(
      {{call.x, matmul.x}, {call.up, matmul.weight}, {call.ids, matmul.ids}, {call.up_bias, matmul.bias}});
  expect_exact(matmul.arithmetic);
}

TEST_F(COperators, Combine) {
  gf_combine call = GF_COMBINE_INIT;
  call.slots = make({tokens, top_k, hidden});
  call.weights = make({tokens, top_k});
  call.shared = make({tokens, hidden});
  call.shared_gate = make({tokens});
  call.out = make({tokens, hidden});
  const auto own = arrival<Combine>(call);
  expect_same({{call.slots, own.slots},
               {call.shared, own.shared},
               {call.shared_gate, own.shared_gate},
               {call.out, own.out}});
}

TEST_F(COperators, MoeExperts) {
  gf_moe_experts call = GF_MOE_EXPERTS_INIT;
  set_gate_up(call);
  call.down = make({experts, hidden, ffn});
  call.down_bias = make({experts, hidden});
  call.ids = make({tokens, top_k}, GF_I32);
  call.weights = make({tokens, top_k});
  call.out = make({tokens, hidden});
  call.first_expert = 16;
  const auto own = arrival<MoeExperts>(call);
  expect_same({{call.x, own.x},
               {call.out, own.out},
               {call.weights, own.weights},
               {call.down_bias, own.experts.down_bias}});
  EXPECT_EQ(own.experts.first_expert, 16);
  expect_exact(own.arithmetic);
}

TEST_F(COperators, MoeLayer) {
  gf_moe_layer call = GF_MOE_LAYER_INIT;
  set_gate_up(call);
  call.down = make({experts, hidden, ffn});
  call.router = make({experts, hidden});
  call.out = make({tokens, hidden});
  call.top_k = top_k;
  const auto plain = arrival<MoeLayer>(call);
  EXPECT_FALSE(plain.is_block());
  EXPECT_EQ(plain.eps, 1e-6F);
  EXPECT_EQ(plain.residual_scale, 1);
  call.router_bias = make({experts});
  call.shared_gate = make({ffn, hidden});
  call.shared_up = make({ffn, hidden});
  call.shared_down = make({hidden, ffn});
  call.shared_router = make({hidden});
  call.norm_weight = make({hidden});
  call.chosen_ids = make({tokens, top_k}, GF_I32);
  call.chosen_weights = make({tokens, top_k});
  call.eps = 0.5F;
  call.residual_scale = -2;
  const auto own = arrival<MoeLayer>(call);
  const SharedExpert& shared = own.weights.shared;
  expect_same({{call.x, own.x},
               {call.out, own.out},
               {call.router_bias, own.weights.router_bias},
               {call.shared_gate, shared.gate},
               {call.shared_up, shared.up},
               {call.shared_router, shared.router},
               {call.norm_weight, own.norm_weight},
               {call.chosen_ids, own.chosen_ids},
               {call.chosen_weights, own.chosen_weights}});
  EXPECT_EQ(own.eps, 0.5F);
  EXPECT_EQ(own.residual_scale, -2);
  expect_exact(own.arithmetic);
}

TEST_F(COperators, ResidualNorm) {
  gf_residual_norm call = GF_RESIDUAL_NORM_INIT;
  for (gf_tensor* rows : {&call.x, &call.y, &call.out, &call.gate, &call.scale, &call.shift})
    *rows = make({tokens, hidden});
  for (gf_tensor* vector : {&call.weight, &call.bias, &call.layer_scale}) *vector = make({hidden});
  call.rows = make({tokens}, GF_I32);
  auto own = arrival<ResidualNorm>(call);
  expect_same({{call.x, own.x},
               {call.y, own.y},
               {call.out, own.out},
               {call.gate, own.gate},
               {call.scale, own.scale},
               {call.shift, own.shift},
               {call.weight, own.weight},
               {call.bias, own.bias},
               {call.layer_scale, own.layer_scale},
               {call.rows, own.rows}});
  EXPECT_EQ(std::pair(own.eps, own.out_scale), std::pair(1e-6F, 1.0F));
  call.eps = 2;
  call.out_scale = 3;
  own = arrival<ResidualNorm>(call);
  EXPECT_EQ(std::pair(own.eps, own.out_scale), std::pair(2.0F, 3.0F));
}

TEST_F(COperators, QkNormRope) {
  gf_qk_norm_rope call = GF_QK_NORM_ROPE_INIT;
  for (gf_tensor* heads : {&call.q, &call.k, &call.v}) *heads = make({tokens, 2, 8});
  for (gf_tensor* bias : {&call.q_bias, &call.k_bias, &call.v_bias}) *bias = make({2, 8});
  for (gf_tensor* weight : {&call.q_weight, &call.k_weight, &call.v_weight}) *weight = make({8});
  for (gf_tensor* table : {&call.cos, &call.sin}) *table = make({9, 3});
  call.positions = make({tokens}, GF_I32);
  auto own = arrival<QkNormRope>(call);
  expect_same({{call.q, own.q},
               {call.k, own.k},
               {call.v, own.v},
               {call.q_bias, own.q_bias},
               {call.k_bias, own.k_bias},
               {call.v_bias, own.v_bias},
               {call.q_weight, own.q_weight},
               {call.k_weight, own.k_weight},
               {call.v_weight, own.v_weight},
               {call.cos, own.cos},
               {call.sin, own.sin},
               {call.positions, own.positions}});
  const auto options = [&] {
    return std::tuple(own.norm, own.interleaved, own.eps, own.q_scale, own.bias_scale);
  };
  EXPECT_EQ(options(), std::tuple(true, false, 1e-6F, 1.0F, 1.0F));
  call.skip_norm = call.interleaved = 1;
  call.eps = 2;
  call.q_scale = 3;
  call.bias_scale = 4;
  call.sin.strides[0] = 24;
  call.sin.strides[1] = 8;
  own = arrival<QkNormRope>(call);
  EXPECT_EQ(options(), std::tuple(false, true, 2.0F, 3.0F, 4.0F));
  EXPECT_EQ(own.pairs(), 3);
  EXPECT_EQ(
      std::tuple(QkNormRope::pair_stride(own.cos), QkNormRope::pair_stride(own.sin), own.sin.strides[0]),
      std::tuple(4, 8, 24));
}

TEST_F(COperators, GatedActivation) {
  gf_gated_activation call = GF_GATED_ACTIVATION_INIT;
  for (gf_tensor* rows : {&call.gate, &call.up, &call.out}) *rows = make({tokens, ffn});
  for (gf_tensor* bias : {&call.gate_bias, &call.up_bias}) *bias = make({ffn});
  EXPECT_EQ(arrival<GatedActivation>(call).out_scale, 1);
  call.activation = GF_ACTIVATION_SITU;
  call.up_cap = 9;
  call.out_scale = 3;
  const auto own = arrival<GatedActivation>(call);
  expect_same({{call.gate, own.gate},
               {call.up, own.up},
               {call.out, own.out},
               {call.gate_bias, own.gate_bias},
               {call.up_bias, own.up_bias}});
  EXPECT_EQ(text_of(own.activation), text_of({.kind = ActivationKind::situ, .up_cap = 9}));
  EXPECT_EQ(own.out_scale, 3);
}

TEST_F(COperators, Hadamard) {
  gf_hadamard call = GF_HADAMARD_INIT;
  for (gf_tensor* rows : {&call.x, &call.out}) *rows = make({tokens, 64});
  call.signs = make({64});
  call.block_size = 32;
  call.inverse = 1;
  const auto own = arrival<Hadamard>(call);
  expect_same({{call.x, own.x}, {call.signs, own.signs}, {call.out, own.out}});
  EXPECT_EQ(own.block_size, 32);
  EXPECT_TRUE(own.inverse);
}

TEST_F(COperators, SplitQkv) {
  gf_split_qkv call = GF_SPLIT_QKV_INIT;
  call.qkv = make({tokens, 3 * hidden});
  for (gf_tensor* part : {&call.q, &call.k, &call.v}) *part = make({tokens, hidden});
  const auto own = arrival<SplitQkv>(call);
  expect_same({{call.qkv, own.qkv}, {call.q, own.q}, {call.k, own.k}, {call.v, own.v}});
}

TEST_F(COperators, KvAppend) {
  gf_kv_append call = GF_KV_APPEND_INIT;
  for (gf_tensor* cache : {&call.k_cache, &call.v_cache}) *cache = make({2, 4, 2, 8});
  for (gf_tensor* heads : {&call.k, &call.v}) *heads = make({tokens, 2, 8});
  for (gf_tensor* indices : {&call.slots, &call.positions}) *indices = make({tokens}, GF_I32);
  const auto own = arrival<KvAppend>(call);
  expect_same({{call.k_cache, own.k_cache},
               {call.v_cache, own.v_cache},
               {call.k, own.k},
               {call.v, own.v},
               {call.slots, own.slots},
               {call.positions, own.positions}});
}

TEST_F(COperators, Attention) {
  gf_attention call = GF_ATTENTION_INIT;
  for (gf_tensor* heads : {&call.q, &call.out}) *heads = make({2, tokens, 4, 16});
  for (gf_tensor* heads : {&call.k, &call.v}) *heads = make({2, 5, 2, 16});
  auto own = arrival<Attention>(call);
  expect_same({{call.q, own.q}, {call.k, own.k}, {call.v, own.v}, {call.out, own.out}});
  const auto options = [&] {
    return std::tuple(own.causal, own.options.scale_for(16), own.out_scale, own.options.batch_invariant);
  };
  EXPECT_EQ(options(), std::tuple(false, 0.25, 1.0F, false));
  call.causal = call.batch_invariant = 1;
  call.scale = -2;
  call.out_scale = 3;
  own = arrival<Attention>(call);
  EXPECT_EQ(options(), std::tuple(true, -2.0, 3.0F, true));
}

TEST_F(COperators, CachedAttention) {
  gf_cached_attention call = GF_CACHED_ATTENTION_INIT;
  for (gf_tensor* heads : {&call.q, &call.out}) *heads = make({tokens, 4, 16});
  for (gf_tensor* cache : {&call.k_cache, &call.v_cache}) *cache = make({2, 5, 2, 16});
  for (gf_tensor* list : {&call.query_starts, &call.key_lengths, &call.slots}) *list = make({2}, GF_I32);
  call.sinks = make({4});
  auto own = arrival<CachedAttention>(call);
  expect_same({{call.q, own.q},
               {call.k_cache, own.k_cache},
               {call.v_cache, own.v_cache},
               {call.out, own.out},
               {call.query_starts, own.query_starts},
               {call.key_lengths, own.key_lengths},
               {call.slots, own.slots},
               {call.sinks, own.sinks}});
  const auto options = [&] {
    return std::tuple(own.window, own.options.scale_for(16), own.options.batch_invariant);
  };
  EXPECT_EQ(options(), std::tuple(0, 0.25, false));
  call.window = int64_t{1} << 40;
  call.scale = 2;
  call.batch_invariant = 1;
  own = arrival<CachedAttention>(call);
  EXPECT_EQ(options(), std::tuple(call.window, 2.0, true));
}

TEST_F(COperators, LatentAttention) {
  gf_latent_attention call = GF_LATENT_ATTENTION_INIT;
  for (gf_tensor* heads : {&call.q, &call.q_rotary, &call.out}) *heads = make({tokens, 2, 8});
  for (gf_tensor* list : {&call.query_starts, &call.key_lengths, &call.slots}) *list = make({2}, GF_I32);
  call.cache = make({3, 16, 1, 16});
  call.page_table = make({2, 2}, GF_I32);
  call.scale = 2;
  const auto own = arrival<LatentAttention>(call);
  expect_same({{call.q, own.q},
               {call.q_rotary, own.q_rotary},
               {call.cache, own.cache},
               {call.out, own.out},
               {call.query_starts, own.query_starts},
               {call.key_lengths, own.key_lengths},
               {call.slots, own.slots},
               {call.page_table, own.page_table}});
  EXPECT_EQ(own.options.scale, 2.0F);
}

TEST_F(COperators, PagedCaches) {
  gf_qk_norm_rope rotation = GF_QK_NORM_ROPE_INIT;
  for (gf_tensor* heads : {&rotation.q, &rotation.k, &rotation.v}) *heads = make({tokens, 1, 32});
  for (gf_tensor* table : {&rotation.cos, &rotation.sin}) *table = make({9, 16});
  for (gf_tensor* list : {&rotation.slots, &rotation.positions}) *list = make({tokens}, GF_I32);
  for (gf_tensor* pool : {&rotation.k_cache, &rotation.v_cache}) *pool = make({3, 16, 1, 32}, GF_Q8_0);
  rotation.page_table = make({2, 2}, GF_I32);
  const auto rotated = arrival<QkNormRope>(rotation);
  expect_same({{rotation.k_cache, rotated.k_cache},
               {rotation.v_cache, rotated.v_cache},
               {rotation.slots, rotated.slots},
               {rotation.page_table, rotated.page_table}});

  gf_cached_attention call = GF_CACHED_ATTENTION_INIT;
  for (gf_tensor* heads : {&call.q, &call.out, &call.gate}) *heads = make({tokens, 1, 32});
  for (gf_tensor* list : {&call.query_starts, &call.key_lengths, &call.slots}) *list = make({2}, GF_I32);
  call.k_cache = rotation.k_cache;
  call.v_cache = rotation.v_cache;
  call.page_table = rotation.page_table;
  const auto own = arrival<CachedAttention>(call);
  expect_same({{call.k_cache, own.k_cache}, {call.page_table, own.page_table}, {call.gate, own.gate}});
}

TEST_F(COperators, FusedGatedDelta) {
  gf_gated_delta call = GF_GATED_DELTA_INIT;
  for (gf_tensor* heads : {&call.q, &call.k, &call.v, &call.gate, &call.out}) *heads = make({tokens, 1, 16});
  for (gf_tensor* values : {&call.decay, &call.strength}) *values = make({tokens, 1});
  for (gf_tensor* values : {&call.decay_bias, &call.decay_scale}) *values = make({1});
  for (gf_tensor* list : {&call.starts, &call.slots, &call.counters}) *list = make({2}, GF_I32);
  call.state = make({2, 1, 16, 16});
  call.convolution = make({48, 4});
  call.past = make({2, 3, 48});
  call.norm_weight = make({16});
  const GatedDelta::Fusion own = arrival<GatedDelta>(call).fusion;
  expect_same({{call.convolution, own.convolution},
               {call.past, own.past},
               {call.norm_weight, own.norm_weight},
               {call.gate, own.gate},
               {call.counters, own.counters}});

  // Either of these takes the plain form, whose temporaries the workspace is too small for.
  call.batch_invariant = 1;
  EXPECT_THROW(arrival<GatedDelta>(call), gf::Error);
  call.batch_invariant = 0;
  call.counters = {};
  EXPECT_THROW(arrival<GatedDelta>(call), gf::Error);
}

TEST_F(COperators, Sample) {
  gf_sample call = GF_SAMPLE_INIT;
  call.logits = make({tokens, 40});
  for (gf_tensor* list : {&call.tokens, &call.top_k, &call.mask_rows}) *list = make({tokens}, GF_I32);
  call.mask = make({1, 2}, GF_I32);
  call.log_probabilities = make({tokens});
  const auto own = arrival<Sample>(call);
  expect_same({{call.logits, own.logits},
               {call.tokens, own.tokens},
               {call.top_k, own.top_k},
               {call.mask, own.mask},
               {call.log_probabilities, own.log_probabilities}});
}

}  // namespace
}  // namespace gatefuse
