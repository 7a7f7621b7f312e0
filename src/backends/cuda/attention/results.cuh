// Where a warp's 16 rows go: to the output, or to the partial results. A warp has the columns from
// `first_column` on.
#pragma once

#include "backends/cuda/attention/output.cuh"

namespace gatefuse::cuda::attention {

template <int count>
__device__ __forceinline__ void finish_rows(const Problem& problem, const Assignment& assignment, int row,
                                            const float2 (&summaries)[2], float (&sums)[count],
                                            int first_column = 0) {
  float factors[2];
  char* rows[2];
  const int offset = first_column * (problem.out.type == Type::f32 ? 4 : 2);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    factors[i] = final_factor(problem, assignment.head(problem, row + 8 * i), summaries[i]);
    rows[i] =
        row + 8 * i < assignment.rows ? assignment.in(problem.out, problem, row + 8 * i) + offset : nullptr;
  }
  store_rows(problem, sums, factors, rows, problem.out.size - first_column);
}

// A lane's two rows among the partial results. With fixed splits, a block that has several granules keeps
// their total here, and joins them just as the merge would have.
struct PartialRows {
  const Pass& pass;
  const Assignment& assignment;
  int row;
  int first_column = 0;
  float2 totals[2];
  bool holds_total = false;

  // At the end of a granule that is not the last.
  template <int count>
  __device__ __forceinline__ void set_aside(RunningSoftmax& softmax, float (&sums)[count]) {
    gather(softmax, sums);
    store(sums);
    holds_total = true;
    softmax = {};
    clear(sums);
  }

  template <int count>
  __device__ __forceinline__ void finish(const RunningSoftmax& softmax, float (&sums)[count]) {
    gather(softmax, sums);
    if (assignment.item.splits == 1)
      return finish_rows(pass.problem, assignment, row, totals, sums, first_column);
    store(sums);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (threadIdx.x % 4 == 0 && first_column == 0) pass.summaries[place(i)] = totals[i];
    }
  }

  __device__ __forceinline__ int64_t place(int i) const {
    return assignment.partial_row(pass, assignment.item.split, row) + 8 * i;
  }
  __device__ __forceinline__ char* values(int i) const {
    float* first = pass.partials + place(i) * pass.problem.partial_size + first_column;
    return row + 8 * i < assignment.rows ? reinterpret_cast<char*>(first) : nullptr;
  }
  __device__ __forceinline__ int columns() const { return pass.problem.partial_size - first_column; }

  template <int count>
  __device__ __forceinline__ void store(float (&sums)[count]) const {
    store_float_rows(sums, {values(0), values(1)}, columns());
  }

  // Leaves the result for all keys so far in `sums` and `totals`.
  template <int count>
  __device__ __forceinline__ void gather(const RunningSoftmax& softmax, float (&sums)[count]) {
    const float2 parts[2] = {softmax.summary(0), softmax.summary(1)};
    if (!holds_total) {
      totals[0] = parts[0];
      totals[1] = parts[1];
      return;
    }
    const float scale = pass.problem.scale;
    const Join joins[2] = {{totals[0], parts[0], scale}, {totals[1], parts[1], scale}};
    for_float_pairs(sums, {values(0), values(1)}, columns(),
                    [&](const float* stored, float& low, float& high, int i) {
                      const float2 total = *reinterpret_cast<const float2*>(stored);
                      low = joins[i](total.x, low);
                      high = joins[i](total.y, high);
                    });
  }
};

}  // namespace gatefuse::cuda::attention
