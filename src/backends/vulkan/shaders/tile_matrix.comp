// The tile kernel's main loop on cooperative matrices, for form_halves. The subgroups form a grid of rows and
// tokens. They take turns at the tokens, so that all have less to do in a tile that is not full.
#version 450
#include "matrix_extensions.glsl"
#include "tile_start.glsl"

#include "half_weights.glsl"
#include "matrices.glsl"

layout(constant_id = 6) const uint row_subgroups = 4;
layout(constant_id = 7) const uint token_subgroups = 2;
layout(constant_id = 14) const uint step_runs = 2;

const uint tile_rows = threads / step_runs;
const uint run_quads = 4;
const uint pass_tokens = token_subgroups * matrix_m;
#include "tile_layout.glsl"

const uint row_matrices = tile_rows / row_subgroups / matrix_n;
const uint token_matrices = tile_tokens / pass_tokens;
SumMatrix sums[token_matrices][row_matrices];

// Weights of a wide range may not fit f16. They nearly always do, so a row is first taken as it is, and only
// if its largest value then proves too large or too small is the tile done again with that row scaled. Where
// subnormals may be flushed, any row of any format is too small.
const bool scales_rows = wide_range || !keeps_subnormals;
shared float row_factors[scales_rows ? threads : 1];
shared bool any_row_scaled;
float weight_factor = 1;
float largest_weight = 0;
bool is_second_try = false;

bool needs_second_try() {
  if (!scales_rows || is_second_try) return false;
  is_second_try = true;
  row_factors[thread_index()] = largest_weight;
  if (thread_index() == 0) any_row_scaled = false;
  barrier();
  const uint first = thread_index() / step_runs * step_runs;
  for (uint i = 0; i < step_runs; ++i) largest_weight = max(largest_weight, row_factors[first + i]);
  if (largest_weight > 65504 || (largest_weight > 0 && (largest_weight < 1.0 / 512 || !keeps_subnormals))) {
    weight_factor = half_range_factor(largest_weight);
    any_row_scaled = true;
  }
  barrier();
  row_factors[thread_index()] = inverse_of_power(weight_factor);
  barrier();
  return any_row_scaled;
}

vec4 unscale(vec4 values, uint row) {
  [[unroll]] for (uint i = 0; i < 4; ++i) values[i] *= scales_rows ? row_factors[(row + i) * step_runs] : 1;
  return values;
}

uvec2 decoded_halves(Run run, uint quad) {
  if (!scales_rows) return plain_halves(run, quad);
  const vec4 values = decoded_quad(run, quad);
  largest_weight = max(largest_weight, largest_of(abs(values)));
  return halves_of(values * weight_factor);
}

void stage_weights(Run run, uint row, uint place) {
  [[unroll]] for (uint i = 0; i < run_quads; ++i) {
    scratch[row * pitch + place * run_quads + i] = uvec4(decoded_halves(run, 2 * i), decoded_halves(run, 2 * i + 1));
  }
}

bool multiplies() { return gl_SubgroupID < row_subgroups * token_subgroups; }
uint own_row(uint i) { return (gl_SubgroupID % row_subgroups * row_matrices + i) * matrix_n; }
uint own_token(uint pass) { return pass * pass_tokens + gl_SubgroupID / row_subgroups * matrix_m; }

void clear_sums() {
  [[unroll]] for (uint i = 0; i < token_matrices; ++i) {
    [[unroll]] for (uint j = 0; j < row_matrices; ++j) sums[i][j] = SumMatrix(0);
  }
}

void accumulate_passes(uint passes) {
  [[unroll]] for (uint start = 0; start < token_quads + hidden_zero; start += matrix_k / 8) {
    RightMatrix weights[row_matrices];
    [[unroll]] for (uint j = 0; j < row_matrices; ++j) coopMatLoad(weights[j], scratch, own_row(j) * pitch + start, pitch, by_columns);
    [[unroll]] for (uint i = 0; i < token_matrices; ++i) {
      if (i >= passes) continue;
      LeftMatrix tokens;
      coopMatLoad(tokens, scratch, first_token_entry + own_token(i) * pitch + start, pitch, by_rows);
      [[unroll]] for (uint j = 0; j < row_matrices; ++j) sums[i][j] = coopMatMulAdd(tokens, weights[j], sums[i][j]);
    }
  }
}

// Two straight sequences, since a branch at each matrix would keep its load from starting early.
void accumulate(uint count) {
  if (!multiplies()) return;
  if (token_matrices > 1 && !in_software && count <= tile_tokens / 2) {
    accumulate_passes(token_matrices / 2);
  } else {
    accumulate_passes(token_matrices);
  }
}

void spill_sums(uint pass) {
  [[unroll]] for (uint i = 0; i < token_matrices; ++i) {
    if (i != pass || !multiplies()) continue;
    [[unroll]] for (uint j = 0; j < row_matrices; ++j) {
      coopMatStore(sums[i][j], scratch, own_token(0) * sum_pitch + own_row(j) / 4, sum_pitch, by_rows);
    }
  }
}

#include "tile_main.glsl"
