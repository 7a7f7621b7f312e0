#include "backends/cpu/tiled_logits.h"

#include <algorithm>
#include <functional>

namespace gatefuse::cpu {
namespace {

float take_largest(std::span<float> values, int rank) {
  std::ranges::nth_element(values, values.begin() + rank - 1, std::greater());
  return values[rank - 1];
}

}  // namespace

TiledLogits::TiledLogits(const SampleKernels& kernels, std::span<const float> logits,
                         const Adjustments& adjustments, float* adjusted)
    : kernels_(kernels),
      values_(adjusted != nullptr ? adjusted : logits.data()),
      tokens_(static_cast<int>(logits.size())),
      tiles_(divide_up(tokens_, tile_tokens)),
      whole_tiles_(adjusted != nullptr ? tiles_ : tokens_ / tile_tokens) {
  for (int index = 0; index < tiles_; ++index) {
    const int first = index * tile_tokens;
    if (adjusted != nullptr || index == whole_tiles_) {
      kernels.adjust(logits.data(), adjustments, first, std::min(tile_tokens, tokens_ - first),
                     adjusted != nullptr ? adjusted + first : tail_);
    }
    peaks_[index] = kernels.peak(tile(index));
    peak_ = std::max(peak_, peaks_[index]);
    best_scores_[index] = INFINITY;
  }
}

int TiledLogits::first_at_peak() const {
  const float* start = values_ + (std::find(peaks_, peaks_ + tiles_, peak_) - peaks_) * tile_tokens;
  return static_cast<int>(std::find(start, values_ + tokens_, peak_) - values_);
}

double TiledLogits::mass(float floor, float* weights) const {
  constexpr float negligible_distance = 32;  // a million such tokens have a share of 1e-8 together
  floor = std::max(floor, peak_ - negligible_distance);
  float unwanted[tile_tokens];
  double total = 0;
  for (int index = 0; index < tiles_; ++index) {
    if (peaks_[index] < floor) continue;
    total += kernels_.weigh(tile(index), floor, peak_,
                            weights != nullptr ? weights + index * tile_tokens : unwanted);
  }
  return total;
}

double TiledLogits::mass_above(int token, const float* weights) const {
  double total = 0;
  for (int index = 0; index < tiles_; ++index) {
    if (peaks_[index] > values_[token])
      total += kernels_.sum_above(weights + index * tile_tokens, weights[token]);
  }
  return total;
}

int TiledLogits::count(float floor) const {
  int total = 0;
  for (int index = 0; index < tiles_; ++index) {
    if (peaks_[index] >= floor) total += kernels_.count(tile(index), floor);
  }
  return total;
}

// At most the logit of that rank.
float TiledLogits::floor_under(int rank) const {
  if (rank > tiles_) return -INFINITY;
  float peaks[most_tiles];
  std::copy_n(peaks_, tiles_, peaks);
  return take_largest({peaks, peaks + tiles_}, rank);
}

// Two logits that probably enclose the one of that rank, from an even sample of the row.
std::array<float, 2> TiledLogits::guesses_around(int rank) const {
  constexpr int size = 512;
  float sample[size];
  for (int i = 0; i < size; ++i) sample[i] = values_[i * tokens_ / size];
  const int expected = rank * size / tokens_;
  const int spread = 2 + static_cast<int>(2 * std::sqrt(std::min(expected, size - expected)));
  return {take_largest(sample, std::min(expected + spread, size)),
          take_largest(sample, std::max(expected - spread, 1))};
}

// Halves the range [low, high) of levels that holds the answer, until so few logits are left as to rank them.
float TiledLogits::largest(int rank) const {
  constexpr int few = 1024;
  int64_t low = sampling::level_of(std::max(floor_under(rank), -FLT_MAX));
  int64_t high = sampling::level_of(peak_) + 1;
  int from_low = count(sampling::value_at(low));
  int from_high = 0;
  if (from_low < rank) return -INFINITY;
  const auto split_at = [&](int64_t middle) {
    if (middle <= low || middle >= high) return;
    const int from_middle = count(sampling::value_at(middle));
    (from_middle >= rank ? low : high) = middle;
    (from_middle >= rank ? from_low : from_high) = from_middle;
  };
  if (from_low > few) {
    for (const float guess : guesses_around(rank)) split_at(sampling::level_of(guess));
  }
  while (from_low - from_high > few) {
    if (high - low == 1) return sampling::value_at(low);
    split_at((low + high) >> 1);
  }
  const float floor = sampling::value_at(low);
  const float ceiling = sampling::value_at(high);
  float left[few];
  int found = 0;
  for (int index = 0; index < tiles_; ++index) {
    if (peaks_[index] >= floor) found += kernels_.gather(tile(index), floor, ceiling, left + found);
  }
  return take_largest({left, left + found}, rank - from_high);
}

void TiledLogits::list_likeliest(std::span<int32_t> tokens) const {
  const int wanted = static_cast<int>(tokens.size());
  const float floor = floor_under(wanted);
  int found = 0;
  const auto enters = [&](float logit) {
    return logit >= floor && (found < wanted || logit > values_[tokens.back()]);
  };
  for (int first = 0; first < tokens_; first += tile_tokens) {
    if (!enters(peaks_[first / tile_tokens])) continue;
    for (int token = first; token < std::min(first + tile_tokens, tokens_); ++token) {
      if (!enters(values_[token])) continue;
      int place = found < wanted ? found++ : wanted - 1;
      for (; place > 0 && values_[tokens[place - 1]] < values_[token]; --place)
        tokens[place] = tokens[place - 1];
      tokens[place] = token;
    }
  }
}

// Only the few tokens whose bounds beat the best so far get an exact score.
int TiledLogits::draw(const sampling::Settings& settings, float floor) {
  constexpr float most_noise = 23;
  const Race race{settings.key, floor, peak_, 1 / settings.temperature};
  const auto score = [&](int token) {
    const float uniform = sampling::uniform_of(sampling::noise_bits<uint32_t>(race.key, token));
    return (values_[token] - peak_) * race.scale - std::log(-std::log1p(-uniform));
  };
  int winner = first_at_peak();
  float best = score(winner);
  for (int index = 0; index < tiles_; ++index) {
    float& bound = best_scores_[index];
    if (peaks_[index] < floor || std::min(bound, (peaks_[index] - peak_) * race.scale + most_noise) < best)
      continue;
    const int first = index * tile_tokens;
    float bounds[tile_tokens];
    bound = kernels_.bound_scores(tile(index), first, race, bounds);
    if (bound < best) continue;
    for (int place = 0; place < tile_tokens; ++place) {
      if (bounds[place] < best) continue;
      if (const float own = score(first + place); own > best) {
        best = own;
        winner = first + place;
      }
    }
  }
  return winner;
}

}  // namespace gatefuse::cpu
