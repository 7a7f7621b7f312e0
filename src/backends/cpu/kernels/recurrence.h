// The inner loops of the convolution and the delta rule. A lane has one column of the state.
#pragma once

#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/row_kernels.h"

namespace gatefuse::cpu::GATEFUSE_SET {

inline void add_products(const float* first, const float* second, int count, float* __restrict sums) {
  for (int i = 0; i < count; ++i) sums[i] += first[i] * second[i];
}

GATEFUSE_INLINE void normalize_head(float* head, int size, float eps, float divisor) {
  Floats squares{};
  for (int i = 0; i < size; i += lanes) squares += load<Floats>(head + i) * load<Floats>(head + i);
  float sum = eps;
  for (int lane = 0; lane < lanes; ++lane) sum += squares[lane];
  const float factor = 1 / __builtin_sqrtf(sum * divisor);
  for (int i = 0; i < size; ++i) head[i] *= factor;
}

// These columns stay in the first cache between the two passes.
template <int vectors>
GATEFUSE_INLINE void advance_columns(const DeltaStep step, int first) {
  const auto cell = [&](int row, int vector) GATEFUSE_LAMBDA {
    return step.state + row * step.stride + (first + vector * lanes) * sizeof(float);
  };
  Floats recalled[vectors] = {};
  for (int row = 0; row < step.key_size; ++row) {
#pragma GCC unroll 4
    for (int i = 0; i < vectors; ++i)
      recalled[i] = multiply_add(load<Floats>(cell(row, i)), broadcast(step.k[row]), recalled[i]);
  }
  float* values = step.values + first;
  Floats corrections[vectors];
  Floats results[vectors] = {};
#pragma GCC unroll 4
  for (int i = 0; i < vectors; ++i)
    corrections[i] = step.strength * (load<Floats>(values + i * lanes) - step.kept * recalled[i]);
  for (int row = 0; row < step.key_size; ++row) {
    const Floats key = broadcast(step.k[row]);
    const Floats query = broadcast(step.q[row]);
#pragma GCC unroll 4
    for (int i = 0; i < vectors; ++i) {
      const Floats state = multiply_add(key, corrections[i], step.kept * load<Floats>(cell(row, i)));
      save(state, cell(row, i));
      results[i] = multiply_add(state, query, results[i]);
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < vectors; ++i) save(results[i], values + i * lanes);
}

inline void advance_state(const DeltaStep& step) {
  normalize_head(step.k, step.key_size, step.eps, 1);
  normalize_head(step.q, step.key_size, step.eps, static_cast<float>(step.key_size));
  int first = 0;
  for (; first + 4 * lanes <= step.value_size; first += 4 * lanes) advance_columns<4>(step, first);
  for (; first < step.value_size; first += lanes) advance_columns<1>(step, first);
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
