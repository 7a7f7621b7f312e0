#include "decoder/sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "base/portable.h"

namespace gatefuse::decoder {
namespace {

constexpr size_t block_size = 256;
// A million tokens this far below the peak have a share of 1e-5 together.
constexpr float negligible_distance = 25;

struct Candidate {
  float logit;
  int32_t id;
};

std::span<const float> block_of(std::span<const float> logits, size_t block) {
  return logits.subspan(block * block_size, std::min(block_size, logits.size() - block * block_size));
}

// NaN counts as infinity.
float peak_of(std::span<const float> values) {
  using Floats = float __attribute__((vector_size(16)));
  constexpr size_t chains = 4;
  constexpr size_t step = 4 * chains;
  Floats peaks[chains];
  std::fill_n(peaks, chains, Floats{} - INFINITY);
  decltype(peaks[0] < peaks[1]) unordered{};
  size_t i = 0;
  for (; i + step <= values.size(); i += step) {
    for (size_t chain = 0; chain < chains; ++chain) {
      Floats next;
      std::memcpy(&next, &values[i + 4 * chain], sizeof(next));
      peaks[chain] = next > peaks[chain] ? next : peaks[chain];
      unordered |= next != next;  // NOLINT(misc-redundant-expression): true for NaN
    }
  }
  if ((unordered[0] | unordered[1] | unordered[2] | unordered[3]) != 0) return INFINITY;
  float peak = -INFINITY;
  for (const Floats& four : peaks) peak = std::max({peak, four[0], four[1], four[2], four[3]});
  for (; i < values.size(); ++i) peak = std::isnan(values[i]) ? INFINITY : std::max(peak, values[i]);
  return peak;
}

// Few blocks hold a candidate, and their peaks say which.
std::vector<Candidate> candidates_from(float floor, std::span<const float> logits,
                                       std::span<const float> peaks) {
  std::vector<Candidate> candidates;
  for (size_t block = 0; block < peaks.size(); ++block) {
    if (peaks[block] < floor) continue;
    for (const float& logit : block_of(logits, block)) {
      if (logit >= floor) candidates.push_back({logit, static_cast<int32_t>(&logit - logits.data())});
    }
  }
  return candidates;
}

// The first candidate at which the weights so far reach a share of all.
size_t reach_share(std::span<const Candidate> candidates, float peak, double temperature, double share) {
  std::vector<double> sums;
  sums.reserve(candidates.size());
  double sum = 0;
  for (const Candidate& one : candidates) sums.push_back(sum += std::exp((one.logit - peak) / temperature));
  return std::ranges::lower_bound(sums, share * sum) - sums.begin();
}

// In (0, 1], by SplitMix64's mixing.
double uniform(uint64_t seed, int64_t position) {
  const auto mix = [](uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
    return bits ^ (bits >> 31);
  };
  const uint64_t bits = mix(mix(seed) + static_cast<uint64_t>(position + 1) * 0x9E3779B97F4A7C15ULL);
  return static_cast<double>((bits >> 11) + 1) * 0x1p-53;
}

}  // namespace

void Sampling::check(const Checker& checker) const {
  checker.not_negative("temperature", temperature);
  checker.require(top_k >= 0, "top_k", "expected a count, or 0 for all, got ", top_k);
  checker.require(top_p > 0 && top_p <= 1, "top_p", "expected a share above 0 and up to 1, got ", top_p);
  checker.require(min_p >= 0 && min_p <= 1, "min_p", "expected a share from 0 to 1, got ", min_p);
}

bool are_usable(std::span<const float> logits) { return std::isfinite(peak_of(logits)); }

int32_t sample(std::span<const float> logits, const Sampling& sampling, int64_t position) {
  std::vector<float> peaks(divide_up(logits.size(), block_size));
  for (size_t block = 0; block < peaks.size(); ++block) peaks[block] = peak_of(block_of(logits, block));
  const float peak = peak_of(peaks);
  if (!std::isfinite(peak)) return -1;
  if (sampling.temperature == 0) return candidates_from(peak, logits, peaks).front().id;

  const auto top_k = static_cast<size_t>(sampling.top_k);
  const float least_likely = peak + std::log(sampling.min_p);
  float floor = peak - negligible_distance * std::max(sampling.temperature, 1.0F);
  if (sampling.top_p == 1) floor = std::max(floor, least_likely);
  if (top_k != 0 && top_k <= peaks.size()) {
    std::vector<float> ranked = peaks;
    std::ranges::nth_element(ranked, ranked.begin() + sampling.top_k - 1, std::greater());
    floor = std::max(floor, ranked[top_k - 1]);
  }
  std::vector<Candidate> candidates = candidates_from(floor, logits, peaks);
  if (top_k != 0 || sampling.top_p < 1)
    std::ranges::stable_sort(candidates, std::greater(), &Candidate::logit);
  if (top_k != 0) candidates.resize(std::min(candidates.size(), top_k));
  if (sampling.top_p < 1) candidates.resize(reach_share(candidates, peak, 1, sampling.top_p) + 1);
  std::erase_if(candidates, [&](const Candidate& one) { return one.logit < least_likely; });
  return candidates[reach_share(candidates, peak, sampling.temperature, uniform(sampling.seed, position))].id;
}

}  // namespace gatefuse::decoder
