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

// Some neighbouring columns of all rows of a state.
struct Strip {
  std::byte* first;
  int64_t stride;

  GATEFUSE_INLINE std::byte* cell(int row, int vector) const {
    return first + row * stride + vector * sizeof(Floats);
  }
};

// Each pass takes one token into the strip, and reads it with the next token's key. Between the first token
// and the last, the strip lies in `spare`, where it stays in the first cache.
template <int vectors>
GATEFUSE_INLINE void advance_columns(const DeltaSteps steps, int first, Floats* spare) {
  const Strip own{steps.state + first * sizeof(float), steps.stride};
  const Strip packed{reinterpret_cast<std::byte*>(spare), vectors * sizeof(Floats)};
  Floats recalled[vectors] = {};
  for (int row = 0; row < steps.key_size; ++row) {
#pragma GCC unroll 4
    for (int i = 0; i < vectors; ++i)
      recalled[i] = multiply_add(load<Floats>(own.cell(row, i)), broadcast(steps.k[row]), recalled[i]);
  }
  for (int token = 0; token < steps.tokens; ++token) {
    const bool is_last = token + 1 == steps.tokens;
    const Strip from = token == 0 ? own : packed;
    const Strip to = is_last ? own : packed;
    const float* q = steps.q + token * steps.key_size;
    const float* k = steps.k + token * steps.key_size;
    const float* next_k = is_last ? k : k + steps.key_size;
    float* values = steps.values + token * steps.value_size + first;
    const float kept = steps.kept[token];
    Floats corrections[vectors];
    Floats results[vectors] = {};
#pragma GCC unroll 4
    for (int i = 0; i < vectors; ++i) {
      corrections[i] = steps.strength[token] * (load<Floats>(values + i * lanes) - kept * recalled[i]);
      recalled[i] = Floats{};
    }
#pragma GCC unroll 2
    for (int row = 0; row < steps.key_size; ++row) {
      const Floats key = broadcast(k[row]);
      const Floats query = broadcast(q[row]);
      const Floats next_key = broadcast(next_k[row]);
#pragma GCC unroll 4
      for (int i = 0; i < vectors; ++i) {
        const Floats state = multiply_add(key, corrections[i], kept * load<Floats>(from.cell(row, i)));
        save(state, to.cell(row, i));
        results[i] = multiply_add(state, query, results[i]);
        recalled[i] = multiply_add(state, next_key, recalled[i]);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < vectors; ++i) save(results[i], values + i * lanes);
  }
}

inline void advance_state(const DeltaSteps& steps) {
  const int size = steps.key_size;
  for (int token = 0; token < steps.tokens; ++token) {
    normalize_head(steps.k + token * size, size, steps.eps, 1);
    normalize_head(steps.q + token * size, size, steps.eps, static_cast<float>(size));
  }
  Floats spare[2 * DeltaSteps::largest_size];
  int first = 0;
  // One token waits for memory, which longer pieces of rows suit better. It needs no spare strip.
  for (; steps.tokens == 1 && first + 4 * lanes <= steps.value_size; first += 4 * lanes)
    advance_columns<4>(steps, first, nullptr);
  for (; first + 2 * lanes <= steps.value_size; first += 2 * lanes) advance_columns<2>(steps, first, spare);
  for (; first < steps.value_size; first += lanes) advance_columns<1>(steps, first, spare);
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
