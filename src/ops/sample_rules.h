// What all back ends of Sample agree on: the ranges of the settings, and the noise.
//
// A draw takes the candidate with the largest score, logit / temperature + noise. With Gumbel noise that
// gives each its probability. It needs no sort and no order of sums, and the winner among some tokens is
// also the winner among any fewer that include it.
#pragma once

#include <cfloat>
#include <cmath>

#include "base/portable.h"

namespace gatefuse::sampling {

inline constexpr int largest_vocabulary = 1 << 20;

// Sample's settings where they lie. Those left out are null.
struct SettingArrays {
  const float* temperatures;
  const int32_t* top_k;
  const float* top_p;
  const float* min_p;
  const int64_t* seeds;
  const int32_t* positions;
  const int32_t* drafts;
  const int32_t* depths;

  // A row takes the drafts from this one up to its own as drawn.
  GATEFUSE_INLINE int64_t first_draft(int64_t row) const {
    const int64_t depth = depths != nullptr && depths[row] > 0 ? depths[row] : 0;
    return depth <= row ? row + 1 - depth : 0;
  }

  template <class Call>
  static SettingArrays of(const Call& call) {
    const auto data = [](const auto& tensor) { return tensor ? tensor.data : nullptr; };
    return {
        static_cast<const float*>(data(call.temperatures)), static_cast<const int32_t*>(data(call.top_k)),
        static_cast<const float*>(data(call.top_p)),        static_cast<const float*>(data(call.min_p)),
        static_cast<const int64_t*>(data(call.seeds)),      static_cast<const int32_t*>(data(call.positions)),
        static_cast<const int32_t*>(data(call.drafts)),     static_cast<const int32_t*>(data(call.depths))};
  }
};

struct NoiseKey {
  uint32_t first;
  uint32_t second;
};

// One to one, for a word or a vector of words.
template <class Bits>
GATEFUSE_INLINE Bits scramble(Bits bits, uint32_t salt = 0) {
  bits = (bits ^ (bits >> 16)) * 0x21F0AAADU + salt;
  bits = (bits ^ (bits >> 15)) * 0x735A2D97U;
  return (bits ^ (bits >> 15)) * 0x9E3779B1U;
}

GATEFUSE_INLINE NoiseKey noise_key(uint64_t seed, uint32_t position) {
  const uint32_t low = scramble(static_cast<uint32_t>(seed), 1);
  const uint32_t high = scramble(static_cast<uint32_t>(seed >> 32) + low, 2);
  const uint32_t first = scramble(position + high, low);
  return {first, scramble(first + low, high)};
}

// Low bits make for high noise, since that is where a float is fine enough to rank a whole vocabulary.
template <class Bits>
GATEFUSE_INLINE Bits noise_bits(NoiseKey key, Bits token) {
  return scramble(token ^ key.first, key.second);
}

// In (0, 1). The noise is -log(-log(1 - uniform)).
GATEFUSE_INLINE float uniform_of(uint32_t bits) {
  return static_cast<float>(bits < 0xFFFFFF00U ? bits : 0xFFFFFF00U) * 0x1p-32F + 0x1p-33F;
}

// One row's settings, all within their ranges.
struct Settings {
  float temperature = 0;
  int top_k = 0;  // 0, or fewer than there are tokens
  float top_p = 1;
  float min_p = 0;
  NoiseKey key{};
};

GATEFUSE_INLINE Settings settings_of(const SettingArrays& arrays, int64_t row, int vocabulary) {
  constexpr float hottest = 1e30F;  // whose inverse is still a normal number
  const float temperature = arrays.temperatures != nullptr ? arrays.temperatures[row] : 0;
  const int top_k = arrays.top_k != nullptr ? arrays.top_k[row] : 0;
  const float top_p = arrays.top_p != nullptr ? arrays.top_p[row] : 1;
  const float min_p = arrays.min_p != nullptr ? arrays.min_p[row] : 0;
  Settings settings;
  settings.key = noise_key(arrays.seeds != nullptr ? arrays.seeds[row] : 0,
                           arrays.positions != nullptr ? arrays.positions[row] : 0);
  if (!(temperature >= FLT_MIN && temperature <= FLT_MAX)) return settings;
  settings.temperature = temperature < hottest ? temperature : hottest;
  if (top_k > 0 && top_k < vocabulary) settings.top_k = top_k;
  if (top_p >= FLT_MIN && top_p < 1) settings.top_p = top_p;
  if (min_p >= FLT_MIN && min_p <= 1) settings.min_p = min_p;
  return settings;
}

struct Penalties {
  float repetition = 1;
  float presence = 0;
  float frequency = 0;
};

GATEFUSE_INLINE Penalties penalties_of(const float* given) {
  const auto or_zero = [](float value) { return value >= -FLT_MAX && value <= FLT_MAX ? value : 0; };
  return {or_zero(given[0]) >= FLT_MIN ? given[0] : 1, or_zero(given[1]), or_zero(given[2])};
}

template <class Real>
GATEFUSE_INLINE Real penalized(Real logit, int32_t count, const Penalties& penalties) {
  if (count <= 0) return logit;
  logit = logit > 0 ? logit / penalties.repetition : logit * penalties.repetition;
  const auto draws = static_cast<Real>(count >> 1);
  return count == 1 ? logit : logit - (penalties.presence + draws * penalties.frequency);
}

GATEFUSE_INLINE int32_t with_another_draw(int32_t count) { return count < INT32_MAX - 1 ? count + 2 : count; }

// Integers in the order of the floats, with neighbours next to each other and one zero.
GATEFUSE_INLINE int32_t level_of(float value) {
  const auto bits = bit_cast<int32_t>(value);
  return bits < 0 ? INT32_MIN - bits : bits;
}

GATEFUSE_INLINE float value_at(int32_t level) {
  return bit_cast<float>(level < 0 ? INT32_MIN - level : level);
}

}  // namespace gatefuse::sampling
