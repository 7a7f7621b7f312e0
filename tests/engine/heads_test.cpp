// The logits of a chain of three drafts, against llama.cpp's. Its values are the "llama_logits" that
// `gatefuse-versus-llama-drafts FILE --logits-only --json` gives for these models.
#include <gtest/gtest.h>

#include <numeric>

#include "engine/draft_setup.h"
#include "engine/runner.h"
#include "state/sequences.h"
#include "support/decoder_helpers.h"
#include "support/needed_device.h"
#include "support/tiny_heads.h"

namespace gatefuse::engine {
namespace {

// Those of the first four tokens, for each draft.
const std::map<std::string, std::array<Logits, 3>>& llama_logits() {
  static const std::map<std::string, std::array<Logits, 3>> all{
      {"qwen35",
       {{{-0.3943F, 1.4448F, 2.5702F, -0.1544F},
         {0.2568F, 0.7128F, -0.7446F, -0.4756F},
         {-0.3435F, -0.7461F, 0.3243F, -1.8678F}}}},
      {"qwen35moe",
       {{{0.4110F, -0.6515F, -0.4004F, -0.7697F},
         {0.3790F, -0.3536F, -1.3066F, -0.4076F},
         {0.0901F, -1.4004F, -1.0768F, -0.7194F}}}},
      {"qwen3next",
       {{{0.5615F, -0.1268F, -0.4500F, -0.7318F},
         {1.0380F, 0.0091F, -0.5401F, -1.2477F},
         {-0.6621F, 0.6756F, 1.2215F, 1.1822F}}}},
      {"qwen4exp",
       {{{-0.4414F, 0.3332F, -0.0169F, -0.1599F},
         {-0.4242F, 0.3127F, 0.3243F, -0.2720F},
         {0.5368F, -0.0856F, 0.4996F, -0.3874F}}}},
      {"glm4moe",
       {{{0.3252F, -0.0650F, 0.5394F, 2.3591F},
         {-0.0979F, -1.0601F, 0.0915F, 0.9999F},
         {-1.7065F, -0.0145F, 2.1593F, -0.1246F}}}},
      {"deepseek2",
       {{{1.3263F, -0.6074F, 2.7575F, -0.9390F},
         {0.2202F, 0.9558F, 0.8701F, -1.3463F},
         {-0.5919F, 0.9365F, 1.3920F, -0.3773F}}}},
      {"gemma4",
       {{{-0.6949F, 0.0891F, 1.2520F, 0.3146F},
         {0.3062F, 1.6166F, -0.3668F, -0.3721F},
         {1.1965F, 0.8635F, -1.5859F, 1.2195F}}}},
  };
  return all;
}

// The text is 0 to 23. Its last five tokens come in a round with four drafts, of which the last is wrong.
std::array<Logits, 3> chain_logits(Device& device, const models::Model& model, const Options& options) {
  constexpr int prompt = 19, kept = 4, depth = 3;
  Prepared prepared = prepare_with_drafts(model, device, options);
  Runner runner(prepared.model, device, prepared.setup, {});
  state::Sequences sequences(runner.model().state, runner.setup());
  Ids text(prompt + kept + 1);
  std::iota(text.begin(), text.end(), 0);

  EXPECT_TRUE(sequences.grow(0, prompt));
  Step reading;
  reading.add(0, sequences.recurrent_state(0), 0, std::span(text).first(prompt));
  reading.follow_with(prompt);
  runner.queue_pass(reading, sequences.take_changes());
  runner.queue_drafts(reading);

  EXPECT_TRUE(sequences.grow(0, prompt + 1) && sequences.reserve(0, prompt + kept + 1 + depth));
  Step round;
  round.add(0, sequences.recurrent_state(0), prompt, std::array{prompt});
  round.add_drafts(std::array{prompt + 1, prompt + 2, prompt + 3, 99}, sequences.try_out(0, kept));
  const Sampler& sampler = runner.buffers().sampler;
  const Sampling greedy;
  std::vector<uint32_t> masks((kept + 1) * sampler.mask_words());
  for (int index = 0; index <= kept; ++index) {
    round.want({.position = prompt + index, .sampling = &greedy, .is_masked = true, .drafts = index});
    masks[index * sampler.mask_words()] = 1U << (prompt + index + 1);
  }
  round.end_with(
      {depth, vocabulary, sequences.unused_states(runner.setup().drafts.chain_takes_state ? 1 : 0)});
  runner.queue_pass(round, sequences.take_changes());
  sampler.set_masks(masks, runner.uploads());
  runner.queue_draws(round);
  runner.queue_drafts(round);
  return {runner.last_draft_logits(0), runner.last_draft_logits(1), runner.last_draft_logits(2)};
}

class Heads : public testing::TestWithParam<std::tuple<std::string, std::string>> {};

TEST_P(Heads, DraftAsInLlamaCpp) {
  const auto& [name, architecture] = GetParam();
  NEEDS_DEVICE(name);
  const bool is_assisted = architecture == "gemma4";
  const std::vector<std::byte> bytes =
      comparable(is_assisted ? tiny_gemma4() : tiny_with_head(architecture)).to_bytes();
  const gguf::File file(bytes, "tiny");
  Options options{.context = 64, .sequences = 1, .arithmetic = {Precision::exact}};
  const std::vector<std::byte> assistant = comparable(tiny_gemma4(true)).to_bytes();
  if (is_assisted) options.draft_file = std::make_shared<gguf::File>(assistant, "assistant");
  const std::array<Logits, 3> logits = chain_logits(*open_device(name), models::read_model(file), options);
  for (size_t draft = 0; draft < logits.size(); ++draft) {
    const Logits& expected = llama_logits().at(architecture).at(draft);
    for (size_t token = 0; token < expected.size(); ++token)
      EXPECT_NEAR(logits.at(draft)[token], expected[token], 0.01) << "draft " << draft << ", token " << token;
  }
}

std::string case_name(const testing::TestParamInfo<Heads::ParamType>& info) {
  return join_text(std::get<0>(info.param), "_", std::get<1>(info.param));
}

INSTANTIATE_TEST_SUITE_P(Engine, Heads,
                         testing::Combine(testing::Values("cpu", "cuda"),
                                          testing::Values("qwen35", "qwen35moe", "qwen3next", "qwen4exp",
                                                          "glm4moe", "deepseek2", "gemma4")),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Vulkan, Heads, testing::Values(std::tuple("vulkan", "qwen35moe")), case_name);

}  // namespace
}  // namespace gatefuse::engine
