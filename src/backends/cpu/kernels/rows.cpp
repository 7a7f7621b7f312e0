// Kernels that stream through rows of any float types. They take a run of several vectors at a time, which
// makes the tests for an argument's presence and type cheap.
#include "backends/cpu/kernels/activations.h"
#include "backends/cpu/kernels/stored.h"

namespace gatefuse::cpu::GATEFUSE_SET {

void prepare_heads(const HeadRows& rows);

namespace {

constexpr int run_vectors = 4;
constexpr int run_values = run_vectors * lanes;

struct Run {
  Floats vectors[run_vectors];
};

template <class Function, class... Runs>
GATEFUSE_INLINE Run map(const Function& function, const Runs&... runs) {
  return {{function(runs.vectors[0]...), function(runs.vectors[1]...), function(runs.vectors[2]...),
           function(runs.vectors[3]...)}};
}

GATEFUSE_INLINE Run operator+(const Run& first, const Run& second) {
  return map([](Floats a, Floats b) { return a + b; }, first, second);
}

GATEFUSE_INLINE Run operator*(const Run& first, const Run& second) {
  return map([](Floats a, Floats b) { return a * b; }, first, second);
}

GATEFUSE_INLINE Run operator*(const Run& run, float factor) {
  return map([factor](Floats values) { return values * factor; }, run);
}

GATEFUSE_INLINE Run multiply_add_runs(const Run& first, const Run& second, const Run& addend) {
  return map([](Floats a, Floats b, Floats c) { return multiply_add(a, b, c); }, first, second, addend);
}

GATEFUSE_INLINE Run read_whole(const Row& row, int64_t first) {
  Run run;
  with_stored(row.type, [&](auto stored) GATEFUSE_LAMBDA {
#pragma GCC unroll 4
    for (int i = 0; i < run_vectors; ++i) run.vectors[i] = stored.read(row.data, first + i * lanes);
  });
  return run;
}

GATEFUSE_INLINE void write_whole(const Run& run, const Row& row, int64_t first) {
  with_stored(row.type, [&, data = row.data](auto stored) GATEFUSE_LAMBDA {
#pragma GCC unroll 4
    for (int i = 0; i < run_vectors; ++i) stored.write(run.vectors[i], data, first + i * lanes);
  });
}

__attribute__((noinline)) Run read_part(Row row, int64_t first, int count) {
  alignas(Floats) std::byte padded[sizeof(Run)] = {};
  memcpy(padded, row.data + first * value_bytes(row), count * value_bytes(row));
  return read_whole({padded, row.type}, 0);
}

__attribute__((noinline)) void write_part(Run run, Row row, int64_t first, int count) {
  alignas(Floats) std::byte padded[sizeof(Run)];
  write_whole(run, {padded, row.type}, 0);
  memcpy(row.data + first * value_bytes(row), padded, count * value_bytes(row));
}

// Values past `count` read as zero.
GATEFUSE_INLINE Run read(const Row& row, int64_t first, int count) {
  return count == run_values ? read_whole(row, first) : read_part(row, first, count);
}

GATEFUSE_INLINE void write(const Run& run, const Row& row, int64_t first, int count) {
  count == run_values ? write_whole(run, row, first) : write_part(run, row, first, count);
}

// Asks for the run that lies `ahead` bytes after the one at `first`.
GATEFUSE_INLINE void prefetch(const Row& row, int64_t first, int64_t ahead) {
  if (row.type == Type::f32) {
    prefetch_bytes(row.data, ahead + 4 * first, 4 * run_values);
  } else {
    prefetch_bytes(row.data, ahead + 2 * first, 2 * run_values);
  }
}

// The updated x waits for its norm on the stack. What lies beyond this is computed twice.
constexpr int64_t kept_values = 8192;

// Memory stays busy through both passes: the first asks for out and the next y, the second for the next x.
Floats update(const NormRows& arguments, int64_t begin, bool writes, Run* __restrict kept) {
  const NormRows rows = arguments;
  Run squares{};
  for_steps<run_values>(
      begin, lesser(begin + kept_values, rows.columns), [&](int64_t first, int count) GATEFUSE_LAMBDA {
        Run x = read(rows.x, first, count);
        if (rows.y.data != nullptr) {
          prefetch(rows.y, first, rows.y.next);
          Run y = read(rows.y, first, count);
          if (rows.bias.data != nullptr) y = y + read(rows.bias, first, count);
          x = rows.multiplier.data != nullptr ? multiply_add_runs(y, read(rows.multiplier, first, count), x)
                                              : x + y * rows.y_scale;
          if (writes) write(x, rows.x, first, count);
        }
        if (rows.out.data == nullptr) return prefetch(rows.x, first, rows.x.next);
        prefetch(rows.out, first, 0);
        squares = multiply_add_runs(x, x, squares);
        *kept++ = x;
      });
  return (squares.vectors[0] + squares.vectors[1]) + (squares.vectors[2] + squares.vectors[3]);
}

void normalize(const NormRows& arguments, int64_t begin, float inverse, const Run* __restrict kept) {
  const NormRows rows = arguments;
  for_steps<run_values>(
      begin, lesser(begin + kept_values, rows.columns), [&](int64_t first, int count) GATEFUSE_LAMBDA {
        prefetch(rows.x, first, rows.x.next);
        Run out = *kept++ * inverse;
        if (rows.weight.data != nullptr) out = out * read(rows.weight, first, count);
        if (rows.scale.data != nullptr)
          out = out * map([](Floats scale) { return scale + 1.0F; }, read(rows.scale, first, count));
        if (rows.shift.data != nullptr) out = out + read(rows.shift, first, count);
        write(out * rows.out_scale, rows.out, first, count);
      });
}

void residual_norm(const NormRows& rows) {
  Run kept[kept_values / run_values];
  const bool normalizes = rows.out.data != nullptr;
  Floats squares{};
  for (int64_t begin = kept_values; begin < rows.columns; begin += kept_values) {
    squares += update(rows, begin, !normalizes, kept);
  }
  squares += update(rows, 0, true, kept);
  if (!normalizes) return;
  const float inverse = inverse_rms(squares, rows.columns, rows.eps);
  for (int64_t begin = 0; begin < rows.columns; begin += kept_values) {
    if (begin != 0) update(rows, begin, true, kept);
    normalize(rows, begin, inverse, kept);
  }
}

// How far ahead a single pass prefetches, in values.
constexpr int64_t lead_values = 512;

// Near the end of a row, that leads into the next token's.
GATEFUSE_INLINE void prefetch_ahead(const Row& row, int64_t first, int64_t columns) {
  const int64_t ahead = first + lesser(lead_values, columns);
  ahead < columns ? prefetch(row, ahead, 0) : prefetch(row, ahead - columns, row.next);
}

template <ActivationKind kind>
void activate_as(const Activation& activation, const GatedRows& arguments) {
  const GatedRows rows = arguments;
  for_steps<run_values>(0, rows.columns, [&](int64_t first, int count) GATEFUSE_LAMBDA {
    prefetch_ahead(rows.gate, first, rows.columns);
    prefetch_ahead(rows.up, first, rows.columns);
    prefetch_ahead(rows.out, first, rows.columns);
    Run gate = read(rows.gate, first, count);
    Run up = read(rows.up, first, count);
    if (rows.gate_bias.data != nullptr) gate = gate + read(rows.gate_bias, first, count);
    if (rows.up_bias.data != nullptr) up = up + read(rows.up_bias, first, count);
    // Copies, whose addresses no call has seen, can stay in registers.
    Floats gates[] = {gate.vectors[0], gate.vectors[1], gate.vectors[2], gate.vectors[3]};
    Floats ups[] = {up.vectors[0], up.vectors[1], up.vectors[2], up.vectors[3]};
    apply_gates(kind, activation, gates, ups);
    write(Run{{gates[0], gates[1], gates[2], gates[3]}} * rows.out_scale, rows.out, first, count);
  });
}

void activate(const Activation& activation, const GatedRows& rows) {
  switch (activation.kind) {
    case ActivationKind::swiglu:
      return activate_as<ActivationKind::swiglu>(activation, rows);
    case ActivationKind::situ:
      return activate_as<ActivationKind::situ>(activation, rows);
    case ActivationKind::swiglu_clamped:
      return activate_as<ActivationKind::swiglu_clamped>(activation, rows);
    case ActivationKind::geglu:
      return activate_as<ActivationKind::geglu>(activation, rows);
  }
}

void copy(Row from, Row to, int64_t columns) {
  if (from.type == to.type) {
    memcpy(to.data, from.data, columns * value_bytes(to));
    return;
  }
  for_steps<run_values>(0, columns, [&](int64_t first, int count) GATEFUSE_LAMBDA {
    prefetch_ahead(from, first, columns);
    write(read(from, first, count), to, first, count);
  });
}

}  // namespace

extern const RowKernels row_kernels{residual_norm, prepare_heads, activate, copy};

}  // namespace gatefuse::cpu::GATEFUSE_SET
