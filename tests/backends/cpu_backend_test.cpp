// What the CPU device promises beyond the conformance cases.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "backends/devices.h"
#include "base/cpu_allowance.h"
#include "base/error.h"
#include "formats/formats.h"
#include "synthetic/weights.h"

namespace gatefuse {
namespace {

// Only these sum a few tokens in another order, unless asked for batch invariance.
constexpr std::array row_formats{Type::q2_k,    Type::q3_k,  Type::q4_k,   Type::q5_k,    Type::q6_k,
                                 Type::q4_0,    Type::q4_1,  Type::q5_0,   Type::q5_1,    Type::q8_0,
                                 Type::mxfp4,   Type::nvfp4, Type::iq4_nl, Type::iq4_xs,  Type::iq3_s,
                                 Type::iq3_xxs, Type::iq2_s, Type::iq2_xs, Type::iq2_xxs, Type::q2_0,
                                 Type::q1_0,    Type::tq2_0};

bool has_row_kernel(const std::string& kernel_set, Type format, int64_t tokens) {
  return (kernel_set == "avx512" || kernel_set == "amx") && std::ranges::count(row_formats, format) != 0 &&
         tokens <= 3;
}

void run_once(Device& device, const Operation& call) {
  std::vector<std::byte> workspace(device.plan(call).workspace_bytes);
  device.run(call, {nullptr, workspace.data(), workspace.size()});
}

// Tall enough for long strips, with a part of a panel left over.
class TallBlock {
 public:
  static constexpr int64_t hidden = 1280;
  static constexpr int64_t ffn = 1099;
  static constexpr int64_t experts = 4;

  explicit TallBlock(Precision precision) {
    layer_.weights.router = weights(Type::f32, {experts, hidden});
    layer_.weights.routing.top_k = 2;
    layer_.weights.experts.gate_up = {weights(Type::q4_k, {experts, ffn, hidden}),
                                      weights(Type::q6_k, {experts, ffn, hidden}),
                                      weights(Type::f32, {experts, ffn})};
    layer_.weights.experts.down = weights(Type::f16, {experts, hidden, ffn});
    layer_.norm_weight = keep(synthetic::gaussian(Type::f32, {hidden}, random_));
    layer_.arithmetic.precision = precision;
    x_ = keep(synthetic::gaussian(Type::f32, {19, hidden}, random_));
  }

  void set_batch_invariant(bool wanted) { layer_.arithmetic.batch_invariant = wanted; }

  HostTensor run(Device& device, int64_t tokens, std::vector<StageTime>* stages = nullptr) {
    HostTensor out(Type::f32, {tokens, hidden});
    layer_.x = x_.slice(0, 0, tokens);
    layer_.out = out.view();
    const Operation operation = layer_;
    const size_t bytes = device.plan(operation).workspace_bytes;
    const Handle workspace = device.allocate(bytes);
    const Execution execution{nullptr, workspace.get(), bytes};
    if (stages != nullptr) {
      *stages = device.profile({&operation, 1}, execution);
    } else {
      device.run(operation, execution);
    }
    return out;
  }

 private:
  Tensor keep(const HostTensor& tensor) { return kept_.emplace_back(tensor).view(); }
  Tensor weights(Type type, std::initializer_list<int64_t> shape) {
    return keep(synthetic::weights(type, shape, random_, 0.03F));
  }

  synthetic::Random random_{5};
  std::vector<HostTensor> kept_;
  MoeLayer layer_;
  Tensor x_;
};

TEST(CpuDevice, ATokensBitsDependOnNeitherThreadsNorBatch) {
  for (const Precision precision : {Precision::fast, Precision::exact}) {
    TallBlock block(precision);
    const std::vector<std::string> kernel_sets = open_device("cpu")->info().kernel_sets;
    for (const std::string& kernel_set : kernel_sets) {
      block.set_batch_invariant(false);
      const HostTensor all = block.run(*open_device("cpu", {2, kernel_set}), 19);
      for (const auto& [threads, tokens] : {std::pair{1, 1}, {1, 5}, {3, 2}, {8, 7}}) {
        block.set_batch_invariant(precision == Precision::fast &&
                                  has_row_kernel(kernel_set, Type::q4_k, tokens));
        const HostTensor some = block.run(*open_device("cpu", {threads, kernel_set}), tokens);
        EXPECT_EQ(std::memcmp(some.data(), all.data(), some.bytes()), 0)
            << kernel_set << ", " << threads << " threads, " << tokens << " tokens";
      }
    }
  }
}

// Inputs of one size, each with the sign of a row's weight, make that row's integer sums as large as can be.
TEST(CpuDevice, NoFormatsSumsOverflow) {
  constexpr int64_t rows = 64;
  constexpr int64_t columns = 1024;
  synthetic::Random random(9);
  const std::unique_ptr<Device> reference = open_device("reference");
  const std::vector<std::string> kernel_sets = open_device("cpu")->info().kernel_sets;
  for (const Type format : formats::decodable_types) {
    const HostTensor weight = synthetic::weights(format, {rows, columns}, random, 0.02F);
    HostTensor signs(Type::f32, {rows, columns});
    run_once(*reference, Dequantize{weight.view(), signs.view()});
    std::vector<double> expected(rows);
    for (int64_t i = 0; i < rows * columns; ++i) {
      float& value = signs.data<float>()[i];
      expected[i / columns] += std::abs(value);
      value = std::copysign(1.0F, value);
    }
    for (const std::string& kernel_set : kernel_sets) {
      HostTensor out(Type::f32, {rows, rows});
      run_once(*open_device("cpu", {1, kernel_set}), Linear{signs.view(), weight.view(), {}, out.view()});
      for (int64_t row = 0; row < rows; ++row) {
        ASSERT_NEAR(out.data<float>()[row * rows + row] / expected[row], 1, 0.01)
            << kernel_set << ", " << type_info(format).name;
      }
    }
  }
}

// One token has a loop of its own, and many threads take fewer rows at a time.
TEST(CpuDevice, OneTokenHasItsBitsOfABatchInEveryFormat) {
  constexpr int64_t rows = 70;
  constexpr int64_t columns = 768;
  synthetic::Random random(7);
  const HostTensor x = synthetic::gaussian(Type::f32, {3, columns}, random);
  const std::vector<std::string> kernel_sets = open_device("cpu")->info().kernel_sets;
  for (const Type format : formats::decodable_types) {
    const HostTensor weight = synthetic::weights(format, {rows, columns}, random, 0.02F);
    for (const std::string& kernel_set : kernel_sets) {
      const auto first_row = [&](int threads, int64_t tokens) {
        const std::unique_ptr<Device> device = open_device("cpu", {threads, kernel_set});
        HostTensor out(Type::f32, {tokens, rows});
        const Arithmetic arithmetic{Precision::fast, has_row_kernel(kernel_set, format, tokens)};
        const Linear call{x.view().slice(0, 0, tokens), weight.view(), {}, out.view(), arithmetic};
        run_once(*device, call);
        return std::vector(out.data<float>(), out.data<float>() + rows);
      };
      const std::vector<float> expected = first_row(1, 3);
      for (const int threads : {1, 16})
        EXPECT_EQ(first_row(threads, 1), expected) << kernel_set << ", " << type_info(format).name;
    }
  }
}

// Ten tokens, of which four experts get one, two, three and four, or a single expert gets all.
class ScatteredTokens {
 public:
  static constexpr int64_t tokens = 10;
  static constexpr int64_t rows = 70;

  ScatteredTokens(Type format, int64_t columns)
      : x_(synthetic::gaussian(Type::f32, {tokens, 1, columns}, random_)),
        weight_(synthetic::weights(format, {rows, columns}, random_, 0.02F)) {}

  // The experts all have the same weights, so the routing must change nothing.
  std::vector<float> run(Device& device, bool batch_invariant, bool crowded) const {
    HostTensor ids(Type::i32, {tokens, 1});
    std::ranges::copy(crowded ? std::array<int32_t, tokens>{} : std::array{0, 1, 1, 2, 2, 2, 3, 3, 3, 3},
                      ids.data<int32_t>());
    HostTensor out(Type::f32, {tokens, 1, rows});
    const Arithmetic arithmetic{Precision::fast, batch_invariant};
    run_once(device,
             ExpertMatmul{x_.view(), weight_.view().repeat(0, 16), ids.view(), {}, out.view(), arithmetic});
    return {out.data<float>(), out.data<float>() + tokens * rows};
  }

 private:
  synthetic::Random random_{8};
  HostTensor x_;
  HostTensor weight_;
};

// Without batch invariance a few tokens may sum in another order, but they round the same inputs.
TEST(CpuDevice, FewTokensDifferFromABatchOnlyInTheirLastBits) {
  const std::vector<std::string> kernel_sets = open_device("cpu")->info().kernel_sets;
  for (const Type format : formats::decodable_types) {
    // The row kernel takes 256 values at a time.
    for (const int64_t columns : {224, 256, 288, 320, 384, 3 * 256 + 192, 3 * 256 + 224, 35 * 256}) {
      if (columns % type_info(format).block_values != 0) continue;
      const ScatteredTokens call(format, columns);
      for (const std::string& kernel_set : kernel_sets) {
        SCOPED_TRACE(join_text(kernel_set, ", ", type_info(format).name, ", ", columns, " columns"));
        const std::unique_ptr<Device> device = open_device("cpu", {1, kernel_set});
        const std::vector<float> expected = call.run(*device, true, false);
        const std::vector<float> got = call.run(*device, false, false);
        EXPECT_EQ(call.run(*open_device("cpu", {16, kernel_set}), false, true), got);
        EXPECT_EQ(got != expected, has_row_kernel(kernel_set, format, 1) && columns >= 256);
        const double typical = 0.02 * std::sqrt(static_cast<double>(columns));
        for (size_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got[i], expected[i], 1e-5 * typical);
      }
    }
  }
}

// The kernel changes with the count of tokens, and so does the form of its inputs.
TEST(CpuDevice, AWorkspaceServesFewerTokens) {
  constexpr int64_t experts = 64, hidden = 512, ffn = 288, top_k = 2, most_tokens = 400;
  const HostTensor router(Type::f32, {experts, hidden});
  const HostTensor gate(Type::q4_k, {experts, ffn, hidden});
  const HostTensor other_up(Type::q5_k, {experts, ffn, hidden});
  const HostTensor down(Type::q8_0, {experts, hidden, ffn});
  const HostTensor shared_gate(Type::q4_k, {32, hidden});
  const HostTensor shared_down(Type::q8_0, {hidden, 32});
  const HostTensor x(Type::f32, {most_tokens, hidden});
  const HostTensor out(Type::f32, {most_tokens, hidden});
  MoeLayer layer;
  layer.weights.router = router.view();
  layer.weights.routing.top_k = top_k;
  layer.weights.experts.down = down.view();
  layer.weights.shared = {shared_gate.view(), shared_gate.view(), shared_down.view()};
  const std::vector<std::string> kernel_sets = open_device("cpu")->info().kernel_sets;
  for (const Tensor& up : {gate.view(), other_up.view()}) {
    layer.weights.experts.gate_up = {gate.view(), up};
    for (const std::string& kernel_set : kernel_sets) {
      const std::unique_ptr<Device> device = open_device("cpu", {2, kernel_set});
      size_t for_fewer = 0;
      for (int64_t tokens = 1; tokens <= most_tokens; ++tokens) {
        layer.x = x.view().slice(0, 0, tokens);
        layer.out = out.view().slice(0, 0, tokens);
        const size_t bytes = device->plan(layer).workspace_bytes;
        ASSERT_GE(bytes, for_fewer) << kernel_set << ", " << tokens << " tokens";
        for_fewer = bytes;
      }
    }
  }
}

// Codes are stored with an offset, whose product with such values is far larger than the result.
TEST(CpuDevice, AFormatsZeroIsTakenOutBeforeAnyScale) {
  constexpr int64_t rows = 4;
  constexpr int64_t columns = 256;
  synthetic::Random random(3);
  const std::vector<std::string> kernel_sets = open_device("cpu")->info().kernel_sets;
  const auto products = [&](const std::string& kernel_set, const HostTensor& weight, float input) {
    HostTensor x(Type::f32, {1, columns});
    std::fill_n(x.data<float>(), columns, input);
    HostTensor out(Type::f32, {1, rows});
    run_once(*open_device("cpu", {1, kernel_set}), Linear{x.view(), weight.view(), {}, out.view()});
    return std::vector(out.data<float>(), out.data<float>() + rows);
  };
  HostTensor zeros(Type::mxfp4, {rows, columns});
  for (size_t i = 0; i < zeros.bytes(); ++i)
    zeros.data<uint8_t>()[i] = i % 17 == 0 ? 254 : 0;  // at a huge scale
  for (const std::string& kernel_set : kernel_sets) {
    EXPECT_EQ(products(kernel_set, zeros, 60000), std::vector<float>(rows)) << kernel_set;
    for (const Type format : formats::decodable_types) {
      const HostTensor weight = synthetic::weights(format, {rows, columns}, random, 0.02F);
      const std::vector<float> small = products(kernel_set, weight, 1);
      const std::vector<float> large = products(kernel_set, weight, 0x1p123F);
      for (int64_t row = 0; row < rows; ++row)
        EXPECT_NEAR(large[row] / 0x1p123F, small[row], 1e-4) << kernel_set << ", " << type_info(format).name;
    }
  }
}

TEST(CpuDevice, ProfilingRunsTheBlockAndNamesItsStages) {
  const auto device = open_device("cpu");
  TallBlock block(Precision::fast);
  std::vector<StageTime> stages;
  const HostTensor profiled = block.run(*device, 2, &stages);
  EXPECT_EQ(std::memcmp(profiled.data(), block.run(*device, 2).data(), profiled.bytes()), 0);
  std::string names;
  for (const StageTime& stage : stages) names += stage.name + ";";
  EXPECT_EQ(names, "norm;router;top-k, sort;gate/up;rounding;down;combine;");
}

TEST(CpuDevice, TakesTheAllowanceUnlessGivenAThreadCount) {
  EXPECT_EQ(open_device("cpu")->info().threads, cpu_allowance());
  EXPECT_EQ(open_device("cpu", {5})->info().threads, 5);
  EXPECT_THROW(open_device("cpu", {-1}), Error);
}

TEST(CpuDevice, OffersThePortableSetLast) {
  EXPECT_EQ(open_device("cpu")->info().kernel_sets.back(), "portable");
}

}  // namespace
}  // namespace gatefuse
