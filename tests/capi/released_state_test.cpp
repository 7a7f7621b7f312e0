// States that release 0.1.0 saved still restore, and lead to the logits that it gave.
//
// The files in data/released_states cannot be made again by later code, so never rewrite them. Each model was
// written by PyPI's gguf with seeded Gaussian weights, and uses both of its two experts, so that no near tie
// changes the routing. The library of commit 3a5d0c1, on the CPU's portable kernels and with
// GF_PRECISION_EXACT, was then fed the start of text(). NAME.state is what gf_model_save wrote (GFSQ,
// version 1), and NAME.logits holds the little-endian F32 logits of the next four tokens.
#include <cmath>
#include <cstring>

#include "gatefuse/gatefuse.hpp"
#include "gatefuse/model.h"
#include "support/file_helpers.h"

namespace gatefuse {
namespace {

constexpr int vocabulary = 32, next_tokens = 4;

struct Release {
  const char* name;
  int length;
};
// A delta layer and an attention layer.
constexpr Release hybrid{"qwen35moe", 21};
// A layer with a window of 8 tokens, which here reaches back into the page before, and one without.
constexpr Release windowed{"gpt-oss", 131};

std::vector<int32_t> text(int first, int count) {
  std::vector<int32_t> ids;
  ids.reserve(count);
  for (int index = first; index < first + count; ++index) ids.push_back((index * index + 3 * index) % 31);
  return ids;
}

std::string path_of(const Release& release, const char* extension) {
  return join_text(GATEFUSE_TEST_DATA "/released_states/", release.name, extension);
}

std::string contents(const Release& release, const char* extension) {
  std::ostringstream bytes;
  bytes << std::ifstream(path_of(release, extension), std::ios::binary).rdbuf();
  return bytes.str();
}

using Model = std::unique_ptr<gf_model, decltype(&gf_model_close)>;

Model open_model(const Release& release, gf_type kv_type = GF_F16) {
  auto options = GF_INIT(gf_model_options);
  options.sequences = 2;
  options.kv_type = kv_type;
  options.precision = GF_PRECISION_EXACT;
  gf_model* model = nullptr;
  gf::check(
      gf_model_open(gf::Gguf(path_of(release, ".gguf")).get(), gf::Device("cpu").get(), &options, &model));
  return {model, gf_model_close};
}

gf_status restore(const Model& model, const Release& release) {
  const std::string state = contents(release, ".state");
  return gf_model_restore(model.get(), 1, state.data(), state.size());
}

// Feeds the next tokens, and gives the relative error of their logits.
double error_of_next(const Model& model, const Release& release) {
  const std::vector<int32_t> ids = text(release.length, next_tokens);
  std::array<float, next_tokens * vocabulary> logits{}, expected{};
  const gf_feed feed{sizeof(gf_feed), 1, ids.data(), next_tokens, next_tokens, logits.data()};
  gf::check(gf_model_step(model.get(), &feed, 1));
  const std::string bytes = contents(release, ".logits");
  if (bytes.size() != sizeof(expected)) fail(Status::bad_file, "cannot read ", path_of(release, ".logits"));
  std::memcpy(expected.data(), bytes.data(), bytes.size());
  double differences = 0;
  double squares = 0;
  for (size_t index = 0; index < logits.size(); ++index) {
    differences += std::pow(logits[index] - expected[index], 2);
    squares += std::pow(expected[index], 2);
  }
  return std::sqrt(differences / squares);
}

TEST(ReleasedState, LeadsToTheReleasesLogits) {
  for (const Release& release : {hybrid, windowed}) {
    SCOPED_TRACE(release.name);
    const Model model = open_model(release);
    EXPECT_GT(error_of_next(model, release), 0.3);  // so the state matters
    ASSERT_EQ(restore(model, release), GF_OK) << gf_last_error();
    int32_t length = 0;
    gf::check(gf_model_length(model.get(), 1, &length));
    EXPECT_EQ(length, release.length);
    EXPECT_LT(error_of_next(model, release), 2e-3);
  }
}

TEST(ReleasedState, GoesIntoAQuantizedCache) {
  for (const Release& release : {hybrid, windowed}) {
    SCOPED_TRACE(release.name);
    const Model model = open_model(release, GF_Q8_0);
    ASSERT_EQ(restore(model, release), GF_OK) << gf_last_error();
    EXPECT_LT(error_of_next(model, release), 2e-2);
  }
}

TEST(ReleasedState, IsRefusedByAnotherModel) {
  EXPECT_EQ(restore(open_model(windowed), hybrid), GF_INVALID_ARGUMENT);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "other weights", gf_last_error());
}

}  // namespace
}  // namespace gatefuse
