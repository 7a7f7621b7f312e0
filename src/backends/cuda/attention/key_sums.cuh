// The running softmax where 16 keys, and then the values' columns, are the wide operand of the matrix
// instruction. Lane (g, j) = (lane / 4, lane % 4) has the scores of keys g and g + 8 for rows 2j and 2j + 1.
#pragma once

#include "backends/cuda/attention/softmax.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace gatefuse::cuda::attention {

template <int columns>
class KeySums {
 public:
  // Turns scores into weights, and brings the sums to their new peak.
  __device__ __forceinline__ void weigh(float (&scores)[4], float scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float peak = fmaxf(fmaxf(scores[row], scores[row + 2]), summaries_[row].x);
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, distance));
      const float factor = power_of_two((summaries_[row].x - peak) * scale);
      scores[row] = power_of_two((scores[row] - peak) * scale);
      scores[row + 2] = power_of_two((scores[row + 2] - peak) * scale);
      summaries_[row] = {peak, fmaf(summaries_[row].y, factor, scores[row] + scores[row + 2])};
#pragma unroll
      for (int i = 0; i < columns / 8; ++i) sums_[i / 2][i % 2 * 2 + row] *= factor;
    }
  }

  // `word(n, i)` has the lane's ith pair of columns of the nth among values 2j, 2j + 1, 2j + 8 and 2j + 9.
  template <class Word>
  __device__ __forceinline__ void add_values(const float (&weights)[4], Word word) {
    const uint32_t low = transpose_matrix(pack_halves(weights[0], weights[1]));
    const uint32_t high = transpose_matrix(pack_halves(weights[2], weights[3]));
#pragma unroll
    for (int i = 0; i < columns / 16; ++i) {
      const uint32_t left[4] = {
          __byte_perm(word(0, i), word(1, i), 0x5410), __byte_perm(word(0, i), word(1, i), 0x7632),
          __byte_perm(word(2, i), word(3, i), 0x5410), __byte_perm(word(2, i), word(3, i), 0x7632)};
      multiply_f16(sums_[i], left, low, high);
    }
  }

  // Four neighbouring columns of one of the lane's rows.
  __device__ __forceinline__ float4 quad(int row, int index) const {
    const float* first = sums_[2 * index];
    const float* second = sums_[2 * index + 1];
    return {first[row], first[2 + row], second[row], second[2 + row]};
  }

  // The peak score and the whole warp's sum of weights.
  __device__ __forceinline__ float2 summary(int row) const {
    float sum = summaries_[row].y;
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) sum += __shfl_xor_sync(all_lanes, sum, distance);
    return {summaries_[row].x, sum};
  }

 private:
  float2 summaries_[2] = {{no_peak, 0}, {no_peak, 0}};  // the peak score and the lane's sum of weights
  float sums_[columns / 16][4] = {};                    // [pair of columns][column in the pair and row]
};

}  // namespace gatefuse::cuda::attention
