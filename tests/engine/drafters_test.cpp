// What the drafters guess, and which files are taken for them.
#include <gtest/gtest.h>

#include <numeric>

#include "engine/draft_policy.h"
#include "engine/draft_setup.h"
#include "engine/lookup_drafter.h"
#include "support/engine_helpers.h"
#include "support/file_helpers.h"
#include "support/tiny_heads.h"

namespace gatefuse::engine {
namespace {

Ids counting(int first, int count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

TEST(Lookup, GuessesWhatFollowedTheLongestMatch) {
  const Ids text{1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 8, 2, 3, 4};
  EXPECT_EQ(LookupDrafter(14).propose(text, 2).tokens, (Ids{5, 6}));
  EXPECT_EQ(LookupDrafter(5).propose(Ids{1, 2, 1, 2, 1}, 5).tokens, (Ids{2, 1, 2, 1, 2}));
  EXPECT_EQ(LookupDrafter(40).propose(counting(0, 40), 5).size(), 0);
  EXPECT_EQ(LookupDrafter(1).propose(Ids{4}, 5).size(), 0);
}

TEST(Lookup, TakesACopyUpAgainOneTokenAfterAnEdit) {
  const Ids text = joined(joined(counting(0, 60), counting(0, 20)), {100, 101, 22});
  EXPECT_EQ(LookupDrafter(60).propose(text, 3).tokens, counting(23, 3));
}

TEST(Lookup, LearnsHowOftenItIsRight) {
  const auto chance_after = [](int32_t step) {
    Ids text;
    for (int32_t index = 0; index < 30; ++index)
      text = joined(text, {1, 2, 1000 + step * index, 2000 + index});
    return LookupDrafter(1).propose(joined(text, {1, 2}), 1).chances.at(0);
  };
  EXPECT_LT(chance_after(1), 0.05);
  EXPECT_GT(chance_after(0), 0.9);
}

TEST(Shortlist, HoldsTheTokensOfTheText) {
  engine::Setup setup;
  setup.drafts.vocabulary = 248320;
  const auto shortlist_for = [&](const Ids& text) {
    Job job({1, {.prompt = text}});
    const Candidate candidate{&job, 3};
    return DraftPolicy(setup).shortlist({&candidate, 1});
  };
  EXPECT_EQ(shortlist_for(joined(counting(0, 300), {248000})), 31040);
  EXPECT_EQ(shortlist_for(joined(counting(0, 300), counting(50000, 30))), 62080);
  EXPECT_EQ(shortlist_for(counting(100000, 300)), 124160);
  EXPECT_EQ(shortlist_for(joined(counting(0, 300), counting(200000, 100))), 248320);
}

class DraftFiles : public testing::Test {
 protected:
  // Its final norm is the same whatever its other tensors are.
  std::string write(const std::string& name, const TinyLanguageModel& tiny, float norm = 1) const {
    const std::string path = folder_ / name;
    tiny.writer([&](const Tensor& tensor) {
          if (tensor.rank == 1) std::fill_n(static_cast<float*>(tensor.data), tensor.columns(), norm);
        })
        .write(path);
    return path;
  }

  engine::Setup setup_of(const TinyLanguageModel& tiny, const std::string& draft, size_t budget = 0) const {
    const gguf::File file(write("model.gguf", tiny));
    return Engine::plan(models::read_model(file), device_,
                        {.context = 96, .sequences = 1, .device_budget = budget, .draft = draft});
  }

  std::string refusal(const TinyLanguageModel& tiny, const std::string& draft) const {
    try {
      return "accepted " + setup_of(tiny, draft).drafts.text;
    } catch (const Error& error) {
      return error.what();
    }
  }

  static TinyLanguageModel with_tokens(TinyLanguageModel tiny, const std::string& seventh,
                                       int64_t count = vocabulary) {
    std::vector<std::string> tokens;
    tokens.reserve(count);
    for (int64_t id = 0; id < count; ++id) tokens.push_back(id == 7 ? seventh : std::to_string(id));
    tiny.keys.insert_or_assign("tokenizer.ggml.tokens", tokens);
    for (const char* name : {"token_embd.weight", "output.weight"}) tiny.tensors[name].shape[0] = count;
    return tiny;
  }

  Scratch folder_;
  RemoteDevice device_;
  TinyLanguageModel plain_{"qwen35moe"};
  TinyLanguageModel whole_ = tiny_with_head("qwen35moe");
};

#define EXPECT_HOLDS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

TEST_F(DraftFiles, TheDefaultTakesTheHeadThatIsThere) {
  EXPECT_EQ(setup_of(plain_, "auto").drafts.text, "lookup");
  EXPECT_EQ(setup_of(whole_, "auto").drafts.text, "the MTP head and lookup");
  EXPECT_EQ(setup_of(whole_, "head").drafts.text, "the MTP head");
  EXPECT_EQ(setup_of(whole_, "lookup").drafts.text, "lookup");
  EXPECT_EQ(setup_of(whole_, "none").drafts.text, "none");
  EXPECT_EQ(setup_of(whole_, "none").device_bytes(), setup_of(plain_, "none").device_bytes());
  EXPECT_HOLDS(refusal(plain_, "head"), "has no MTP head");

  write("mtp-whole.gguf", whole_);
  EXPECT_EQ(setup_of(plain_, "auto").drafts.text, "lookup");
  write("mtp-another.gguf", only_the_head(whole_), 2);
  EXPECT_EQ(setup_of(plain_, "auto").drafts.text, "lookup");
  EXPECT_HOLDS(setup_of(plain_, "auto").text, "is the head of another model");
  const std::string path = write("mtp-this.gguf", only_the_head(whole_), 1.01F);
  EXPECT_EQ(setup_of(plain_, "auto").drafts.text, "the MTP head in " + path + " and lookup");
}

TEST_F(DraftFiles, AHeadThatCannotServeKeepsNoModelFromRunning) {
  engine::Setup tight = setup_of(whole_, "auto");
  for (size_t budget = tight.device_bytes(); tight.drafts.vocabulary != 0; budget -= 20000)
    tight = setup_of(whole_, "auto", budget);
  EXPECT_HOLDS(tight.text, "no MTP head");
  EXPECT_EQ(tight.placement.host_layers, 0);
  whole_.tensors.erase("blk.2.nextn.enorm.weight");
  EXPECT_HOLDS(setup_of(whole_, "auto").text, "enorm.weight' is missing");
  EXPECT_HOLDS(refusal(whole_, "head"), "enorm.weight' is missing");
}

TEST_F(DraftFiles, TheHeadOfAnotherModelIsRefused) {
  const auto refusal_of = [&](const TinyLanguageModel& head, float norm = 1) {
    return refusal(plain_, write("head.gguf", only_the_head(head), norm));
  };
  EXPECT_HOLDS(refusal_of(whole_), "accepted the MTP head");
  EXPECT_HOLDS(refusal_of(whole_, 1.3F), "'output_norm.weight' differs");
  EXPECT_HOLDS(refusal_of(tiny_with_head("glm4moe")), "expected the architecture 'qwen35moe', got 'glm4moe'");
  whole_.set("embedding_length", 128U);
  EXPECT_HOLDS(refusal_of(whole_), "expected embedding_length to be 64, got 128");
  whole_.set("block_count", 9U);
  EXPECT_HOLDS(refusal_of(whole_), "expected it to follow 2 layers, got 8");
}

TEST_F(DraftFiles, AnAssistantServesOnlyItsGemma) {
  TinyLanguageModel assistant = tiny_gemma4(true);
  const std::string path = write("mtp-assistant.gguf", assistant);
  EXPECT_HOLDS(refusal(tiny_gemma4(), "head"), "accepted the MTP head in");
  EXPECT_HOLDS(refusal(plain_, path), "it serves 'gemma4', and not 'qwen35moe'");
  assistant.set("embedding_length_out", 96U);
  EXPECT_HOLDS(refusal(tiny_gemma4(), write("other.gguf", assistant)),
               "expected embedding_length_out to be 64, got 96");
}

TEST_F(DraftFiles, AnotherVocabularyIsRefused) {
  const TinyLanguageModel model = with_tokens(plain_, "seven");
  const TinyLanguageModel small("qwen3");
  const auto refusal_of = [&](const TinyLanguageModel& drafter) {
    return refusal(model, write("small.gguf", drafter));
  };
  EXPECT_HOLDS(refusal_of(with_tokens(small, "seven")), "accepted the model in");
  EXPECT_HOLDS(refusal_of(with_tokens(small, "seven", vocabulary + 20)), "accepted the model in");
  EXPECT_HOLDS(refusal_of(with_tokens(small, "sieben")), "expected token 7 to be");
  EXPECT_HOLDS(refusal_of(with_tokens(small, "seven", 1000)), "expected 300 tokens, got 1000");
  EXPECT_HOLDS(refusal(model, folder_ / "nowhere"), "expected auto, none, lookup, head or a GGUF file");
}

}  // namespace
}  // namespace gatefuse::engine
