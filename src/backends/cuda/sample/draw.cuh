// The draw from a row that has a temperature and a finite peak.
#pragma once

#include "backends/cuda/sample/cut.cuh"

namespace gatefuse::cuda::sample {

// A tile is read again only if its winner falls to the cut, and had a score that would have won.
__device__ __forceinline__ int draw_from(const Row& row, float floor, float peak) {
  const float inverse_temperature = 1 / row.settings.temperature;
  const auto entry = [&](float logit, int token) {
    return Entry{level_of(row.score(logit - peak, inverse_temperature, token)), token};
  };
  Entry best;
  for_tiles(row, [&](const Tile& tile) {
    if (tile.winner_logit >= floor) best.take(entry(tile.winner_logit, tile.winner));
  });
  best = block_best(best);
  if (floor == -FLT_MAX) return best.token;
  for_tokens(
      row,
      [&, to_beat = best.level](const Tile& tile) {
        return tile.adjusted.peak >= floor && tile.winner_logit < floor &&
               entry(tile.winner_logit, tile.winner).level >= to_beat;
      },
      [&](const LaneLogits& logits, int first) {
#pragma unroll
        for (int i = 0; i < lane_tokens; ++i) {
          if (logits[i] >= floor) best.take(entry(logits[i], first + 32 * i));
        }
      });
  return block_best(best).token;
}

__device__ __forceinline__ float top_k_floor(const Row& row, float least, float peak, uint64_t* bins) {
  const auto one = [](float /*logit*/) { return 1U; };
  Cut cut = raised_by_peaks(row, {level_of(least), level_of(peak), static_cast<uint32_t>(row.settings.top_k)},
                            bins, one);
  while (!cut.is_settled()) cut = narrowed_by_tokens(row, cut, bins, one);
  return value_at(cut.low);
}

// In integers from each lane's sum on, so that the size of the cluster does not show.
__device__ __forceinline__ float mass_from(const Row& row, float floor, float peak) {
  constexpr float unit = 0x1p40F;
  __shared__ uint64_t of_block;
  uint64_t own = 0;
  for_tokens(
      row, [&](const Tile& tile) { return is_own_share() && tile.adjusted.peak >= floor; },
      [&](const LaneLogits& logits, int /*first*/) {
        float mass = 0;
#pragma unroll
        for (const float logit : logits) mass += logit >= floor ? chance_of(logit, peak) : 0;
        own += __float2ull_rn(mass * unit);
      });
  own = block_reduce(own, [](uint64_t sum) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(all_lanes, sum, distance);
    return sum;
  });
  if (threadIdx.x == 0) of_block = own;
  return static_cast<float>(cluster_total(of_block)) / unit;
}

__device__ __forceinline__ int draw(const Row& row, float peak, uint64_t* bins) {
  const sampling::Settings& settings = row.settings;
  const bool has_top_p = settings.top_p < 1;
  float floor = -FLT_MAX;
  if (settings.top_k != 0 || has_top_p) {
    float least = FLT_MAX;
    for_tiles(row, [&](const Tile& tile) { least = fminf(least, tile.least); });
    floor = -block_peak(-least);
  }
  if (settings.top_k != 0) floor = top_k_floor(row, floor, peak, bins);
  float total = 1;
  if (has_top_p) {
    total = settings.top_k != 0 ? mass_from(row, floor, peak) : row_mass(row, &Tile::adjusted, peak);
    // All tokens below this one have less than the share that goes.
    floor = fmaxf(floor, peak + logf((1 - settings.top_p) * total / row.vocabulary));
  }
  floor = fmaxf(floor, peak + logf(settings.min_p));

  constexpr float whole = 0x1p31F;
  const auto weight = [peak, unit = whole / total](float logit) {
    return __float2uint_rn(chance_of(logit, peak) * unit);
  };
  Cut cut{level_of(floor), level_of(has_top_p ? peak : floor), __float2uint_ru(settings.top_p * whole)};
  cut = raised_by_peaks(row, cut, bins, weight);
  // Only a winner within the range of top_p's cut makes it necessary to narrow that further.
  int token = 0;
  int level = INT32_MIN;
  do {
    if (!cut.is_settled()) cut = narrowed_by_tokens(row, cut, bins, weight);
    if (level >= cut.low) continue;
    token = draw_from(row, value_at(cut.low), peak);
    level = level_of((row.adjusted != nullptr ? row.adjusted : row.given)[token]);
  } while (level < cut.high);
  return token;
}

}  // namespace gatefuse::cuda::sample
