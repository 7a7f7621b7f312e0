// Weights of a wide range may not fit f16. They nearly always do, so a row is first taken as it is, and only
// if its largest value then proves too large or too small is the tile done again with that row scaled. Where
// subnormals may be flushed, any row of any format is too small.
//
// The including file defines tile_rows, and decoded_row(i) for each of a thread's decoded_rows.

const bool scales_rows = wide_range || !keeps_subnormals;
// Then it is enough to scale a run's scale, which is far less work.
const bool scales_runs = wide_range && quantized && keeps_subnormals;

// The bits of a row's largest weight, and then of what undoes its factor.
shared uint row_terms[scales_rows ? tile_rows : 1];
shared bool any_row_scaled;
float weight_factors[decoded_rows];
float largest_weights[decoded_rows];
bool is_second_try = false;

// A barrier must follow.
void begin_first_try() {
  if (!scales_rows) return;
  any_row_scaled = false;
  [[unroll]] for (uint i = 0; i < decoded_rows; ++i) {
    row_terms[decoded_row(i)] = 0;
    weight_factors[i] = 1;
    largest_weights[i] = 0;
  }
}

void scale_run(inout Run run, uint i) {
  if (!scales_runs) return;
  // The scale of a run of zeros may be anything.
  const uvec4 others = (run.codes[0] ^ code_zero * 0x01010101u) | (run.codes[1] ^ code_zero * 0x01010101u);
  const float scale = (others.x | others.y | others.z | others.w) != 0 ? run.scale.x : 0;
  largest_weights[i] = max(largest_weights[i], scale * code_zero);
  run.scale = vec2(scale * weight_factors[i]);
}

// Of a run that has been through scale_run.
uvec2 scaled_halves(Run run, uint quad, uint i) {
  if (!scales_rows || scales_runs) return plain_halves(run, quad);
  const vec4 values = decoded_quad(run, quad);
  largest_weights[i] = max(largest_weights[i], largest_of(abs(values)));
  return halves_of(values * weight_factors[i]);
}

bool needs_second_try() {
  if (!scales_rows || is_second_try) return false;
  is_second_try = true;
  [[unroll]] for (uint i = 0; i < decoded_rows; ++i) atomicMax(row_terms[decoded_row(i)], floatBitsToUint(largest_weights[i]));
  barrier();
  [[unroll]] for (uint i = 0; i < decoded_rows; ++i) {
    const float largest = uintBitsToFloat(row_terms[decoded_row(i)]);
    if (largest > 65504 || (largest > 0 && (largest < 1.0 / 512 || !keeps_subnormals))) {
      weight_factors[i] = half_range_factor(largest);
      any_row_scaled = true;
    }
  }
  barrier();
  [[unroll]] for (uint i = 0; i < decoded_rows; ++i) row_terms[decoded_row(i)] = floatBitsToUint(inverse_of_power(weight_factors[i]));
  barrier();
  return any_row_scaled;
}

vec4 unscale(vec4 values, uint row) {
  [[unroll]] for (uint i = 0; i < 4; ++i) values[i] *= scales_rows ? uintBitsToFloat(row_terms[row + i]) : 1;
  return values;
}
