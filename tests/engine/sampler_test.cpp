// Draws against the distributions that the settings define.
#include "decoder/sampler.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>

namespace gatefuse::decoder {
namespace {

using Shares = std::map<int32_t, double>;

// Probabilities 0.4, 0.3, 0.2 and 0.1, spread over several blocks among tokens that are out of reach.
std::vector<float> four_likely() {
  std::vector<float> logits(1100, -500);
  for (const auto& [id, share] : Shares{{1099, 0.4}, {3, 0.3}, {4, 0.2}, {600, 0.1}})
    logits[id] = static_cast<float>(7 + std::log(share));
  logits[700] = -INFINITY;
  return logits;
}

void expect_shares(const Sampling& sampling, const Shares& weights) {
  constexpr int draws = 4000;
  const std::vector<float> logits = four_likely();
  Shares seen;
  for (int position = 0; position < draws; ++position)
    seen[sample(logits, sampling, position)] += 1.0 / draws;
  double total = 0;
  for (const auto& [id, weight] : weights) total += weight;
  EXPECT_EQ(seen.size(), weights.size());
  for (const auto& [id, weight] : weights) EXPECT_NEAR(seen[id], weight / total, 0.03) << id;
}

TEST(Sampler, FollowsTheTemperature) {
  expect_shares({0}, {{1099, 1}});
  expect_shares({1}, {{1099, 4}, {3, 3}, {4, 2}, {600, 1}});
  expect_shares({0.5F}, {{1099, 16}, {3, 9}, {4, 4}, {600, 1}});
  expect_shares({1e-30F}, {{1099, 1}});
}

TEST(Sampler, CutsInOrderBeforeTheTemperature) {
  expect_shares({.temperature = 1, .top_k = 3}, {{1099, 4}, {3, 3}, {4, 2}});
  expect_shares({.temperature = 1, .top_k = 5000}, {{1099, 4}, {3, 3}, {4, 2}, {600, 1}});
  expect_shares({.temperature = 0.5F, .top_p = 0.75F}, {{1099, 16}, {3, 9}, {4, 4}});
  expect_shares({.temperature = 1, .top_k = 3, .top_p = 0.75F}, {{1099, 4}, {3, 3}});
  expect_shares({.temperature = 0.5F, .min_p = 0.45F}, {{1099, 16}, {3, 9}, {4, 4}});
  expect_shares({.temperature = 1, .top_p = 0.99F, .min_p = 0.6F}, {{1099, 4}, {3, 3}});
  expect_shares({.temperature = 1, .min_p = 1}, {{1099, 1}});
}

TEST(Sampler, DependsOnTheSeedAndThePosition) {
  const std::vector<float> flat(1000);
  const auto text = [&](uint64_t seed) {
    std::vector<int32_t> ids(8);
    for (int position = 0; position < 8; ++position)
      ids[position] = sample(flat, {.temperature = 1, .seed = seed}, position);
    return ids;
  };
  EXPECT_EQ(text(1), text(1));
  EXPECT_NE(text(1), text(2));
  EXPECT_EQ(sample(flat, {}, 0), 0);
}

TEST(Sampler, RefusesLogitsWithoutAFinitePeak) {
  for (const float value : {NAN, INFINITY, -INFINITY}) EXPECT_EQ(sample(std::vector(300, value), {1}, 0), -1);
}

TEST(Sampler, RefusesOneNaNAnywhere) {
  for (size_t id = 0; id < four_likely().size(); ++id) {
    std::vector<float> logits = four_likely();
    ASSERT_TRUE(are_usable(logits));
    logits[id] = NAN;
    ASSERT_FALSE(are_usable(logits)) << id;
    ASSERT_EQ(sample(logits, {}, 0), -1) << id;
    ASSERT_EQ(sample(logits, {1, 2}, 0), -1) << id;
  }
}

}  // namespace
}  // namespace gatefuse::decoder
