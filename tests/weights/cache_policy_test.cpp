// The expert cache's decisions, apart from any device.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "synthetic/random.h"
#include "weights/cache/policy.h"

namespace gatefuse::weights {
namespace {

constexpr int experts = 64;
constexpr int top_k = 4;
constexpr int64_t expert_bytes = 2'000'000;
constexpr double link_rate = 50e9;
using Ids = std::vector<int32_t>;

Ids counting(int first, int count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

Decision step(CachePolicy& policy, int layer, const Ids& ids, const Costs* costs = nullptr,
              Ids* places = nullptr) {
  const Choices choices{layer, ids, top_k, expert_bytes, 8192};
  Ids own(ids.size());
  policy.note(choices);
  Decision decision = policy.place(choices, costs, own);
  if (places != nullptr) *places = own;
  return decision;
}

// As they are after the CPU has been seen to read at this rate.
Costs learnt(double bytes_per_second) {
  Costs costs(link_rate);
  for (int sample = 0; sample < 400; ++sample) {
    const int64_t bytes = (1 + sample % top_k) * expert_bytes;
    costs.note_on_host({bytes, bytes, 8192}, static_cast<double>(bytes) / bytes_per_second);
  }
  return costs;
}

TEST(CachePolicy, EachPlaceHoldsItsExpertWhateverTheSteps) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    synthetic::Random random(seed);
    constexpr int layers = 3;
    const int slots = 2 * top_k + static_cast<int>(random.below(100));
    const Costs costs = learnt(link_rate * (0.2 + 3 * random.uniform()));
    CachePolicy policy(layers, experts, slots);
    std::vector<std::pair<int, int>> held(slots, {-1, -1});
    for (int turn = 0; turn < 60; ++turn) {
      const int layer = turn % layers;
      Ids ids(top_k * (random.below(4) == 0 ? 40 : 1 + random.below(3)));
      for (int32_t& id : ids) id = static_cast<int32_t>(random.below(1 + random.below(experts)));
      const bool uses_cpu = random.below(2) == 0;
      if (!uses_cpu) ids.resize(static_cast<size_t>(policy.tokens_that_fit({layer, ids, top_k})) * top_k);
      ASSERT_FALSE(ids.empty());
      Ids places;
      const Decision decision = step(policy, layer, ids, uses_cpu ? &costs : nullptr, &places);
      for (const auto [expert, slot] : decision.fills) held.at(slot) = {layer, expert};
      // These are copied while the layer runs.
      for (const auto [expert, slot] :
           policy.place_ahead(layer == 2 ? 0 : layer + 1, experts, layer, random.below(10)))
        held.at(slot) = {(layer + 1) % layers, expert};
      for (size_t index = 0; index < ids.size(); ++index)
        ASSERT_TRUE(places[index] < 0 ? uses_cpu : held.at(places[index]) == std::pair(layer, ids[index]));
      EXPECT_EQ(decision.host.products, std::ranges::count(places, -1) * expert_bytes);
      const auto [hits, copied, computed] = decision.counts;
      EXPECT_EQ(hits + copied + computed, std::set(ids.begin(), ids.end()).size());
    }
  }
}

TEST(CachePolicy, AStepThatNeedsMoreThanTheCacheHoldsKeepsTheHotExperts) {
  const Costs costs = learnt(link_rate / 100);
  CachePolicy policy(2, experts, 16);
  const Ids hot = counting(0, top_k);
  for (int token = 0; token < 20; ++token) step(policy, token % 2, hot);
  Ids prompt(4000);
  for (size_t index = 0; index < prompt.size(); ++index)
    prompt[index] = top_k + static_cast<int>(index) % (experts - top_k);
  for (int layer = 0; layer < 2; ++layer)
    EXPECT_EQ(step(policy, layer, prompt, &costs).counts, (CacheCounts{0, 8, 52}));
  for (int layer = 0; layer < 2; ++layer) EXPECT_EQ(step(policy, layer, hot, &costs).counts.hits, top_k);
}

TEST(CachePolicy, UsesCountMoreTheMoreOftenAndTheLaterTheyCame) {
  CachePolicy policy(1, experts, 2 * top_k);
  const Ids old = counting(0, top_k);
  for (int token = 0; token < 10; ++token) step(policy, 0, old);
  // These would push it out of a cache that went by recency alone.
  for (const int first : {8, 16, 24}) step(policy, 0, counting(first, top_k));
  EXPECT_EQ(step(policy, 0, old).counts.hits, top_k);
  // The worths are rescaled on the way.
  for (int token = 0; token < 20'000; ++token) step(policy, 0, old);
  for (int token = 0; token < 200; ++token) step(policy, 0, counting(32 + token % 2 * top_k, top_k));
  for (const int first : {32, 32 + top_k})
    EXPECT_EQ(step(policy, 0, counting(first, top_k)).counts.hits, top_k);
}

TEST(CachePolicy, ALayerIsCopiedAheadEvenIfTheLayersBeforeHaveNoSlots) {
  CachePolicy policy(4, experts, 32);
  for (const int layer : {3, 2, 1, 0}) step(policy, layer, counting(0, 8));
  const std::vector<Fill> fills = policy.place_ahead(1, experts, 0, 12);
  EXPECT_EQ(fills.size(), 12);
  for (const int layer : {0, 1}) EXPECT_EQ(step(policy, layer, counting(0, 8)).counts.hits, 8);
}

TEST(CachePolicy, TheSplitFollowsTheMeasuredRates) {
  const auto computed_at = [](double speedup) {
    const Costs costs = learnt(speedup * link_rate);
    CachePolicy policy(1, 4096, 256);
    // All are worth the same, since none comes twice.
    int64_t computed = 0;
    for (int first = 0; first < 4096; first += 32)
      computed = step(policy, 0, counting(first, 32), &costs).counts.computed;
    return computed;
  };
  EXPECT_EQ(computed_at(0.01), 0);
  EXPECT_NEAR(computed_at(1), 16, 4);
  EXPECT_NEAR(computed_at(3), 24, 4);
}

TEST(Costs, OneSlowRunDoesNotRuleTheCpuOut) {
  Costs costs = learnt(link_rate);
  const HostWork work{expert_bytes, expert_bytes, 8192};
  const double usual = costs.on_host(work);
  EXPECT_NEAR(usual, costs.on_link(expert_bytes), usual / 4);
  costs.note_on_host(work, 1);
  EXPECT_LT(costs.on_host(work), 1.3 * usual);
  Costs slow = learnt(link_rate / 20);
  for (int layer = 0; layer < 2000; ++layer) slow.note_idle_host();
  EXPECT_LT(slow.on_host(work), usual);
}

TEST(Costs, ALinkThatWasTimedWronglyIsCorrected) {
  constexpr double seconds = expert_bytes / link_rate;
  for (const double error : {0.05, 0.7, 1.5, 20.0}) {
    Costs costs(link_rate * error);
    for (int sample = 0; sample < 60; ++sample) costs.note_on_link(expert_bytes, seconds);
    EXPECT_NEAR(costs.on_link(expert_bytes), seconds, seconds / 50) << error;
    costs.note_on_link(expert_bytes, 1);
    EXPECT_LT(costs.on_link(expert_bytes), 1.2 * seconds);
  }
  Costs slow(link_rate / 20);
  slow.note_on_link_within(expert_bytes, 1);
  EXPECT_DOUBLE_EQ(slow.on_link(expert_bytes), 20 * seconds);
  for (int layer = 0; layer < 2000; ++layer) slow.note_idle_link();
  EXPECT_LT(slow.on_link(expert_bytes), seconds);
  slow.note_on_link_within(expert_bytes, 2 * seconds);
  EXPECT_NEAR(slow.on_link(expert_bytes), 2 * seconds, seconds / 50);
}

}  // namespace
}  // namespace gatefuse::weights
