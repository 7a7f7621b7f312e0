// Draws against the distributions that the settings define. The conformance cases hold every device to the
// reference's draws.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "backends/devices.h"
#include "ops/sample_rules.h"

namespace gatefuse {
namespace {

using Shares = std::map<int32_t, double>;

struct Choice {
  float temperature = 1;
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  int64_t seed = 0;
  bool varies_seed = false;  // in place of the position
};

template <class Value>
Tensor view(const std::vector<Value>& values, Type type) {
  return Tensor::dense(values.data(), type, {std::ssize(values)});
}

// Probabilities 0.4, 0.3, 0.2 and 0.1, spread over several tiles among tokens that are out of reach.
std::vector<float> four_likely() {
  std::vector<float> logits(601, -500);
  for (const auto& [id, share] : Shares{{600, 0.4}, {3, 0.3}, {4, 0.2}, {300, 0.1}})
    logits[id] = static_cast<float>(7 + std::log(share));
  logits[400] = -INFINITY;
  return logits;
}

// `call` may bring tables.
std::vector<int32_t> draw(const std::vector<float>& logits, const Choice& choice, int draws,
                          Sample call = {}) {
  static const std::unique_ptr<Device> device = open_device("cpu");
  const std::vector temperatures(draws, choice.temperature);
  const std::vector top_k(draws, choice.top_k);
  const std::vector top_p(draws, choice.top_p);
  const std::vector min_p(draws, choice.min_p);
  std::vector seeds(draws, choice.seed);
  std::vector<int32_t> positions(draws);
  choice.varies_seed ? std::iota(seeds.begin(), seeds.end(), 0)
                     : std::iota(positions.begin(), positions.end(), 0);
  std::vector<int32_t> tokens(draws);
  call.logits = view(logits, Type::f32).repeat(0, draws);
  call.tokens = view(tokens, Type::i32);
  call.temperatures = view(temperatures, Type::f32);
  call.top_k = view(top_k, Type::i32);
  call.top_p = view(top_p, Type::f32);
  call.min_p = view(min_p, Type::f32);
  call.seeds = view(seeds, Type::i64);
  call.positions = view(positions, Type::i32);
  std::vector<std::byte> workspace(device->plan(call).workspace_bytes);
  device->run(call, {nullptr, workspace.data(), workspace.size()});
  return tokens;
}

// Within four standard deviations.
void expect_shares(const std::vector<int32_t>& tokens, const Shares& weights) {
  const auto draws = static_cast<double>(tokens.size());
  Shares seen;
  for (const int32_t token : tokens) ++seen[token];
  double total = 0;
  for (const auto& [id, weight] : weights) total += weight;
  EXPECT_EQ(seen.size(), weights.size());
  for (const auto& [id, weight] : weights) {
    const double share = weight / total;
    EXPECT_NEAR(seen[id], draws * share, 4 * std::sqrt(draws * share * (1 - share))) << id;
  }
}

void expect_of_four(const Choice& choice, const Shares& weights) {
  expect_shares(draw(four_likely(), choice, 10000), weights);
}

TEST(Sample, FollowsTheTemperature) {
  expect_of_four({.temperature = 0}, {{600, 1}});
  expect_of_four({.temperature = 1}, {{600, 4}, {3, 3}, {4, 2}, {300, 1}});
  expect_of_four({.varies_seed = true}, {{600, 4}, {3, 3}, {4, 2}, {300, 1}});
  expect_of_four({.temperature = 0.5F}, {{600, 16}, {3, 9}, {4, 4}, {300, 1}});
  expect_of_four({.temperature = 1e-30F}, {{600, 1}});
}

TEST(Sample, CutsInOrderBeforeTheTemperature) {
  expect_of_four({.top_k = 3}, {{600, 4}, {3, 3}, {4, 2}});
  expect_of_four({.top_k = 5000}, {{600, 4}, {3, 3}, {4, 2}, {300, 1}});
  expect_of_four({.temperature = 0.5F, .top_p = 0.75F}, {{600, 16}, {3, 9}, {4, 4}});
  expect_of_four({.top_k = 3, .top_p = 0.75F}, {{600, 4}, {3, 3}});
  expect_of_four({.temperature = 0.5F, .min_p = 0.45F}, {{600, 16}, {3, 9}, {4, 4}});
  expect_of_four({.top_p = 0.99F, .min_p = 0.6F}, {{600, 4}, {3, 3}});
  expect_of_four({.min_p = 1}, {{600, 1}});
}

TEST(Sample, KeepsAllThatTieAtACut) {
  const std::vector<float> logits{1, 0, 1, 1};
  expect_shares(draw(logits, {.top_k = 2}, 3000), {{0, 1}, {2, 1}, {3, 1}});
  expect_shares(draw(logits, {.top_p = 0.1F}, 3000), {{0, 1}, {2, 1}, {3, 1}});
  EXPECT_EQ(draw(logits, {.temperature = 0}, 1).front(), 0);
}

// The long tail holds half of the chances, which noise with few bits would get wrong.
TEST(Sample, ReachesAllOfALargeVocabulary) {
  constexpr int quarter = 65536;
  std::vector<float> logits(4 * quarter + 1);
  logits.back() = std::log(4.0F * quarter);
  std::vector<int32_t> tokens = draw(logits, {}, 1000);
  for (int32_t& token : tokens) token /= quarter;
  expect_shares(tokens, {{0, 1}, {1, 1}, {2, 1}, {3, 1}, {4, 4}});
}

TEST(Sample, DependsOnTheSeedAndThePosition) {
  const std::vector<float> flat(1000);
  EXPECT_EQ(draw(flat, {.seed = 1}, 8), draw(flat, {.seed = 1}, 8));
  EXPECT_NE(draw(flat, {.seed = 1}, 8), draw(flat, {.seed = 2}, 8));
  EXPECT_NE(draw(flat, {.seed = 1}, 8), draw(flat, {.seed = 1 + (int64_t{1} << 32)}, 8));

  // Pairs of draws, at neighbouring positions and with neighbouring seeds, are independent.
  const std::vector<int32_t> first = draw({0, 0, 0}, {.seed = 1}, 20001);
  const std::vector<int32_t> second = draw({0, 0, 0}, {.seed = 2}, 20001);
  Shares even;
  for (int triple = 0; triple < 27; ++triple) even[triple] = 1;
  std::vector<int32_t> triples;
  for (size_t i = 0; i + 1 < first.size(); i += 2)
    triples.push_back(9 * first[i] + 3 * first[i + 1] + second[i]);
  expect_shares(triples, even);
}

TEST(Sample, AppliesTheTablesAndCountsTheDraw) {
  const std::vector<float> logits{8, 7, -1, 3, 9};
  const std::vector<float> bias{0, 0, 0.5F, -3.25F, 0};
  const std::vector<int32_t> mask{0b01111};
  std::vector<int32_t> counts{2 * 3 + 1, 1, 1, 0, 0};
  const std::vector<float> penalties{2, 0.25F, 0.125F};
  const std::vector<int32_t> first_row{0};
  Sample call;
  call.bias = view(bias, Type::f32).repeat(0, 1);
  call.mask = view(mask, Type::i32).repeat(0, 1);
  call.counts = view(counts, Type::i32).repeat(0, 1);
  call.penalties = view(penalties, Type::f32).repeat(0, 1);
  call.bias_rows = call.mask_rows = call.count_rows = view(first_row, Type::i32);
  // The logits become 3.375, 3.5, -1 and -0.25. After its draw, the second has 3.125.
  EXPECT_EQ(draw(logits, {.temperature = 0}, 1, call).front(), 1);
  EXPECT_EQ(draw(logits, {.temperature = 0}, 1, call).front(), 0);
  EXPECT_EQ(counts, (std::vector<int32_t>{2 * 4 + 1, 2 + 1, 1, 0, 0}));

  const std::vector<int32_t> none{0};
  call.mask = view(none, Type::i32).repeat(0, 1);
  EXPECT_EQ(draw(logits, {}, 1, call).front(), nothing_allowed);
}

TEST(Sample, RefusesLogitsWithoutAFinitePeak) {
  for (const float value : {NAN, INFINITY, -INFINITY})
    EXPECT_EQ(draw(std::vector(300, value), {}, 1).front(), unusable_logits);
}

TEST(Sample, RefusesOneNaNAnywhere) {
  std::vector<float> logits = four_likely();
  for (float& logit : logits) {
    const float before = std::exchange(logit, NAN);
    ASSERT_EQ(draw(logits, {.temperature = 0}, 1).front(), unusable_logits) << &logit - logits.data();
    ASSERT_EQ(draw(logits, {.top_k = 2}, 1).front(), unusable_logits) << &logit - logits.data();
    logit = before;
  }
}

TEST(Sample, RefusesTooLargeAVocabulary) {
  EXPECT_THROW(draw(std::vector<float>(sampling::largest_vocabulary + 1), {}, 1), Error);
}

}  // namespace
}  // namespace gatefuse
