// What both kernels know of a row of logits, and what the first tells the second about each of its tiles.
#pragma once

#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/view.h"
#include "ops/sample.h"
#include "ops/sample_rules.h"

namespace gatefuse::cuda::sample {

using sampling::level_of;
using sampling::value_at;

// A warp holds one tile, and lane l its tokens l, l + 32 and so on.
inline constexpr int lane_tokens = 8;
inline constexpr int tile_tokens = 32 * lane_tokens;

using LaneLogits = float[lane_tokens];

struct alignas(8) Summary {
  float peak;  // NaN counts as infinity
  float mass;  // the sum of e^(logit - peak), where the call needs it
};

struct alignas(32) Tile {
  Summary given;
  Summary adjusted;
  float least;  // of the finite adjusted logits, for top_k and top_p
  // The token that a draw from this tile alone gives, with no cut.
  float winner_logit;
  int winner;
};

// e^(logit - peak). Without subnormal results it takes half the instructions of __expf.
__device__ __forceinline__ float chance_of(float logit, float peak) {
  float chance;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(chance) : "f"((logit - peak) * 1.44269504F));
  return chance;
}

struct Table {
  View entries;
  const int32_t* rows;
  int count;

  template <class Value>
  __device__ __forceinline__ Value* of(int row) const {
    const int index = rows != nullptr ? rows[row] : -1;
    return index >= 0 && index < count ? reinterpret_cast<Value*>(entries.row(index)) : nullptr;
  }
};

struct Arguments {
  View logits, penalties, top_tokens, top_log_probabilities;
  sampling::SettingArrays settings;
  Table bias, mask, counts;
  int32_t* tokens;
  float* log_probabilities;
  Tile* tiles;
  float* adjusted;  // whole tiles, of the rows that have a table and a temperature
  int row_tiles;
  int warp_tiles;  // in the first kernel
  int row_blocks;
};

struct Row {
  int vocabulary;
  int tile_count;
  const float* given;
  const float* bias;
  const uint32_t* mask;
  int32_t* counts;
  float* adjusted;  // null without tables
  Tile* tiles;
  sampling::Settings settings;
  const int32_t* drafts;  // null if the draw is counted
  int first_draft;
  int last_draft;

  __device__ __forceinline__ Row(const Arguments& arguments, int row)
      : vocabulary(arguments.logits.columns),
        tile_count(arguments.row_tiles),
        given(reinterpret_cast<const float*>(arguments.logits.row(row))),
        bias(arguments.bias.of<float>(row)),
        mask(arguments.mask.of<uint32_t>(row)),
        counts(arguments.counts.of<int32_t>(row)),
        adjusted(bias != nullptr || mask != nullptr || counts != nullptr
                     ? arguments.adjusted + int64_t{row} * tile_count * tile_tokens
                     : nullptr),
        tiles(arguments.tiles + int64_t{row} * tile_count),
        settings(sampling::settings_of(arguments.settings, row, vocabulary)),
        drafts(arguments.settings.drafts),
        first_draft(static_cast<int>(arguments.settings.first_draft(row))),
        last_draft(row) {}

  // A lane's values of the tile in which it has the token `first`.
  template <class Value>
  __device__ __forceinline__ void read(const Value* values, int first, Value past_the_end,
                                       Value (&own)[lane_tokens]) const {
    if (first + 32 * (lane_tokens - 1) < vocabulary) {
#pragma unroll
      for (int i = 0; i < lane_tokens; ++i) own[i] = values[first + 32 * i];
      return;
    }
#pragma unroll
    for (int i = 0; i < lane_tokens; ++i)
      own[i] = first + 32 * i < vocabulary ? values[first + 32 * i] : past_the_end;
  }

  // For a logit's distance from any peak that the rivals share.
  __device__ __forceinline__ float score(float distance, float inverse_temperature, int token) const {
    const float u = sampling::uniform_of(sampling::noise_bits<uint32_t>(settings.key, token));
    // The hardware's logarithm is too coarse near 1.
    const float series = u * fmaf(u, fmaf(u, fmaf(u, 0.25F, 1.0F / 3), 0.5F), 1);
    return fmaf(distance, inverse_temperature, -__logf(u < 0x1p-5F ? series : -__logf(1 - u)));
  }
};

// The higher level wins, and of equals the lower token.
struct Entry {
  int level = INT32_MIN;
  int token = INT32_MAX;

  __device__ __forceinline__ void take(const Entry& other) {
    if (other.level > level || (other.level == level && other.token < token)) *this = other;
  }
};

__device__ __forceinline__ Entry warp_best(const Entry& own) {
  const int level = __reduce_max_sync(all_lanes, own.level);
  return {level, __reduce_min_sync(all_lanes, own.level == level ? own.token : INT32_MAX)};
}

}  // namespace gatefuse::cuda::sample
