// Bad arguments are refused by name before anything is written, and workspaces grow as promised.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "devices/devices.h"
#include "synthetic/weights.h"

namespace gatefuse {
namespace {

class Arguments : public testing::Test {
 protected:
  Tensor input(Type type, std::initializer_list<int64_t> shape) {
    return inputs_
        .emplace_back(type == Type::i32 ? HostTensor(type, shape)
                                        : synthetic::weights(type, shape, random_, 1))
        .view();
  }
  Tensor output(Type type, std::initializer_list<int64_t> shape) {
    const HostTensor& tensor = outputs_.emplace_back(type, shape);
    std::fill_n(tensor.data(), tensor.bytes(), untouched);
    return tensor.view();
  }
  Experts experts() {
    return {{input(Type::q4_k, {4, 32, 256}), input(Type::q4_k, {4, 32, 256})},
            input(Type::q8_0, {4, 256, 32})};
  }
  Linear linear() {
    return {input(Type::f32, {3, 256}), input(Type::q4_k, {256, 256}), {}, output(Type::f32, {3, 256})};
  }

  // The call is valid until it is spoiled.
  template <class Call, class Spoil>
  void expect_refused(Call call, const std::string& message, Spoil spoil,
                      Status status = Status::invalid_argument) {
    EXPECT_NO_THROW(device_->plan(call));
    spoil(call);
    expect_error(call, {nullptr, workspace_.data(), workspace_.bytes()}, join_text(Call::name, ": ", message),
                 status);
  }

  void expect_error(const Operation& operation, const Execution& execution, const std::string& start,
                    Status status = Status::invalid_argument) {
    try {
      device_->run(operation, execution);
      ADD_FAILURE() << "accepted, though " << start;
    } catch (const Error& error) {
      EXPECT_EQ(error.status(), status) << error.what();
      EXPECT_EQ(std::string(error.what()).substr(0, start.size()), start);
    }
    for (const HostTensor& tensor : outputs_) {
      EXPECT_EQ(std::count(tensor.data(), tensor.data() + tensor.bytes(), untouched), tensor.bytes())
          << start;
    }
  }

  size_t workspace_bytes(const Operation& operation) const {
    return device_->plan(operation).workspace_bytes;
  }

 private:
  static constexpr std::byte untouched{0x5A};
  std::unique_ptr<Device> device_ = open_device("cpu");
  synthetic::Random random_{1};
  HostTensor workspace_{Type::i8, {1 << 24}};
  std::vector<HostTensor> inputs_;
  std::vector<HostTensor> outputs_;
};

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

TEST_F(Arguments, ResidualNorm) {
  using Call = ResidualNorm;
  const Call valid{.x = output(Type::f32, {3, 8}), .y = input(Type::f16, {3, 8}), .out = output(Type::f16, {3, 8}),
                   .weight = input(Type::f32, {8}), .rows = input(Type::i32, {3}), .gate = input(Type::f32, {2, 8}),
                   .shift = input(Type::f32, {2, 8})};
  expect_refused(valid, "y: expected shape [3, 8], got F16 [2, 8]", [](Call& call) { call.y.shape[0] = 2; });
  expect_refused(valid, "x: expected F32, F16 or BF16", [](Call& call) { call.x.type = Type::i32; });
  expect_refused(valid, "out: expected a tensor, since there is no y", [](Call& call) { call.y = call.out = {}; });
  expect_refused(valid, "weight: expected shape [8]", [](Call& call) { call.weight.shape[0] = 4; });
  expect_refused(valid, "bias: expected shape [8]", [](Call& call) { call.bias = call.gate; });
  expect_refused(valid, "shift: expected shape [2, 8]", [](Call& call) { call.shift.shape[0] = 1; });
  expect_refused(valid, "rows: expected I32 or I64", [](Call& call) { call.rows.type = Type::f32; });
  expect_refused(valid, "gate: expected at least one row", [](Call& call) { call.rows = {}; call.gate.shape[0] = 0; });
  expect_refused(valid, "eps: expected a number that is not negative", [](Call& call) { call.eps = -1; });
  expect_refused(valid, "out_scale: expected a finite", [](Call& call) { call.out_scale = NAN; });
  expect_refused(valid, "x: expected memory of its own, got a view that overlaps out", [](Call& call) { call.out = call.x; });
}

TEST_F(Arguments, QkNormRope) {
  using Call = QkNormRope;
  const Tensor panel = output(Type::f16, {3, 8, 16});
  const Call valid{panel.slice(1, 0, 4), panel.slice(1, 4, 2), panel.slice(1, 6, 2), input(Type::f32, {3, 8}), input(Type::f32, {3, 8})};
  expect_refused(valid, "cos: expected at most 8 pairs for heads of size 16, got 9", [](Call& call) { call.cos.shape[1] = call.sin.shape[1] = 9; });
  expect_refused(valid, "cos: expected shape [3, any]", [](Call& call) { call.cos.shape[0] = 2; });
  expect_refused(valid, "cos: expected F32, got F16", [](Call& call) { call.cos.type = Type::f16; });
  expect_refused(valid, "sin: expected a tensor, got nothing", [](Call& call) { call.sin = {}; });
  expect_refused(valid, "sin: expected shape [3, 8]", [](Call& call) { call.sin.shape[1] = 4; });
  expect_refused(valid, "q: expected shape [T, heads, size] or", [](Call& call) { call.q = call.q.select(1, 0); });
  expect_refused(valid, "q: expected heads of size 1024 at most", [](Call& call) { call.q.shape[2] = 1025; });
  expect_refused(valid, "k: expected shape [3, any, 16]", [](Call& call) { call.k.shape[2] = 8; });
  expect_refused(valid, "k_bias: expected shape [2, 16]", [&](Call& call) { call.k_bias = input(Type::f32, {4, 16}); });
  expect_refused(valid, "q_weight: expected shape [16]", [&](Call& call) { call.q_weight = input(Type::f32, {64}); });
  expect_refused(valid, "positions: expected shape [3]", [&](Call& call) { call.positions = input(Type::i32, {4}); });
  expect_refused(valid, "v: expected a tensor, got nothing", [&](Call& call) { call.v = {}; call.v_bias = input(Type::f32, {2, 16}); });
  expect_refused(valid, "q: expected memory of its own, got a view that overlaps k", [&](Call& call) { call.k = panel.slice(1, 3, 2); });
}

TEST_F(Arguments, GatedActivation) {
  using Call = GatedActivation;
  const Tensor panel = output(Type::f32, {3, 16});
  const Call valid{.gate = panel.slice(1, 8, 8), .up = panel.slice(1, 0, 8), .out = output(Type::f16, {3, 8})};
  expect_refused(valid, "up: expected shape [3, 8]", [](Call& call) { call.up.shape[1] = 7; });
  expect_refused(valid, "up_bias: expected shape [8]", [](Call& call) { call.up_bias = call.up; });
  expect_refused(valid, "activation: expected swiglu", [](Call& call) { call.activation.kind = static_cast<ActivationKind>(4); });
  expect_refused(valid, "out: expected memory of its own", [&](Call& call) { call.out = panel.slice(1, 4, 8); });
}

TEST_F(Arguments, SplitQkv) {
  using Call = SplitQkv;
  const Call valid{input(Type::f16, {3, 16}), output(Type::f16, {3, 8}), output(Type::f16, {3, 4}), output(Type::f16, {3, 4})};
  expect_refused(valid, "qkv: expected 8 + 4 + 3 columns, as q, k and v have, got 16", [](Call& call) { call.v.shape[1] = 3; });
  expect_refused(valid, "k: expected F16, got BF16", [](Call& call) { call.k.type = Type::bf16; });
  expect_refused(valid, "q: expected shape [3, any]", [](Call& call) { call.q.shape[0] = 2; });
  expect_refused(valid, "k: expected memory of its own, got a view that overlaps v", [](Call& call) { call.v = call.k; });
}

TEST_F(Arguments, KvAppend) {
  using Call = KvAppend;
  const Call valid{output(Type::f16, {2, 5, 2, 8}), output(Type::f16, {2, 5, 2, 8}), input(Type::f32, {3, 2, 8}),
                   input(Type::f32, {3, 2, 8}), input(Type::i32, {3}), input(Type::i32, {3})};
  expect_refused(valid, "v_cache: expected shape [2, 5, 2, 8]", [](Call& call) { call.v_cache.shape[1] = 4; });
  expect_refused(valid, "k_cache: expected F32, F16 or BF16, got Q8_0", [](Call& call) { call.k_cache.type = Type::q8_0; });
  expect_refused(valid, "k: expected shape [any, 2, 8]", [](Call& call) { call.k.shape[1] = 1; });
  expect_refused(valid, "slots: expected shape [3]", [](Call& call) { call.slots.shape[0] = 1; });
  expect_refused(valid, "positions: expected I32 or I64", [](Call& call) { call.positions.type = Type::f32; });
  expect_refused(valid, "k_cache: expected memory of its own", [](Call& call) { call.v_cache = call.k_cache; });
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
  return {Linear{x, matrix, {}, x, arithmetic},
          ExpertMatmul{x, bank, ids, {}, slots, arithmetic},
          ExpertGateUp{x, experts.gate_up, ids, slots, arithmetic},
          MoeExperts{x, experts, ids, view(Type::f32, {tokens, 8}), x, arithmetic},
          layer,
          MoeLayer{x, weights, x, arithmetic, view(Type::f32, {2048})}};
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
  for (const BackendCensus& found : survey_backends()) {
    if (found.backend == GetParam() && found.census.devices == 0) GTEST_SKIP() << found.census.reason;
  }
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

INSTANTIATE_TEST_SUITE_P(Devices, Workspace, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace gatefuse
