// Passes over one tile of logits.
#include "backends/cpu/kernels/activations.h"
#include "backends/cpu/sample_kernels.h"

namespace gatefuse::cpu::GATEFUSE_SET {
namespace {

constexpr int chains = 4;
constexpr uint32_t lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

GATEFUSE_INLINE Words tokens_from(int first) {
  return load<Words>(lane_numbers) + static_cast<uint32_t>(first);
}

GATEFUSE_INLINE bool any(Integers flags) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(reinterpret_cast<__m512i>(flags), reinterpret_cast<__m512i>(flags)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(reinterpret_cast<__m256>(flags)) != 0;
#else
  return (load<uint64_t>(&flags) | load<uint64_t>(reinterpret_cast<const std::byte*>(&flags) + 8)) != 0;
#endif
}

GATEFUSE_INLINE float largest_lane(Floats values) {
  values = greater(values, swap_neighbours(values));
  float result = values[0];
  for (int lane = 2; lane < lanes; lane += 2) result = greater(result, values[lane]);
  return result;
}

// In place, e^x for x up to 0, as 2^n 2^f with n an integer. Below -80 it stays there, clear of subnormal
// numbers.
GATEFUSE_INLINE void exponentiate(Floats (&x)[chains]) {
  const Floats factor = broadcast(1.44269504F);
  Floats lowest = broadcast(-80.0F);
  pin(lowest);
  Floats shifted[chains];
  for_each_vector(x, [&](int i) GATEFUSE_LAMBDA { return greater(x[i], lowest); });
  for_each_vector(
      shifted, [&](int i) GATEFUSE_LAMBDA { return multiply_add(x[i], factor, broadcast(rounder + 127)); });
  for_each_vector(
      x, [&](int i) GATEFUSE_LAMBDA { return multiply_add(x[i], factor, (rounder + 127) - shifted[i]); });
  for_each_vector(x, [&](int i) GATEFUSE_LAMBDA {
    const auto pair = [&](float low, float high)
                          GATEFUSE_LAMBDA { return multiply_add(x[i], broadcast(high), broadcast(low)); };
    const Floats square = x[i] * x[i];
    const Floats power =
        multiply_add(pair(0.00967151286F, 0.00132647271F), square, pair(0.240222421F, 0.0555073375F));
    return multiply_add(power, square, pair(1.0F, 0.693146978F)) *
           reinterpret_cast<Floats>(reinterpret_cast<Words>(shifted[i]) << 23);
  });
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
      if (!any(seen > 0)) continue;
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
  return any(unordered) ? INFINITY
                        : largest_lane(greater(greater(peaks[0], peaks[1]), greater(peaks[2], peaks[3])));
}

int count(const float* tile, float floor) {
  Integers negated{};
#pragma GCC unroll 8
  for (int i = 0; i < tile_tokens; i += lanes) negated += load<Floats>(tile + i) >= floor;
  return -static_cast<int>(sum_of_lanes(__builtin_convertvector(negated, Floats)));
}

float weigh(const float* tile, float floor, float peak, float* __restrict weights) {
  Floats sums{};
  for (int i = 0; i < tile_tokens; i += chains * lanes) {
    Floats powers[chains];
    for_each_vector(powers,
                    [&](int chain) GATEFUSE_LAMBDA { return load<Floats>(tile + i + chain * lanes) - peak; });
    exponentiate(powers);
    for_each_vector(powers, [&](int chain) GATEFUSE_LAMBDA {
      const Floats weight = load<Floats>(tile + i + chain * lanes) >= floor ? powers[chain] : Floats{};
      save(weight, weights + i + chain * lanes);
      return weight;
    });
    sums += (powers[0] + powers[1]) + (powers[2] + powers[3]);
  }
  return sum_of_lanes(sums);
}

float sum_above(const float* weights, float weight) {
  Floats sums[chains] = {};
  for (int i = 0; i < tile_tokens; i += chains * lanes) {
    for_each_vector(sums, [&](int chain) GATEFUSE_LAMBDA {
      const auto next = load<Floats>(weights + i + chain * lanes);
      return sums[chain] + (next > weight ? next : Floats{});
    });
  }
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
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

// The noise is below -log(uniform), and a float's bits, read as an integer, are just below its logarithm to
// base 2.
float bound_scores(const float* tile, int first, const Race& given, float* __restrict bounds) {
  constexpr float log_2 = 0.69314718F;
  constexpr float margin = 1e-3F;  // for all rounding
  const Race race = given;
  Floats best = broadcast(-INFINITY);
  Words tokens = tokens_from(first);
#pragma GCC unroll 4
  for (int i = 0; i < tile_tokens; i += lanes, tokens += lanes) {
    const auto logits = load<Floats>(tile + i);
    const Floats halved = to_floats(sampling::noise_bits(race.key, tokens) >> 1);
    const Floats noise = multiply_add(to_floats(reinterpret_cast<Words>(halved)),
                                      broadcast(-log_2 * 0x1p-23F), broadcast((127 + 31) * log_2 + margin));
    const Floats bound = logits >= race.floor ? multiply_add(logits - race.peak, broadcast(race.scale), noise)
                                              : broadcast(-INFINITY);
    save(bound, bounds + i);
    best = greater(best, bound);
  }
  return largest_lane(best);
}

}  // namespace

extern const SampleKernels sample_kernels{adjust, peak, count, weigh, sum_above, gather, bound_scores};

}  // namespace gatefuse::cpu::GATEFUSE_SET
