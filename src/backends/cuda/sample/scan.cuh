// The first kernel's work, which spreads over the whole GPU: a warp adjusts one tile and sums it up.
#pragma once

#include "backends/cuda/sample/row.cuh"

namespace gatefuse::cuda::sample {

__device__ __forceinline__ Summary summarize(const LaneLogits& logits, bool with_mass) {
  float peak = -INFINITY;
#pragma unroll
  for (const float logit : logits) peak = fmaxf(peak, fminf(logit, INFINITY));  // fminf drops NaN
  peak = value_at(__reduce_max_sync(all_lanes, level_of(peak)));
  if (!with_mass) return {peak, 0};
  float mass = 0;
#pragma unroll
  for (const float logit : logits) mass += chance_of(logit, fmaxf(peak, -FLT_MAX));
  return {peak, warp_sum(mass)};
}

__device__ __forceinline__ void adjust(const Row& row, const sampling::Penalties& penalties, int first,
                                       LaneLogits& logits) {
  float bias[lane_tokens] = {};
  int32_t counts[lane_tokens] = {};
  const int lane = threadIdx.x % 32;
  const int word = first / 32 + lane % lane_tokens;
  const uint32_t allowed = row.mask != nullptr && 32 * word < row.vocabulary ? row.mask[word] : all_lanes;
  if (row.bias != nullptr) row.read(row.bias, first, 0.0F, bias);
  if (row.counts != nullptr) row.read<int32_t>(row.counts, first, 0, counts);
#pragma unroll 1
  for (int index = row.first_draft; row.counts != nullptr && index <= row.last_draft; ++index) {
    const int draft = row.drafts[index];
#pragma unroll
    for (int i = 0; i < lane_tokens; ++i) {
      if (draft == first + 32 * i) counts[i] = sampling::with_another_draw(counts[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < lane_tokens; ++i) {
    logits[i] = sampling::penalized(logits[i] + bias[i], counts[i], penalties);
    if ((__shfl_sync(all_lanes, allowed, i) >> lane & 1U) == 0) logits[i] = -INFINITY;
  }
}

__device__ __forceinline__ float least_finite(const LaneLogits& logits) {
  float least = FLT_MAX;
#pragma unroll
  for (const float logit : logits) least = logit > -INFINITY ? fminf(least, logit) : least;
  return value_at(__reduce_min_sync(all_lanes, level_of(least)));
}

__device__ __forceinline__ void draw_from_tile(const Row& row, const LaneLogits& logits, int first,
                                               Tile& tile) {
  const float peak = fmaxf(tile.adjusted.peak, -FLT_MAX);
  int token = first;
  float best = -INFINITY;
  float logit = logits[0];
  const auto race = [&](auto score_of) {
#pragma unroll
    for (int i = 0; i < lane_tokens; ++i) {
      if (const float score = score_of(i); score > best) {
        best = score;
        token = first + 32 * i;
        logit = logits[i];
      }
    }
  };
  if (row.settings.temperature == 0) {
    race([&](int i) { return logits[i]; });
  } else {
    const float inverse_temperature = 1 / row.settings.temperature;
    race([&](int i) { return row.score(logits[i] - peak, inverse_temperature, first + 32 * i); });
  }
  tile.winner = warp_best({level_of(best), token}).token;
  tile.winner_logit = __shfl_sync(all_lanes, logit, tile.winner % 32);
}

__device__ __forceinline__ void scan_tile(const Row& row, const sampling::Penalties& penalties, bool reports,
                                          int index) {
  const int first = index * tile_tokens + threadIdx.x % 32;
  const bool has_top_p = row.settings.top_p < 1;
  LaneLogits logits;
  row.read(row.given, first, -INFINITY, logits);
  Tile tile{};
  if (row.adjusted == nullptr) {
    tile.given = tile.adjusted = summarize(logits, reports || has_top_p);
  } else {
    tile.given = summarize(logits, reports);
    adjust(row, penalties, first, logits);
    tile.adjusted = summarize(logits, has_top_p);
    if (row.settings.temperature != 0) {
#pragma unroll
      for (int i = 0; i < lane_tokens; ++i) row.adjusted[first + 32 * i] = logits[i];
    }
  }
  if (has_top_p || row.settings.top_k != 0) tile.least = least_finite(logits);
  draw_from_tile(row, logits, first, tile);
  if (threadIdx.x % 32 == 0) row.tiles[index] = tile;
}

}  // namespace gatefuse::cuda::sample
