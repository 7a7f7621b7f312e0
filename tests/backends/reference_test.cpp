// The reference judges everything else, so here it meets values worked out from the contract's formulas.
#include <gtest/gtest.h>

#include "backends/reference/operators.h"
#include "conformance/layer_judge.h"
#include "synthetic/host_tensor.h"

namespace gatefuse::reference {
namespace {

class Reference : public testing::Test {
 protected:
  template <class Value = float>
  Tensor tensor(std::initializer_list<int64_t> shape, std::vector<Value> values) {
    const Type type = std::is_same_v<Value, float> ? Type::f32 : Type::i32;
    return kept_.emplace_back(HostTensor::copy_of(Tensor::dense(values.data(), type, shape))).view();
  }

  static void expect_values(const Matrix& got, const std::vector<double>& expected) {
    ASSERT_EQ(got.rows() * got.columns(), std::ssize(expected));
    for (int64_t i = 0; i < std::ssize(expected); ++i) {
      EXPECT_NEAR(got[i / got.columns()][i % got.columns()].value, expected[i], 2e-6 * std::abs(expected[i]))
          << i;
    }
  }

  // With these gates the logistic function is 1, so expert e maps [a, b] to 100 a b [1, e + 2] for a >= 1.
  Experts two_experts() {
    return {.gate_up = {.gate = tensor({2, 1, 2}, {100, 0, 100, 0}), .up = tensor({2, 1, 2}, {0, 1, 0, 1})},
            .down = tensor({2, 2, 1}, {1, 2, 1, 3})};
  }

 private:
  std::vector<HostTensor> kept_;
};

TEST_F(Reference, LinearAndGather) {
  const Tensor weight = tensor({2, 3}, {1, 2, 3, 4, 5, 6});
  expect_values(evaluate(Linear{tensor({1, 3}, {1, 10, 100}), weight, tensor({2}, {0.5F, -4})}),
                {321.5, 650});
  expect_values(evaluate(GatherRows{weight, tensor<int32_t>({3}, {1, 2, -1})}), {4, 5, 6, 0, 0, 0, 0, 0, 0});
}

TEST_F(Reference, Activations) {
  const Matrix gate = load(tensor({2}, {-1, 9}));
  const Matrix up = load(tensor({2}, {2, -30}));
  expect_values(activate({ActivationKind::swiglu}, gate, up), {-0.537882843, -269.966683});
  expect_values(activate({ActivationKind::situ}, gate, up), {-0.525828896, -81.5235368});
  expect_values(activate({ActivationKind::swiglu_clamped}, gate, up), {-0.462612702, -41.9997188});
  expect_values(activate({ActivationKind::geglu}, gate, up), {-0.317616019, -270});
  expect_values(activate({ActivationKind::glu}, gate, up), {0.537882843, -29.9962982});
}

TEST_F(Reference, SoftmaxRouting) {
  const Matrix logits = load(tensor({4}, {0, std::log(5.0F), std::log(2.0F), std::log(2.0F)}));
  const Choice plain = route(logits, {.top_k = 2, .normalize = false});
  expect_values(plain.ids, {1, 2});
  expect_values(plain.weights, {0.5, 0.2});
  expect_values(route(logits, {.top_k = 2, .scale = 7}).weights, {5, 2});
}

TEST_F(Reference, LogitsThatAreNotFinite) {
  const Choice choice =
      route(load(tensor({2, 3}, {NAN, -INFINITY, NAN, NAN, INFINITY, INFINITY})), {.top_k = 2});
  expect_values(choice.ids, {0, 1, 1, 2});
  expect_values(choice.weights, {0.5, 0.5, 0.5, 0.5});
}

TEST_F(Reference, ABiasAndGroupsChangeIdsButNotWeights) {
  const Matrix logits = load(tensor({6}, {0, 0, 0, 0, 0, 0}));
  Routing routing{
      .top_k = 2, .normalize = false, .score = Score::sigmoid, .bias = tensor({6}, {9, 0, 0, 5, -9, 6})};
  expect_values(route(logits, routing).ids, {0, 5});
  routing.groups = 2;
  expect_values(route(logits, routing).ids, {5, 3});
  expect_values(route(logits, routing).weights, {0.5, 0.5});
}

TEST_F(Reference, NormalizationHasAFloor) {
  expect_values(route(load(tensor({1}, {-20})), {.top_k = 1, .score = Score::sigmoid}).weights,
                {16384 / (1 + std::exp(20.0))});
}

TEST_F(Reference, SlotsAndCombine) {
  const Tensor bank = tensor({2, 1, 2}, {1, 2, 3, 4});
  const Tensor ids = tensor<int32_t>({1, 3}, {1, 2, 0});
  const Tensor bias = tensor({2, 1}, {100, 200});
  expect_values(evaluate(ExpertMatmul{tensor({1, 2}, {1, 10}), bank, ids, bias}), {243, 0, 121});
  expect_values(evaluate(ExpertMatmul{tensor({1, 3, 2}, {1, 0, 1, 1, 0, 1}), bank, ids}), {3, 0, 2});
  Combine combine{tensor({1, 2, 1}, {3, 5}), tensor({1, 2}, {2, 10}), tensor({1, 1}, {400})};
  expect_values(evaluate(combine), {456});
  combine.shared_gate = tensor({1}, {std::log(3.0F)});
  expect_values(evaluate(combine), {356});
}

TEST_F(Reference, ExpertsCountRepeatsAndSkipEmptySlots) {
  MoeExperts call{tensor({1, 2}, {1, 2}), two_experts(), tensor<int32_t>({1, 3}, {6, 6, 4}),
                  tensor({1, 3}, {0.5F, 0.25F, NAN})};
  call.experts.first_expert = 5;
  call.experts.down_bias = tensor({2, 2}, {0, 0, 4, 8});
  expect_values(evaluate(call), {0.75 * 204, 0.75 * 608});
}

TEST_F(Reference, BlockWithASharedExpert) {
  MoeLayer call{.x = tensor({1, 2}, {3, -3}),
                .weights = {.router = tensor({2, 2}, {1, 0, 0, 0}),
                            .router_bias = tensor({2}, {0, 4}),
                            .routing = {.top_k = 1},
                            .experts = two_experts(),
                            .shared = {tensor({1, 2}, {50, 0}), tensor({1, 2}, {1, 0}),
                                       tensor({2, 1}, {1, 0}), tensor({2}, {0, 0})}},
                .norm_weight = tensor({2}, {4, 2}),
                .eps = 27,
                .residual_scale = 0.5F};
  // The normalized input is [2, -1]. Expert 1 gives [-200, -600], and the shared one half of [200, 0].
  expect_values(evaluate(call, route_tokens(call)), {3 - 50, -3 - 300});
}

TEST_F(Reference, TheJudgeAcceptsTheOtherExpertOnlyAtANearTie) {
  for (const float lead : {1e-5F, 1e-2F}) {
    MoeLayer call{.x = tensor({1, 2}, {1, 1}),
                  .weights = {.router = tensor({2, 2}, {1 + lead, 0, 1, 0}),
                              .routing = {.top_k = 1},
                              .experts = two_experts()},
                  .out = tensor({1, 2}, {100, 200}),
                  .arithmetic = {Precision::exact}};
    EXPECT_TRUE(conformance::judge_layer(call).passed);
    call.out = tensor({1, 2}, {100, 250});
    EXPECT_FALSE(conformance::judge_layer(call).passed);
    call.out = tensor({1, 2}, {100, 300});
    EXPECT_EQ(conformance::judge_layer(call).passed, lead < 1e-4F);
    call.chosen_ids = tensor<int32_t>({1, 1}, {1});
    EXPECT_EQ(conformance::judge_layer(call).passed, lead < 1e-4F);
    call.chosen_ids = tensor<int32_t>({1, 1}, {0});
    EXPECT_FALSE(conformance::judge_layer(call).passed);
  }
}

}  // namespace
}  // namespace gatefuse::reference
