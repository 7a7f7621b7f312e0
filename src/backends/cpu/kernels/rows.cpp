// Kernels that stream through rows of any float types. They take a run of several vectors at a time, which
// makes the tests for an argument's presence and type cheap.
#include "backends/cpu/kernels/activations.h"
#include "backends/cpu/kernels/recurrence.h"
#include "backends/cpu/kernels/stored.h"
#include "formats/q8_0.h"

namespace gatefuse::cpu::GATEFUSE_SET {

void prepare_heads(const HeadRows& rows);
void hadamard(const HadamardRows& rows);
void multiply_transposed(TransposedPanel& panel, int slot_count, int rows, int columns);
extern const SampleKernels sample_kernels;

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

GATEFUSE_INLINE void write_output(const Run& run, const Row& row, int64_t first, int count) {
  if (!row.bypasses_cache || count != run_values) return write(run, row, first, count);
  with_stored(row.type, [&, data = row.data](auto stored) GATEFUSE_LAMBDA {
    alignas(Floats) std::byte bytes[run_values * stored.bytes];
#pragma GCC unroll 4
    for (int i = 0; i < run_vectors; ++i) stored.write(run.vectors[i], bytes, i * lanes);
    copy_past_cache<sizeof(bytes)>(bytes, data + first * stored.bytes);
  });
}

// Asks for the run that lies `ahead` bytes after the one at `first`.
GATEFUSE_INLINE void prefetch(const Row& row, int64_t first, int64_t ahead) {
  if (row.type == Type::f32) {
    prefetch_bytes(row.data, ahead + 4 * first, 4 * run_values);
  } else {
    prefetch_bytes(row.data, ahead + 2 * first, 2 * run_values);
  }
}

// Of those that are present.
template <class... Each>
GATEFUSE_INLINE bool have_type(Type type, const Each&... rows) {
  return ((rows.data == nullptr || rows.type == type) && ...);
}

// The updated x waits for its norm on the stack. What lies beyond this is computed twice.
constexpr int64_t kept_values = 8192;

// With a `known` type for the activations and F32 tables, the compiler drops every test of a type.
template <Type... known>
GATEFUSE_INLINE NormRows with_types(NormRows rows) {
  ((rows.x.type = rows.y.type = rows.out.type = known), ...);
  if (sizeof...(known) != 0)
    rows.bias.type = rows.multiplier.type = rows.weight.type = rows.scale.type = rows.shift.type = Type::f32;
  return rows;
}

// Memory stays busy through both passes: the first asks for out and the next y, the second for the next x.
template <Type... known>
Floats update(const NormRows& arguments, int64_t begin, bool writes, Run* __restrict kept) {
  const NormRows rows = with_types<known...>(arguments);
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
        if (!rows.out.bypasses_cache) prefetch(rows.out, first, 0);
        squares = multiply_add_runs(x, x, squares);
        *kept++ = x;
      });
  return (squares.vectors[0] + squares.vectors[1]) + (squares.vectors[2] + squares.vectors[3]);
}

template <Type... known>
void normalize(const NormRows& arguments, int64_t begin, float inverse, const Run* __restrict kept) {
  const NormRows rows = with_types<known...>(arguments);
  for_steps<run_values>(
      begin, lesser(begin + kept_values, rows.columns), [&](int64_t first, int count) GATEFUSE_LAMBDA {
        prefetch(rows.x, first, rows.x.next);
        Run out = *kept++ * inverse;
        if (rows.weight.data != nullptr) out = out * read(rows.weight, first, count);
        if (rows.scale.data != nullptr)
          out = out * map([](Floats scale) { return scale + 1.0F; }, read(rows.scale, first, count));
        if (rows.shift.data != nullptr) out = out + read(rows.shift, first, count);
        write_output(out * rows.out_scale, rows.out, first, count);
      });
}

template <Type... known>
void residual_norm_as(const NormRows& rows, Run* kept) {
  const bool normalizes = rows.out.data != nullptr;
  Floats squares{};
  for (int64_t begin = kept_values; begin < rows.columns; begin += kept_values) {
    squares += update<known...>(rows, begin, !normalizes, kept);
  }
  squares += update<known...>(rows, 0, true, kept);
  if (!normalizes) return;
  const float inverse = inverse_rms(squares, rows.columns, rows.eps);
  for (int64_t begin = 0; begin < rows.columns; begin += kept_values) {
    if (begin != 0) update<known...>(rows, begin, true, kept);
    normalize<known...>(rows, begin, inverse, kept);
  }
  finish_output(rows.out);
}

// The updated x less its mean, with zeros past the end.
Floats center(const NormRows& rows, int64_t begin, float mean, Run* kept) {
  Run squares{};
  for_steps<run_values>(begin, lesser(begin + kept_values, rows.columns),
                        [&](int64_t /*first*/, int count) GATEFUSE_LAMBDA {
                          *kept = map([mean](Floats values) { return values - mean; }, *kept);
                          memset(reinterpret_cast<std::byte*>(kept) + count * sizeof(float), 0,
                                 (run_values - count) * sizeof(float));
                          squares = multiply_add_runs(*kept, *kept, squares);
                          ++kept;
                        });
  return (squares.vectors[0] + squares.vectors[1]) + (squares.vectors[2] + squares.vectors[3]);
}

// The variance takes a pass of its own, since a large mean would cancel the squares.
void residual_layer_norm(const NormRows& rows, Run* kept) {
  const bool is_long = rows.columns > kept_values;
  Run sums{};
  for (int64_t begin = 0; begin < rows.columns; begin += kept_values) {
    update<>(rows, begin, !is_long, kept);
    for (int64_t run = 0; run * run_values < lesser(kept_values, rows.columns - begin); ++run)
      sums = sums + kept[run];
  }
  const float mean = sum_of_lanes((sums.vectors[0] + sums.vectors[1]) + (sums.vectors[2] + sums.vectors[3])) /
                     static_cast<float>(rows.columns);
  Floats squares{};
  for (int64_t begin = 0; begin < rows.columns; begin += kept_values) {
    if (is_long) update<>(rows, begin, false, kept);
    squares += center(rows, begin, mean, kept);
  }
  const float inverse = inverse_rms(squares, rows.columns, rows.eps);
  for (int64_t begin = 0; begin < rows.columns; begin += kept_values) {
    if (is_long) {
      update<>(rows, begin, true, kept);
      center(rows, begin, mean, kept);
    }
    normalize<>(rows, begin, inverse, kept);
  }
  finish_output(rows.out);
}

void residual_norm(const NormRows& rows) {
  Run kept[kept_values / run_values];
  if (rows.centered && rows.out.data != nullptr) return residual_layer_norm(rows, kept);
  if (have_type(Type::f32, rows.bias, rows.multiplier, rows.weight, rows.scale, rows.shift)) {
    if (have_type(Type::f16, rows.x, rows.y, rows.out)) return residual_norm_as<Type::f16>(rows, kept);
    if (have_type(Type::bf16, rows.x, rows.y, rows.out)) return residual_norm_as<Type::bf16>(rows, kept);
  }
  residual_norm_as<>(rows, kept);
}

// How far ahead a single pass prefetches, in values.
constexpr int64_t lead_values = 512;

// Near the end of a row, that leads into the next token's.
GATEFUSE_INLINE void prefetch_ahead(const Row& row, int64_t first, int64_t columns) {
  const int64_t ahead = first + lesser(lead_values, columns);
  ahead < columns ? prefetch(row, ahead, 0) : prefetch(row, ahead - columns, row.next);
}

GATEFUSE_INLINE void prefetch_ahead(const GatedRows& rows, int64_t first) {
  prefetch_ahead(rows.gate, first, rows.columns);
  prefetch_ahead(rows.up, first, rows.columns);
  if (!rows.out.bypasses_cache) prefetch_ahead(rows.out, first, rows.columns);
}

// Rows of one 16-bit type bring too few bytes to hide the arithmetic. Gives the count of columns done.
template <ActivationKind kind, Type type>
int64_t activate_shorts(const Activation& activation, const GatedRows& arguments) {
  constexpr int vectors = 2 * run_vectors;
  GatedRows rows = arguments;
  rows.gate.type = rows.up.type = rows.out.type = type;
  const auto read_biased = [](const Row& row, const Row& bias, int64_t first, Floats* values)
                               GATEFUSE_LAMBDA {
                                 Run run = read_whole(row, first);
                                 if (__builtin_expect(bias.data != nullptr, 0))
                                   run = run + read_whole({bias.data, Type::f32}, first);
#pragma GCC unroll 4
                                 for (int i = 0; i < run_vectors; ++i) values[i] = run.vectors[i];
                               };
  int64_t first = 0;
  for (; first + 2 * run_values <= rows.columns; first += 2 * run_values) {
    Floats gates[vectors];
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      prefetch_ahead(rows, first + half * run_values);
      read_biased(rows.gate, rows.gate_bias, first + half * run_values, gates + half * run_vectors);
    }
    gate_factors<true>(kind, activation, gates);
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      Floats ups[run_vectors];
      read_biased(rows.up, rows.up_bias, first + half * run_values, ups);
      up_factors(kind, activation, ups);
      for_each_vector(ups, [&](int i) GATEFUSE_LAMBDA {
        return ups[i] * rows.out_scale * gates[half * run_vectors + i];
      });
      write_output({{ups[0], ups[1], ups[2], ups[3]}}, rows.out, first + half * run_values, run_values);
    }
  }
  return first;
}

template <ActivationKind kind>
void activate_as(const Activation& activation, const GatedRows& arguments) {
  const GatedRows rows = arguments;
  const auto all_are = [&](Type type) {
    return have_type(type, rows.gate, rows.up, rows.out) &&
           have_type(Type::f32, rows.gate_bias, rows.up_bias);
  };
  const int64_t done = all_are(Type::f16)    ? activate_shorts<kind, Type::f16>(activation, arguments)
                       : all_are(Type::bf16) ? activate_shorts<kind, Type::bf16>(activation, arguments)
                                             : 0;
  for_steps<run_values>(done, rows.columns, [&](int64_t first, int count) GATEFUSE_LAMBDA {
    prefetch_ahead(rows, first);
    Run gate = read(rows.gate, first, count);
    Run up = read(rows.up, first, count);
    if (rows.gate_bias.data != nullptr) gate = gate + read(rows.gate_bias, first, count);
    if (rows.up_bias.data != nullptr) up = up + read(rows.up_bias, first, count);
    // Copies, whose addresses no call has seen, can stay in registers.
    Floats gates[] = {gate.vectors[0], gate.vectors[1], gate.vectors[2], gate.vectors[3]};
    Floats ups[] = {up.vectors[0], up.vectors[1], up.vectors[2], up.vectors[3]};
    apply_gates(kind, activation, gates, ups);
    write_output(Run{{gates[0], gates[1], gates[2], gates[3]}} * rows.out_scale, rows.out, first, count);
  });
  finish_output(rows.out);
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
    case ActivationKind::glu:
      return activate_as<ActivationKind::glu>(activation, rows);
    case ActivationKind::bilinear:
      return activate_as<ActivationKind::bilinear>(activation, rows);
  }
}

void copy(Row from, Row to, int64_t columns) {
  if (from.type == to.type) {
    constexpr int line = 64;
    const int64_t bytes = columns * value_bytes(to);
    int64_t done = 0;
    for (; to.bypasses_cache && done + line <= bytes; done += line) {
      prefetch_bytes(from.data, from.next + done, line);
      copy_past_cache<line>(from.data + done, to.data + done);
    }
    memcpy(to.data + done, from.data + done, bytes - done);
    finish_output(to);
    return;
  }
  for_steps<run_values>(0, columns, [&](int64_t first, int count) GATEFUSE_LAMBDA {
    prefetch_ahead(from, first, columns);
    write_output(read(from, first, count), to, first, count);
  });
  finish_output(to);
}

// As the reference does it, bit for bit.
void round_to_q8_0(Row from, std::byte* to, int64_t columns) {
  using formats::Q8_0;
  constexpr int vectors = Q8_0::block_values / lanes;
  with_stored(from.type, [&](auto stored) GATEFUSE_LAMBDA {
    for (int64_t first = 0; first < columns; first += Q8_0::block_values, to += Q8_0::block_bytes) {
      Floats values[vectors];
      Integers magnitudes{};  // compared as integers, NaN is the largest
      for (int i = 0; i < vectors; ++i) {
        values[i] = stored.read(from.data, first + i * lanes);
        magnitudes = greater(magnitudes, reinterpret_cast<Integers>(values[i]) & INT32_MAX);
      }
      int32_t largest = 0;
      for (int lane = 0; lane < lanes; ++lane) largest = greater<int32_t>(largest, magnitudes[lane]);
      const float scale = bit_cast<float>(largest) / 127;
      Words codes[vectors] = {};
      for (int i = 0; i < vectors && __builtin_isnormal(scale); ++i) {
        const Floats steps = values[i] * (1 / scale);
        // Just under a half, with the sign of the value: truncation then rounds ties away from zero.
        const auto half =
            reinterpret_cast<Floats>((reinterpret_cast<Words>(steps) & 0x80000000U) | 0x3EFFFFFFU);
        codes[i] = reinterpret_cast<Words>(__builtin_convertvector(steps + half, Integers));
      }
      save(float_to_half(scale), to);
      store_low_bytes(codes, reinterpret_cast<uint8_t*>(to) + sizeof(uint16_t));
    }
  });
}

}  // namespace

extern const RowKernels row_kernels{residual_norm,   prepare_heads,      activate,      copy,
                                    round_to_q8_0,   add_products,       advance_state, hadamard,
                                    &sample_kernels, multiply_transposed};

}  // namespace gatefuse::cpu::GATEFUSE_SET
