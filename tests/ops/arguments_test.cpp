// Bad arguments are refused by name before anything is written, and workspaces grow as promised.
#include <cmath>

#include "argument_fixture.h"
#include "support/needed_device.h"

namespace gatefuse {
namespace {

TEST_F(Arguments, Views) {
  const Linear valid = linear();
  expect_refused(valid, "x: expected a tensor, got nothing", [](Linear& call) { call.x = {}; });
  expect_refused(valid, "x: expected data, got a null pointer", [](Linear& call) { call.x.data = nullptr; });
  expect_refused(valid, "x: expected F32, F16 or BF16, got I32",
                 [](Linear& call) { call.x.type = Type::i32; });
  expect_refused(valid, "x: expected shape [any, 256], got F32 [3, 255]",
                 [](Linear& call) { call.x.shape[1] = 255; });
  expect_refused(valid, "x: expected sizes from 0", [](Linear& call) { call.x.shape[0] = -3; });
  expect_refused(valid, "x: expected 1 to 4 axes, got 9", [](Linear& call) { call.x.rank = 9; });
  expect_refused(valid, "x: expected data aligned to 4", [](Linear& call) { call.x.data = call.x.at() + 2; });
  expect_refused(valid, "x: expected strides that are multiples of 4",
                 [](Linear& call) { call.x.strides[0] = 1026; });
  expect_refused(valid, "x: expected a view of under", [](Linear& call) { call.x.strides[0] = INT64_MIN; });
  expect_refused(valid, "weight: expected rows that are a multiple of Q4_K's block size 256, got 288",
                 [](Linear& call) { call.weight.shape[1] = 288; });
  expect_refused(valid, "weight: expected a GGUF type",
                 [](Linear& call) { call.weight.type = static_cast<Type>(999); });
  expect_refused(
      valid, "weight: expected one of", [](Linear& call) { call.weight.type = Type::i8; },
      Status::unsupported);
  expect_refused(valid, "bias: expected shape [256]", [](Linear& call) { call.bias = call.x; });
  expect_refused(valid,
                 "precision: ", [](Linear& call) { call.arithmetic.precision = static_cast<Precision>(2); });
}

TEST_F(Arguments, Overlaps) {
  const Linear valid = linear();
  expect_refused(valid, "out: expected memory of its own", [](Linear& call) { call.x = call.out; });
  expect_refused(valid, "out: expected rows that are apart",
                 [](Linear& call) { call.out.strides[0] = 1020; });
}

TEST_F(Arguments, Routing) {
  const Route valid{
      input(Type::f32, {3, 8}), {.top_k = 3}, output(Type::i32, {3, 3}), output(Type::f32, {3, 3})};
  expect_refused(valid, "top_k: expected 1 to 8, got 9", [](Route& call) { call.routing.top_k = 9; });
  expect_refused(valid, "top_k: expected 1 to 8, got 0", [](Route& call) { call.routing.top_k = 0; });
  expect_refused(valid, "top_k: expected 1 to 2, got 3", [](Route& call) { call.routing.groups = 4; });
  expect_refused(valid, "groups: ", [](Route& call) { call.routing.groups = 3; });
  expect_refused(valid, "top_groups: ", [](Route& call) { call.routing.top_groups = 2; });
  expect_refused(valid, "scale: ", [](Route& call) { call.routing.scale = NAN; });
  expect_refused(valid, "experts: expected 1 to 4096", [](Route& call) { call.logits.shape[1] = 4097; });
  expect_refused(valid, "ids: expected I32", [](Route& call) { call.ids.type = Type::f32; });
}

TEST_F(Arguments, OtherOperators) {
  const Experts banks = experts();
  const Tensor x = input(Type::f32, {3, 256});
  const Tensor ids = input(Type::i32, {3, 2});
  const Tensor weights = input(Type::f32, {3, 2});
  const Tensor slots = output(Type::f32, {3, 2, 32});
  const Tensor out = output(Type::f32, {3, 256});
  expect_refused(Dequantize{x, out}, "out: expected shape [3, 256]",
                 [](auto& call) { call.out.shape[0] = 2; });
  expect_refused(GatherRows{x, input(Type::i32, {3}), out}, "ids: expected I32 or I64",
                 [](auto& call) { call.ids.type = Type::f32; });
  expect_refused(ExpertMatmul{x, banks.gate_up.up, ids, {}, slots}, "ids: expected 1 to 64",
                 [](auto& call) { call.ids.shape[1] = 65; });
  expect_refused(ExpertGateUp{x, banks.gate_up, ids, slots}, "up: expected shape [4, 32, 256]",
                 [](auto& call) { call.gate_up.up.shape[0] = 3; });
  expect_refused(ExpertGateUp{x, banks.gate_up, ids, slots},
                 "gate_cap: ", [](auto& call) { call.gate_up.activation.gate_cap = 0; });
  expect_refused(Combine{input(Type::f32, {3, 2, 256}), weights, {}, {}, out},
                 "shared_gate: ", [&](auto& call) { call.shared_gate = input(Type::f32, {3}); });
  expect_refused(MoeExperts{x, banks, ids, weights, out},
                 "first_expert: ", [](auto& call) { call.experts.first_expert = -1; });
}

TEST_F(Arguments, Layer) {
  const MoeLayer valid{input(Type::f32, {3, 256}),
                       {input(Type::f32, {4, 256}), {}, {.top_k = 2}, experts()},
                       output(Type::f32, {3, 256})};
  expect_refused(valid, "router: expected a row for each of 4",
                 [](MoeLayer& call) { call.weights.router.shape[0] = 3; });
  expect_refused(valid, "down: expected shape [4, 256, 32]",
                 [](MoeLayer& call) { call.weights.experts.down = call.weights.experts.gate_up.up; });
  expect_refused(valid,
                 "shared_up: ", [](MoeLayer& call) { call.weights.shared.gate = call.weights.router; });
  expect_refused(valid, "eps: ", [](MoeLayer& call) { call.eps = -1; });
  expect_refused(valid, "out: expected memory of its own", [](MoeLayer& call) {
    call.x = call.out.slice(0, 1, 2);
    call.out = call.out.slice(0, 0, 2);
  });

  const size_t needed = workspace_bytes(valid);
  const Tensor workspace = output(Type::i8, {static_cast<int64_t>(needed)});
  expect_error(valid, {nullptr, workspace.data, needed - 1},
               join_text("moe_layer: workspace: expected at least ", needed));
  expect_error(valid, {nullptr, nullptr, needed}, "moe_layer: workspace: expected at least");
  expect_error(valid, {nullptr, valid.out.data, needed}, "moe_layer: workspace: expected memory of its own");
}

TEST_F(Arguments, ALinearRefusesPartsOfAFusionThatDoNotGoTogether) {
  const Linear valid = linear();
  const Tensor vector = input(Type::f32, {256});
  expect_refused(valid, "weight2: expected a tensor, since there is bias2",
                 [&](Linear& call) { call.fusion.others[0].bias = vector; });
  expect_refused(valid, "weight2: expected a tensor, since there is a later one",
                 [](Linear& call) { call.fusion.others[1].weight = call.weight; });
  expect_refused(valid, "out: expected shape [3, 512]",
                 [](Linear& call) { call.fusion.others[0].weight = call.weight; });
  expect_refused(valid, "residual: expected it or further weights", [](Linear& call) {
    call.fusion = {.residual = call.x, .others = {Projection{call.weight}}};
  });
  expect_refused(valid, "residual: expected it or a norm",
                 [&](Linear& call) { call.fusion = {.norm_weight = vector, .residual = call.x}; });
  expect_refused(valid, "residual_scale: expected a finite", [](Linear& call) { call.fusion.scale = NAN; });
}

// Planning needs no data, so these have a real model's sizes.
std::vector<Operation> planned_calls(int64_t tokens, Arithmetic arithmetic) {
  const auto view = [](Type type, std::initializer_list<int64_t> shape) {
    return Tensor::dense(nullptr, type, shape);
  };
  const Tensor x = view(Type::f32, {tokens, 2048});
  const Tensor ids = view(Type::i32, {tokens, 8});
  const Tensor slots = view(Type::f32, {tokens, 8, 768});
  const Tensor bank = view(Type::q4_k, {128, 768, 2048});
  const Tensor matrix = view(Type::q6_k, {2048, 2048});
  const Experts experts{{bank, bank}, view(Type::q6_k, {128, 2048, 768})};
  MoeWeights weights{view(Type::f32, {128, 2048}), {}, {.top_k = 8}, experts};
  const MoeLayer layer{x, weights, x, arithmetic};
  weights.shared = {matrix, matrix, matrix};
  const Tensor q = view(Type::f32, {1, tokens, 32, 128});
  const Tensor k = view(Type::f32, {1, tokens, 4, 128});
  const Tensor cache = view(Type::f16, {8, 4096, 4, 128});
  const Tensor sequences = view(Type::i32, {8});
  const AttentionOptions options{.batch_invariant = arithmetic.batch_invariant};
  const Tensor heads = q.select(0, 0);
  const Tensor per_head = view(Type::f32, {tokens, 32});
  const GatedDelta rule{
      .q = k.select(0, 0),
      .k = k.select(0, 0),
      .v = heads,
      .decay = per_head,
      .decay_bias = view(Type::f32, {32}),
      .decay_scale = view(Type::f32, {32}),
      .strength = per_head,
      .state = view(Type::f32, {8, 32, 128, 128}),
      .sequences = {sequences, sequences},
      .out = heads,
      .fusion = {view(Type::f32, {5120, 4}), view(Type::f32, {8, 3, 5120}), view(Type::f32, {128}), heads}};
  return {Linear{x, matrix, {}, x, arithmetic},
          Linear{x,
                 matrix,
                 {},
                 view(Type::f32, {tokens, 4096}),
                 arithmetic,
                 {.norm_weight = view(Type::f32, {2048}), .others = {Projection{matrix}}}},
          rule,
          ExpertMatmul{x, bank, ids, {}, slots, arithmetic},
          ExpertGateUp{x, experts.gate_up, ids, slots, arithmetic},
          MoeExperts{x, experts, ids, view(Type::f32, {tokens, 8}), x, arithmetic},
          layer,
          MoeLayer{x, weights, x, arithmetic, view(Type::f32, {2048})},
          Attention{q, k, k, q, true, 1, options},
          CachedAttention{
              q.select(0, 0), cache, cache, sequences, sequences, sequences, {}, q.select(0, 0), 0, options}};
}

void expect_steady_growth(const Device& device, Arithmetic arithmetic, size_t call) {
  const auto bytes = [&](int64_t tokens) {
    return device.plan(planned_calls(tokens, arithmetic)[call]).workspace_bytes;
  };
  SCOPED_TRACE(join_text(device.info().kernel_set, ", ", operation_name(planned_calls(1, arithmetic)[call])));
  EXPECT_EQ(bytes(0), 0);
  for (int64_t tokens = 1; tokens < 5000; tokens += 1 + tokens / 100) {
    ASSERT_LE(bytes(tokens), bytes(tokens + 1 + tokens / 100)) << tokens;
  }
  // A hundredth allows for rounding up to whole tiles.
  EXPECT_LE(static_cast<double>(bytes(1 << 20)), 1.01 * 128 * static_cast<double>(bytes(1 << 13)));
}

class Workspace : public testing::TestWithParam<std::string> {};

TEST_P(Workspace, NeverShrinksAndGrowsLinearlyWithTokens) {
  NEEDS_DEVICE(GetParam());
  const DeviceInfo info = open_device(GetParam())->info();
  for (const std::string& kernel_set : info.kernel_sets) {
    const auto device = open_device(GetParam(), {.kernel_set = kernel_set});
    for (const Arithmetic arithmetic :
         {Arithmetic{}, Arithmetic{Precision::exact}, Arithmetic{.batch_invariant = true}}) {
      for (size_t call = 0; call < planned_calls(1, {}).size(); ++call)
        expect_steady_growth(*device, arithmetic, call);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, Workspace, testing::Values("cpu", "cuda", "vulkan"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace gatefuse
