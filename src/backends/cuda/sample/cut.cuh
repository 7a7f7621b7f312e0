// Finds the highest logit such that the tokens from there up have a needed weight. top_k weighs each token as
// 1, and top_p by its probability. The weights are integers, so the order of atomic additions does not
// matter.
#pragma once

#include "backends/cuda/sample/block.cuh"

namespace gatefuse::cuda::sample {

struct Cut {
  int low;  // the levels that the cut lies between
  int high;
  uint32_t missing;  // of the needed weight, without the levels above `high`

  __device__ __forceinline__ bool is_settled() const { return low >= high; }
};

inline constexpr int bin_bits = 11;

// Keeps one of 2048 parts of the range. If the weight falls short, all tokens stay. `visit` takes a function
// of a logit, and calls it for at least those in the range, or for this block's share if the work is
// `spread`.
template <bool spread, class Weight, class Visit>
__device__ __forceinline__ Cut narrowed(const Cut& cut, uint64_t* bins, Weight weight, Visit visit) {
  static_assert(1 << bin_bits == 2 * block_threads);
  __shared__ Cut result;
  const uint32_t span = static_cast<uint32_t>(cut.high) - cut.low;
  const int shift = max(0, 32 - bin_bits - __clz(span));
  bins[threadIdx.x] = 0;  // two of them
  __syncthreads();
  if (threadIdx.x == 0) result = {cut.low, cut.low, 0};
  visit([&, low = value_at(cut.low), high = value_at(cut.high)](float logit) {
    if (logit < low || logit > high) return;
    const uint32_t depth = static_cast<uint32_t>(cut.high) - level_of(logit);
    atomicAdd(reinterpret_cast<uint32_t*>(bins) + (depth >> shift), weight(logit));
  });
  if (!spread) __syncthreads();
  const auto own = bit_cast<uint2>(spread ? cluster_total(bins[threadIdx.x]) : bins[threadIdx.x]);
  uint32_t above = sum_of_earlier_threads(own.x + own.y);
  if (above < cut.missing && above + own.x + own.y >= cut.missing) {
    const bool second = above + own.x < cut.missing;
    above += second ? own.x : 0;
    const uint32_t depth = (2 * threadIdx.x + second) << shift;
    const int low = cut.high - min(depth + ((1U << shift) - 1), span);
    const bool needs_all = above + (second ? own.y : own.x) == cut.missing;
    result = {low, needs_all ? low : static_cast<int>(cut.high - depth), cut.missing - above};
  }
  __syncthreads();
  return result;
}

// The tiles' peaks are some of the tokens, so their cut is a floor for that of all. Few tiles reach it.
template <class Weight>
__device__ __forceinline__ Cut raised_by_peaks(const Row& row, const Cut& cut, uint64_t* bins,
                                               Weight weight) {
  Cut of_peaks = cut;
#pragma unroll 1
  for (int round = 0; round < 2 && !of_peaks.is_settled(); ++round) {
    of_peaks = narrowed<false>(of_peaks, bins, weight, [&](auto add) {
      for_tiles(row, [&](const Tile& tile) { add(tile.adjusted.peak); });
    });
  }
  return {of_peaks.low, cut.high, cut.missing};
}

template <class Weight>
__device__ __forceinline__ Cut narrowed_by_tokens(const Row& row, const Cut& cut, uint64_t* bins,
                                                  Weight weight) {
  const float low = value_at(cut.low);
  const float high = value_at(cut.high);
  return narrowed<true>(cut, bins, weight, [&](auto add) {
    for_tokens(
        row,
        [&](const Tile& tile) { return is_own_share() && tile.adjusted.peak >= low && tile.least <= high; },
        [&](const LaneLogits& logits, int /*first*/) {
#pragma unroll
          for (const float logit : logits) add(logit);
        });
  });
}

}  // namespace gatefuse::cuda::sample
