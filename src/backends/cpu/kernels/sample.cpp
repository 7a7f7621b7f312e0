// Passes over one tile of logits.
#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/sample_kernels.h"

namespace gatefuse::cpu::GATEFUSE_SET {
namespace {

constexpr int chains = 4;
constexpr uint32_t lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

GATEFUSE_INLINE Words tokens_from(int first) {
  return load<Words>(lane_numbers) + static_cast<uint32_t>(first);
}

GATEFUSE_INLINE bool any(Integers flags) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Words))));
  uint64_t all = 0;
  for (int pair = 0; pair < lanes / 2; ++pair) all |= reinterpret_cast<Pairs>(flags)[pair];
  return all != 0;
}

// e^x for x up to 80, as 2^n 2^f with n an integer. Below -80 it stays there, clear of subnormal numbers.
GATEFUSE_INLINE Floats exponential(Floats x) {
  const Floats factor = broadcast(1.44269504F);
  Floats lowest = broadcast(-80.0F);
  pin(lowest);
  x = greater(x, lowest);
  const Floats shifted = multiply_add(x, factor, broadcast(rounder + 127));
  const Floats f = multiply_add(x, factor, (rounder + 127) - shifted);
  const Floats square = f * f;
  Floats power = multiply_add(f, broadcast(0.00132647271F), broadcast(0.00967151286F));
  power = multiply_add(power, square, multiply_add(f, broadcast(0.0555073375F), broadcast(0.240222421F)));
  power = multiply_add(power, square, multiply_add(f, broadcast(0.693146978F), broadcast(1.0F)));
  return power * reinterpret_cast<Floats>(reinterpret_cast<Words>(shifted) << 23);
}

void adjust(const float* logits, const Adjustments& adjustments, int first, int count,
            float* __restrict tile) {
  const auto [bias, mask, counts, penalties] = adjustments;
  if (bias != nullptr) {
    for (int i = 0; i < count; ++i) tile[i] = logits[first + i] + bias[first + i];
  } else {
    memcpy(tile, logits + first, count * sizeof(float));
  }
  for (int i = count; i < tile_tokens; ++i) tile[i] = -INFINITY;
  if (counts != nullptr) {
    int i = 0;
    for (; i + lanes <= count; i += lanes) {
      const auto seen = load<Integers>(counts + first + i);
      const auto given = load<Floats>(tile + i);
      const Floats scaled = given > 0 ? given / penalties.repetition : given * penalties.repetition;
      const Floats loss =
          penalties.presence + __builtin_convertvector(seen >> 1, Floats) * penalties.frequency;
      save(seen > 0 ? scaled - (seen > 1 ? loss : Floats{}) : given, tile + i);
    }
    for (; i < count; ++i) tile[i] = sampling::penalized(tile[i], counts[first + i], penalties);
  }
  if (mask == nullptr) return;
  const Words lane_bits = broadcast(1U) << tokens_from(0);
  for (int i = 0; i < count; i += lanes) {
    const Words allowed = lane_bits & (mask[(first + i) / 32] >> (i % 32));
    save(allowed != 0 ? load<Floats>(tile + i) : broadcast(-INFINITY), tile + i);
  }
}

float peak(const float* tile) {
  Floats peaks[chains];
  Integers unordered{};
  for (Floats& one : peaks) one = broadcast(-INFINITY);
  for (int i = 0; i < tile_tokens; i += chains * lanes) {
    for (int chain = 0; chain < chains; ++chain) {
      const auto next = load<Floats>(tile + i + chain * lanes);
      peaks[chain] = greater(peaks[chain], next);
      unordered |= next != next;  // NOLINT(misc-redundant-expression): true for NaN
    }
  }
  const Floats all = greater(greater(peaks[0], peaks[1]), greater(peaks[2], peaks[3]));
  float result = all[0];
  for (int lane = 1; lane < lanes; ++lane) result = greater(result, all[lane]);
  return any(unordered) ? INFINITY : result;
}

int count(const float* tile, float floor) {
  int total = 0;
  for (int i = 0; i < tile_tokens; ++i) total += static_cast<int>(tile[i] >= floor);
  return total;
}

float mass(const float* tile, float floor, float peak) {
  Floats sums{};
#pragma GCC unroll 4
  for (int i = 0; i < tile_tokens; i += lanes) {
    const auto logits = load<Floats>(tile + i);
    sums += logits >= floor ? exponential(logits - peak) : Floats{};
  }
  float total = 0;
  for (int lane = 0; lane < lanes; ++lane) total += sums[lane];
  return total;
}

int gather(const float* tile, float floor, float ceiling, float* __restrict found) {
  int total = 0;
  for (int i = 0; i < tile_tokens; i += lanes) {
    const auto logits = load<Floats>(tile + i);
    const Integers flags = (logits >= floor) & (logits < ceiling);
    if (!any(flags)) continue;
    for (int lane = 0; lane < lanes; ++lane) {
      if (flags[lane] != 0) found[total++] = logits[lane];
    }
  }
  return total;
}

uint32_t least_noise_bits(sampling::NoiseKey key, int first) {
  uint32_t least = UINT32_MAX;
  for (int i = 0; i < tile_tokens; ++i) least = lesser(least, sampling::noise_bits<uint32_t>(key, first + i));
  return least;
}

int contenders(const float* tile, int first, const Race& race, uint8_t* __restrict places) {
  constexpr float margin = 1e-3F;  // for all rounding
  int found = 0;
  for (int i = 0; i < tile_tokens; i += lanes) {
    const auto logits = load<Floats>(tile + i);
    const Floats limit = exponential((logits - race.peak) * race.scale + (margin - race.best));
    const Floats uniform = to_floats(sampling::noise_bits(race.key, tokens_from(first + i)) >> 1) * 0x1p-31F;
    const Integers flags = (logits >= race.floor) & (uniform < limit);
    if (!any(flags)) continue;
    for (int lane = 0; lane < lanes; ++lane) {
      if (flags[lane] != 0) places[found++] = i + lane;
    }
  }
  return found;
}

}  // namespace

extern const SampleKernels sample_kernels{adjust, peak, count, mass, gather, least_noise_bits, contenders};

}  // namespace gatefuse::cpu::GATEFUSE_SET
