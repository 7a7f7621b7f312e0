// Each architecture on each device. tests/package compares the logits with transformers' own.
#include <regex>

#include "support/decoder_helpers.h"
#include "support/file_helpers.h"
#include "support/needed_device.h"

namespace gatefuse::engine {
namespace {

class Architectures : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    const std::string& name = std::get<0>(GetParam());
    NEEDS_DEVICE(name);
    device_ = open_device(name);
  }

  Loaded loaded_{std::get<1>(GetParam())};
  std::unique_ptr<Device> device_;
};

class Blocks : public Architectures {};

TEST_P(Blocks, StepsAndPrefillMatchTheReference) {
  // One near tie between experts in an early token spoils all later ones. This text has none.
  const Ids ids = text_of(40, 4);
  const std::unique_ptr<Device> reference = open_device("reference");
  Decoder oracle(loaded_.model, *reference, {});
  const Logits expected = feed(oracle, ids);
  Decoder decoder(loaded_.model, *device_, {.arithmetic = {Precision::exact}, .page_tokens = 16});
  EXPECT_LT(typical_error(feed(decoder, ids), expected), 1e-2);
  decoder.truncate(0, 0);
  Logits stepped;
  for (const int32_t& id : ids) std::ranges::copy(feed(decoder, {&id, 1}), std::back_inserter(stepped));
  EXPECT_LT(typical_error(stepped, expected), 1e-2);

  // A state moves between devices.
  decoder.restore(0, saved(oracle));
  EXPECT_LT(typical_error(feed(decoder, text_of(8, 5)), feed(oracle, text_of(8, 5))), 1e-2);
}

// The last blocks are given only the tokens whose logits are wanted, which may be none of a sequence's.
TEST_P(Architectures, WantingFewerLogitsChangesNone) {
  const Ids ids = text_of(20);
  Decoder decoder(loaded_.model, *device_, {.sequences = 4, .arithmetic = {Precision::exact}});
  const Logits all = feed(decoder, ids, 3);
  Logits got(4 * vocabulary);
  const std::array feeds{Feed{0, std::span(ids).first(17), 1, got.data()}, Feed{1, ids},
                         Feed{2, ids, 3, &got[vocabulary]}};
  decoder.step(feeds);
  EXPECT_LT(typical_error(got, rows_from(all, 16)), 1e-2);
}

// In a long step, the last attention too sees only those tokens, after it has cached the keys of all.
TEST_P(Architectures, APromptWithFewLogitsLeavesAllOfItsState) {
  constexpr int prompt = 256;
  const Ids ids = text_of(prompt + 3);
  const auto first = std::span(ids).first(prompt);
  for (const auto& [arithmetic, bound] : {std::pair{Arithmetic{Precision::exact}, 1e-2}, {invariant, 0}}) {
    Decoder decoder(loaded_.model, *device_,
                    {.context = 2 * prompt, .sequences = 3, .arithmetic = arithmetic});
    const Logits all = feed(decoder, ids, 2);
    Logits got(2 * vocabulary);
    decoder.step(std::array{Feed{0, first.first(5)}, Feed{1, first, 2, got.data()}});
    std::ranges::copy(feed(decoder, std::span(ids).last(3), 1), std::back_inserter(got));
    EXPECT_LE(typical_error(got, rows_from(all, prompt - 2)), bound);

    decoder.truncate(0, 0);
    decoder.step(std::array{Feed{0, first}});
    EXPECT_LE(typical_error(feed(decoder, std::span(ids).last(3)), rows_from(all, prompt)), bound);
  }
}

TEST_P(Architectures, AQuantizedCacheStaysClose) {
  const Ids ids = text_of(48);
  Decoder plain(loaded_.model, *device_, {.arithmetic = {Precision::exact}});
  Decoder quantized(loaded_.model, *device_, {.kv_type = Type::q8_0, .arithmetic = {Precision::exact}});
  EXPECT_LT(quantized.setup().state_bytes, plain.setup().state_bytes);
  const Logits expected = feed(plain, ids);
  feed(quantized, std::span(ids).first(40));
  const std::vector<std::byte> state = saved(quantized);
  Logits stepped;
  for (const int32_t& id : std::span(ids).last(8))
    std::ranges::copy(feed(quantized, {&id, 1}), std::back_inserter(stepped));
  EXPECT_LT(typical_error(stepped, rows_from(expected, 40)), 3e-2);
  plain.restore(0, state);
  EXPECT_LT(typical_error(feed(plain, std::span(ids).last(8)), stepped), 3e-2);
}

TEST_P(Architectures, ALongStepWithHeadsInHalvesStaysClose) {
  constexpr int chunk = blocks::fewest_tokens_in_halves;
  RemoteDevice remote;
  Device& device = device_->info().host_memory ? remote : *device_;
  // The second step is the longest with heads in floats, and needs more memory than the first.
  const Ids ids = text_of(2 * chunk - 1);
  const std::unique_ptr<Device> cpu = open_device("cpu");
  Decoder oracle(loaded_.model, *cpu, {.context = 2 * chunk, .arithmetic = {Precision::exact}});
  Decoder decoder(loaded_.model, device, {.context = 2 * chunk, .chunk_tokens = chunk});
  EXPECT_LT(typical_error(feed(decoder, ids), feed(oracle, ids)), 4e-2);
  for (const Operation& operation : decoder.runner().operations({chunk, 1, 1})) {
    const auto* attention = std::get_if<CachedAttention>(&operation);
    EXPECT_TRUE(attention == nullptr || attention->gate || attention->q.type == Type::f16);
  }
}

TEST_P(Architectures, APromptInHalvesMayWantFewerLogitsThanItHasSequences) {
  constexpr int prompt = blocks::fewest_tokens_in_halves;
  RemoteDevice remote;
  Device& device = device_->info().host_memory ? remote : *device_;
  const Ids ids = text_of(prompt);
  const auto start = std::span(ids).first(3);
  Decoder decoder(loaded_.model, device, {.context = prompt, .sequences = 3});
  Logits got(vocabulary);
  decoder.step(std::array{Feed{0, start}, Feed{1, ids, 1, got.data()}, Feed{2, start}});
  decoder.truncate(1, 0);
  EXPECT_LT(typical_error(got, rows_from(feed(decoder, ids, 1), prompt - 1)), 4e-2);
}

TEST_P(Architectures, ExpertsOnTheHostMatchThoseOnTheDevice) {
  const Ids ids = text_of(42);
  Decoder whole(loaded_.model, *device_, {.arithmetic = {Precision::exact}});
  const Logits expected = feed(whole, ids);
  // A device that works in host memory has nothing to split.
  RemoteDevice remote;
  Device& device = device_->info().host_memory ? remote : *device_;
  const auto blocks = std::ranges::count_if(
      whole.runner().operations({1, 1, 1}),
      [](const Operation& operation) { return std::holds_alternative<MoeLayer>(operation); });
  for (const int host_layers : {1, 2}) {
    Decoder split(loaded_.model, device,
                  {.host_layers = host_layers, .threads = 2, .arithmetic = {Precision::exact}});
    ASSERT_EQ(split.setup().placement.host_layers, host_layers);
    feed(split, std::span(ids).first(40));
    remote.blocks = 0;
    EXPECT_LT(typical_error(feed(split, std::span(ids).last(2)), rows_from(expected, 40)), 1e-2);
    EXPECT_EQ(remote.blocks, &device == &remote ? blocks - host_layers : 0);
  }
}

TEST_P(Architectures, ScaleTensorsEqualTheirProductsWithTheWeights) {
  TinyLanguageModel tiny(std::get<1>(GetParam()));
  // With all experts chosen, each one's scale counts, and no near tie can set the two runs apart.
  tiny.set("expert_used_count", uint32_t{TinyModel::experts});
  const std::regex unscaled("token_embd|gate_inp|conv1d|conv\\.weight|attn_(k|v|kv)_b");
  std::vector<std::string> names;
  for (const auto& [name, layout] : std::map(tiny.tensors)) {
    if (layout.shape.size() == 1 || !name.ends_with(".weight") || std::regex_search(name, unscaled)) continue;
    names.push_back(name.substr(0, name.rfind('.')));
    tiny.tensors[name].type = Type::f32;
    tiny.tensors[names.back() + ".scale"] = {Type::f32, {layout.shape.size() == 3 ? layout.shape[0] : 1}};
  }
  const Loaded scaled(tiny);
  std::vector<std::byte> bytes = scaled.bytes;
  const auto floats = [&](const std::string& name) {
    const gguf::TensorInfo& tensor = *scaled.file.find_tensor(name);
    return std::span(reinterpret_cast<float*>(&bytes[tensor.offset]), scaled.file.view(tensor).bytes() / 4);
  };
  for (const std::string& name : names) {
    const std::span weights = floats(name + ".weight");
    const std::span scales = floats(name + ".scale");
    for (size_t index = 0; index < weights.size(); ++index)
      weights[index] *= scales[index * scales.size() / weights.size()];
    std::ranges::fill(scales, 1.0F);
  }
  const gguf::File multiplied(bytes, "multiplied");
  const std::unique_ptr<Device> cpu = open_device("cpu");
  const models::Model plain = models::read_model(multiplied);
  Decoder oracle(plain, *cpu, {.arithmetic = {Precision::exact}});
  Decoder decoder(scaled.model, *device_, {.arithmetic = {Precision::exact}});
  for (const Ids& ids : {text_of(20), text_of(1)})
    EXPECT_LT(typical_error(feed(decoder, ids), feed(oracle, ids)), 1e-2);
}

// Rounding to integers, routing and taking a maximum could each turn NaN into a number.
TEST_P(Architectures, NaNInAnyTensorIsAnError) {
  TinyLanguageModel tiny(std::get<1>(GetParam()));
  for (auto& [name, layout] : tiny.tensors) {
    if (layout.type == Type::mxfp4) layout.type = Type::q8_0;  // MXFP4 has no NaN
  }
  const Loaded whole(tiny);
  const Ids ids = text_of(40);
  for (const gguf::TensorInfo& tensor : whole.file.tensors()) {
    SCOPED_TRACE(tensor.name);
    // The first block of one row of each matrix, or of every token's embedding. All ones are NaN in each
    // format.
    std::vector<std::byte> bytes = whole.bytes;
    const Tensor view = whole.file.view(tensor);
    const int64_t step =
        tensor.name.ends_with("token_embd.weight") || view.rank == 1 ? 1 : view.shape[view.rank - 2];
    for (int64_t row = 0; row < view.rows(); row += step)
      std::fill_n(&bytes[tensor.offset + row * view.row_bytes()], type_info(view.type).block_bytes,
                  std::byte{0xFF});
    const gguf::File file(bytes, "damaged");
    for (const size_t count : {1, 40}) {
      expect_error(Status::bad_file, "damaged", [&] {
        Decoder decoder(models::read_model(file), *device_, {});
        feed(decoder, std::span(ids).first(count));
      });
    }
  }
}

TEST_P(Architectures, NeighboursAndChunksChangeNoBit) {
  constexpr int sequences = 3;
  Decoder alone(loaded_.model, *device_, {.arithmetic = invariant});
  Decoder together(loaded_.model, *device_,
                   {.sequences = sequences, .chunk_tokens = 7, .arithmetic = invariant, .page_tokens = 16});
  std::array<Ids, sequences> texts;
  std::array<Logits, sequences> got;
  const auto finish = [&](int sequence) {
    alone.truncate(0, 0);
    EXPECT_EQ(got.at(sequence), feed(alone, texts.at(sequence)));
    together.truncate(sequence, 0);
    got.at(sequence).clear();
    texts.at(sequence).clear();
  };
  synthetic::Random random(11);
  for (int round = 0; round < 9; ++round) {
    std::vector<Feed> feeds;
    for (int sequence = sequences - 1; sequence >= 0; --sequence) {
      const int count = round % 3 == 1 ? 1 : static_cast<int>(random.below(10));
      std::ranges::copy(text_of(count, random.bits()), std::back_inserter(texts.at(sequence)));
      Logits& logits = got.at(sequence);
      logits.resize(logits.size() + count * vocabulary);
      feeds.push_back({sequence, std::span(texts.at(sequence)).last(count), count,
                       std::span(logits).last(count * vocabulary).data()});
    }
    together.step(feeds);
    if (round == 4) finish(1);
  }
  for (int sequence = 0; sequence < sequences; ++sequence) finish(sequence);
}

std::string case_name(const testing::TestParamInfo<Architectures::ParamType>& info) {
  std::string name = std::get<0>(info.param) + "_" + std::get<1>(info.param);
  std::erase(name, '-');
  return name;
}

auto all_natively() {
  return testing::Combine(
      testing::Values("cpu", "cuda"),
      testing::Values("deepseek2", "gemma3", "gemma4", "glm4moe", "gpt-oss", "granitemoe", "lfm2moe", "llama",
                      "olmoe", "qwen2moe", "qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen4exp"));
}

INSTANTIATE_TEST_SUITE_P(Decoder, Blocks, all_natively(), case_name);
INSTANTIATE_TEST_SUITE_P(Decoder, Architectures, all_natively(), case_name);
// A software device takes seconds to compile the pipelines of each test. These have every kind of block.
INSTANTIATE_TEST_SUITE_P(Vulkan, Blocks,
                         testing::Combine(testing::Values("vulkan"),
                                          testing::Values("deepseek2", "gemma4", "lfm2moe", "qwen35",
                                                          "qwen4exp")),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Vulkan, Architectures,
                         testing::Combine(testing::Values("vulkan"), testing::Values("qwen35", "qwen4exp")),
                         case_name);

}  // namespace
}  // namespace gatefuse::engine
