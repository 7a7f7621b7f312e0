// The kernel that runs a model's layers for one token. Its plans need no GPU.
#include <future>

#include "backends/cuda/layers/plan.h"
#include "base/half.h"
#include "formats/formats.h"
#include "support/decoder_helpers.h"
#include "support/described_device.h"
#include "support/layered_model.h"
#include "support/needed_device.h"
#include "synthetic/random.h"

namespace gatefuse::engine {
namespace {

constexpr cuda::Gpu hopper{.multiprocessors = 132, .shared_bytes = 227 * 1024, .warpgroups = true};
const Options exact{.arithmetic = {Precision::exact}, .page_tokens = 16};

// Whether one launch takes a step from its first projection to the head.
bool takes_all_layers(const Loaded& loaded, const Options& options, int tokens = 1) {
  DescribedDevice device;
  device.facts.fuses = device.facts.fuses_gates = device.facts.fuses_delta = true;
  Decoder decoder(loaded.model, device, options);
  const std::vector<Operation> all = decoder.runner().operations({tokens, 1, tokens});
  const std::span rest(
      std::ranges::find_if(all, [](const auto& one) { return std::holds_alternative<Linear>(one); }),
      all.end());
  const auto plan = cuda::layers::plan_layers(hopper, rest);
  return plan && std::ranges::none_of(rest.subspan(plan->operations),
                                      [](const auto& one) { return std::holds_alternative<MoeLayer>(one); });
}

Logits decode(Decoder& decoder, std::span<const int32_t> ids) {
  Logits logits;
  for (const int32_t& id : ids) std::ranges::copy(feed(decoder, {&id, 1}), std::back_inserter(logits));
  return logits;
}

// Of single steps after a prompt. Of each two, the second reads what the first has left. The CPU then takes
// the GPU's state again, since a near tie between experts would spoil all later tokens.
double error_against_cpu(const Loaded& loaded, Type kv_type, int prompt, int steps) {
  Options options = exact;
  options.kv_type = kv_type;
  const std::unique_ptr<Device> gpu = open_device("cuda");
  const std::unique_ptr<Device> cpu = open_device("cpu");
  Decoder decoder(loaded.model, *gpu, options);
  Decoder oracle(loaded.model, *cpu, options);
  if (prompt != 0) feed(decoder, text_of(prompt, 5));
  const Ids ids = text_of(steps);
  Logits got;
  Logits expected;
  for (int first = 0; first < steps; first += 2) {
    oracle.restore(0, saved(decoder));
    std::ranges::copy(decode(decoder, std::span(ids).subspan(first, 2)), std::back_inserter(got));
    std::ranges::copy(decode(oracle, std::span(ids).subspan(first, 2)), std::back_inserter(expected));
  }
  return typical_error(got, expected);
}

// Gives every projection of the mixers and the dense layers a side product. Three of them have over 64 ranks.
void adapt(Loaded& loaded) {
  constexpr int64_t rank = 27;
  synthetic::Random random(1);
  const auto halves = [&](int64_t rows, int64_t columns) {
    const float reach = 1 / std::sqrt(static_cast<float>(columns));
    std::vector<uint16_t> values(rows * columns);
    for (uint16_t& value : values)
      value = float_to_half(reach * static_cast<float>(2 * random.uniform() - 1));
    return values;
  };
  std::vector<blocks::Lora> products;
  for (int layer = 0; layer < 4; ++layer) {
    for (const char* kind : {"attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_output",
                             "ssm_alpha", "ssm_beta", "ssm_out", "ffn_gate", "ffn_up", "ffn_down"}) {
      const std::string name = join_text("blk.", layer, ".", kind, ".weight");
      const gguf::TensorInfo* info = loaded.file.find_tensor(name);
      if (info == nullptr) continue;
      const Tensor matrix = loaded.file.view(*info);
      products.push_back(
          {name, name, 0, matrix.rows(), rank, halves(rank, matrix.columns()), halves(matrix.rows(), rank)});
    }
  }
  loaded.model = models::read_model(loaded.file, products);
}

class Layers : public testing::TestWithParam<LayeredModel> {
 protected:
  Loaded loaded_{GetParam().tiny()};
};

TEST_P(Layers, OneTokenTakesOneLaunch) {
  EXPECT_TRUE(takes_all_layers(loaded_, {}));
  EXPECT_TRUE(takes_all_layers(loaded_, {.kv_type = Type::q8_0}));
  EXPECT_FALSE(takes_all_layers(loaded_, {.arithmetic = invariant}));
  EXPECT_FALSE(takes_all_layers(loaded_, {}, 2));
}

// The prompts leave the keys whole, cut them into a few splits, and into as many as there are.
TEST_P(Layers, MatchTheCpu) {
  NEEDS_DEVICE("cuda");
  for (const int prompt : {0, 250, 1500}) {
    EXPECT_LT(error_against_cpu(loaded_, Type::f16, prompt, 24), 3e-3) << prompt;
    EXPECT_LT(error_against_cpu(loaded_, Type::q8_0, prompt, 24), 1e-2) << prompt;
  }
}

TEST_P(Layers, AnAdapterTakesNoOtherLaunch) {
  adapt(loaded_);
  EXPECT_TRUE(takes_all_layers(loaded_, {}));
}

TEST_P(Layers, ApplyAnAdapterAsTheCpuDoes) {
  NEEDS_DEVICE("cuda");
  const std::unique_ptr<Device> device = open_device("cuda");
  const auto logits = [&] {
    Decoder decoder(loaded_.model, *device, exact);
    return decode(decoder, text_of(4));
  };
  const Logits plain = logits();
  adapt(loaded_);
  EXPECT_GT(typical_error(logits(), plain), 0.1);
  EXPECT_LT(error_against_cpu(loaded_, Type::f16, 0, 12), 3e-3);
}

// A decoder's first step is not yet a replay.
TEST_P(Layers, GiveTheSameBitsEachTimeAndBesideEachOther) {
  NEEDS_DEVICE("cuda");
  const std::unique_ptr<Device> device = open_device("cuda");
  Decoder first(loaded_.model, *device, exact);
  Decoder second(loaded_.model, *device, exact);
  const Ids ids = text_of(300);
  const Logits alone = decode(first, ids);
  first.truncate(0, 0);
  auto other = std::async(std::launch::async, [&] { return decode(second, ids); });
  EXPECT_TRUE(decode(first, ids) == alone);
  EXPECT_TRUE(other.get() == alone);
}

INSTANTIATE_TEST_SUITE_P(Cuda, Layers, testing::ValuesIn(layered_models()),
                         [](const auto& test) { return test.param.name; });

TEST(CudaLayers, TakeEveryQuantizedFormat) {
  NEEDS_DEVICE("cuda");
  for (const Type format : formats::decodable_types) {
    if (!is_quantized(format)) continue;
    const Loaded loaded(LayeredModel{"", "qwen3moe", 256, 4, 2, 64, 64, 768, 4, 2, 0, {format}}.tiny());
    EXPECT_TRUE(takes_all_layers(loaded, {})) << join_text(format);
    EXPECT_LT(error_against_cpu(loaded, Type::f16, 0, 8), 3e-3) << join_text(format);
  }
}

// These bits mark a value that has yet to come.
TEST(CudaLayers, DoNotWaitForANaNThatHasCome) {
  NEEDS_DEVICE("cuda");
  TinyLanguageModel tiny = layered_models().front().tiny();
  tiny.tensors.at("token_embd.weight").type = Type::f32;
  const Loaded loaded(tiny);
  const Tensor embedding = loaded.file.view(*loaded.file.find_tensor("token_embd.weight"));
  std::memset(embedding.at(7), 0xFF, embedding.row_bytes());
  const std::unique_ptr<Device> device = open_device("cuda");
  Decoder decoder(loaded.model, *device, exact);
  EXPECT_THROW(feed(decoder, Ids{7}), Error);
}

}  // namespace
}  // namespace gatefuse::engine
