// Divides rows by the sum of their weights, and stores them.
#pragma once

#include "backends/cuda/attention/softmax.cuh"

namespace gatefuse::cuda::attention {

__device__ __forceinline__ float final_factor(const Problem& problem, int head, float2 summary) {
  float sum = summary.y;
  if (problem.sinks.data != nullptr) {
    const float sink = load(problem.sinks.data, problem.sinks.type, head);
    sum += power_of_two(fmaf(sink, static_cast<float>(M_LOG2E), -__fmul_rn(summary.x, problem.scale)));
  }
  return summary.y == 0 ? 0.0F : __fmul_rn(problem.out_scale, __frcp_rn(sum));
}

// Rounded weights can add up to a little over 1, which must not turn F16's largest values into infinity.
__device__ __forceinline__ float keep_finite(float value) {
  return fabsf(value) > half_max && fabsf(value) < half_max * 1.002F ? copysignf(half_max, value) : value;
}

__device__ __forceinline__ void store_finished(const Problem& problem, char* row, int column, float4 values) {
  if (problem.out.type == Type::f16)
    values = {keep_finite(values.x), keep_finite(values.y), keep_finite(values.z), keep_finite(values.w)};
  store_four({nullptr, {}, problem.out.type, problem.out.size, problem.out.aligned}, row, column, values);
}

__device__ __forceinline__ void store_piece(const Problem& problem, const Assignment& assignment, int row,
                                            int column, const Piece& piece) {
  store_finished(problem, assignment.in(problem.out, problem, row), column,
                 piece.values * final_factor(problem, assignment.head(problem, row), piece.summary));
}

// Lane j of each four ends with word j of all four, so that it holds eight neighbouring values.
__device__ __forceinline__ uint4 transpose_among_four(uint4 words) {
  const auto exchange = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = (threadIdx.x & distance) != 0;
    const uint32_t received = __shfl_xor_sync(all_lanes, upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  exchange(words.x, words.y, 1);
  exchange(words.z, words.w, 1);
  exchange(words.x, words.z, 2);
  exchange(words.y, words.w, 2);
  return words;
}

template <Type type, int count>
__device__ __forceinline__ void store_short_rows(const Problem& problem, const float (&values)[count],
                                                 char* const (&rows)[2], int size) {
#pragma unroll
  for (int i = 0; i < count / 8; ++i) {
    const float* first = values + i / 2 * 16 + i % 2 * 2;
    const uint4 words =
        transpose_among_four({pack<type>(first[0], first[1]), pack<type>(first[4], first[5]),
                              pack<type>(first[8], first[9]), pack<type>(first[12], first[13])});
    const int column = i / 2 * 32 + threadIdx.x % 4 * 8;
    if (rows[i % 2] == nullptr || column >= size) continue;
    char* target = rows[i % 2] + 2 * column;
    if (problem.out.aligned) {
      *reinterpret_cast<uint4*>(target) = words;
    } else {
      const uint32_t pairs[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (column + j < size) reinterpret_cast<uint16_t*>(target)[j] = pairs[j / 2] >> (j % 2 * 16);
      }
    }
  }
}

// Calls visit(address, low, high) for each pair of a lane's values that exists in rows of floats, whose size
// counts as whole runs of 8.
template <int count, class Visit>
__device__ __forceinline__ void for_float_pairs(float (&values)[count], char* const (&rows)[2], int size,
                                                Visit visit) {
#pragma unroll
  for (int i = 0; i < count / 2; ++i) {
    if (rows[i % 2] == nullptr || i / 2 * 8 >= size) continue;
    visit(reinterpret_cast<float*>(rows[i % 2]) + i / 2 * 8 + threadIdx.x % 4 * 2, values[2 * i],
          values[2 * i + 1], i % 2);
  }
}

template <int count>
__device__ __forceinline__ void store_float_rows(float (&values)[count], char* const (&rows)[2], int size) {
  for_float_pairs(values, rows, size, [](float* target, float low, float high, int) {
    *reinterpret_cast<float2*>(target) = {low, high};
  });
}

// A whole warp stores its 16 rows, of which `size` columns exist. Those that do not exist are null.
template <int count>
__device__ __forceinline__ void store_rows(const Problem& problem, float (&values)[count],
                                           const float (&factors)[2], char* const (&rows)[2], int size) {
  scale_rows(values, factors);
  if (problem.out.type == Type::f16) {
    float peak = 0;
#pragma unroll
    for (int i = 0; i < count; ++i) peak = fmaxf(peak, fabsf(values[i]));
    if (__any_sync(all_lanes, peak > half_max)) {
#pragma unroll
      for (int i = 0; i < count; ++i) values[i] = keep_finite(values[i]);
    }
    store_short_rows<Type::f16>(problem, values, rows, size);
  } else if (problem.out.type == Type::bf16) {
    store_short_rows<Type::bf16>(problem, values, rows, size);
  } else if (problem.out.aligned) {
    store_float_rows(values, rows, size);
  } else {
    for_float_pairs(values, rows, size, [&](float* target, float low, float high, int row) {
      if (target >= reinterpret_cast<float*>(rows[row]) + size) return;
      target[0] = low;
      target[1] = high;
    });
  }
}

}  // namespace gatefuse::cuda::attention
