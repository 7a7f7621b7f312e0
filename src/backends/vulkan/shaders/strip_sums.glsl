// The sums of the direct and wide kernels. A subgroup has `strips` matrices of rows, and all tokens of the tile.

SumMatrix sums[token_matrices][strips];

uint own_row(uint strip) { return (gl_SubgroupID * strips + strip) * matrix_n; }

void clear_sums() {
  [[unroll]] for (uint j = 0; j < strips; ++j) {
    [[unroll]] for (uint i = 0; i < token_matrices; ++i) sums[i][j] = SumMatrix(0);
  }
}

shared uvec4 given_rows[in_software ? threads : 1];

// Of a lane's elements in pairs. A lane of lavapipe holds other elements, so there they pass through shared memory.
RightMatrix matrix_of(uvec4 pairs) {
  RightMatrix weights = RightMatrix(0);
  if (in_software) {
    given_rows[thread_index()] = pairs;
    subgroupMemoryBarrierShared();
    coopMatLoad(weights, given_rows, gl_SubgroupID * matrix_n, 1, by_columns);
    subgroupMemoryBarrierShared();
    return weights;
  }
  [[unroll]] for (uint i = 0; i < 2 * matrix_words; ++i) {
    const f16vec2 values = unpackFloat2x16(pairs[i]);
    weights[2 * i] = values.x;
    weights[2 * i + 1] = values.y;
  }
  return weights;
}

// The first token's values lie at this entry of scratch.
void add_products(RightMatrix weights[strips], uint entry) {
  [[unroll]] for (uint i = 0; i < token_matrices; ++i) {
    LeftMatrix tokens;
    coopMatLoad(tokens, scratch, entry + i * matrix_m * pitch, pitch, by_rows);
    [[unroll]] for (uint j = 0; j < strips; ++j) sums[i][j] = coopMatMulAdd(tokens, weights[j], sums[i][j]);
  }
}

void spill_sums(uint pass) {
  [[unroll]] for (uint i = 0; i < token_matrices; ++i) {
    if (i * matrix_m / pass_tokens != pass) continue;
    [[unroll]] for (uint j = 0; j < strips; ++j) {
      coopMatStore(sums[i][j], scratch, i * matrix_m % pass_tokens * sum_pitch + own_row(j) / 4, sum_pitch, by_rows);
    }
  }
}
