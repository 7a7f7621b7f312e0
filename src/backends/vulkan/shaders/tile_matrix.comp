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

const uint decoded_rows = 1;
uint decoded_row(uint i) { return thread_index() / step_runs; }
#include "row_scaling.glsl"

void stage_weights(Run run, uint row, uint place) {
  scale_run(run, 0);
  [[unroll]] for (uint i = 0; i < run_quads; ++i) {
    scratch[row * pitch + place * run_quads + i] = uvec4(scaled_halves(run, 2 * i, 0), scaled_halves(run, 2 * i + 1, 0));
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
