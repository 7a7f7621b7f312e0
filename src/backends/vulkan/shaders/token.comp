// The matmul for a few tokens, in f32: result[t, s] = weights[expert of (t, s)] norm(x[t, s]), with no sort and
// no pass over x before it. A workgroup takes some rows of one slot, or of all slots of a token, whose runs it
// then treats as one long row.
//
// A team of eight neighbouring threads reads 256 values of thread_rows rows. The workgroup's `parts` take turns
// at such chunks. x passes through shared memory, window_runs at a time.
#version 450
#define ARGUMENTS MatmulArguments
#include "common.glsl"
#include "values.glsl"

#include "activation.glsl"
#include "decoder.glsl"
#include "epilogue.glsl"
#include "reduce.glsl"

layout(constant_id = 2) const uint thread_rows = 2;  // half of them are up rows, if there are any
layout(constant_id = 3) const uint window_runs = 64;
// Codes count from here. From 0, the products and the minimums would nearly cancel, which costs a bit or two.
layout(constant_id = 4) const uint middle_code = 0;

const uint lanes = 8;
const uint most_rows = threads / lanes * thread_rows;
const uint run_pitch = 9;  // odd, so that neighbouring runs start in different banks
shared vec4 window[window_runs * run_pitch];
shared float partials[threads * thread_rows + most_rows];
shared float totals[most_rows];

uint token;
uint first_choice;
uint row_runs;
uint all_runs;
float squares = 0;

// The choice, and the run within its row.
uvec2 place_of(uint run) {
  run = min(run, all_runs - 1);
  const uint choice = all_runs == row_runs ? 0 : run / row_runs;
  return uvec2(first_choice + choice, run - choice * row_runs);
}

void stage(uint first_run, uint index, vec4 values, vec4 weights) {
  if (first_run + index / 8 < all_runs) squares += dot(values, values);
  window[index / 8 * run_pitch + index % 8] = values * weights;
}

void fill_window(uint first_run) {
  const bool weighted = given(arguments.norm_weight);
  if (!plain_call && arguments.plain_input == 0) {
    for (uint index = thread_index(); index < min(window_runs, all_runs - first_run) * 8; index += threads) {
      const uvec2 place = place_of(first_run + index / 8);
      const uint quad = place.y * 8 + index % 8;
      stage(first_run, index, load_quad(arguments.x, row_of(arguments.x, token, place.x), quad),
            load_quad_or(1, arguments.norm_weight, 0, quad));
    }
    return;
  }
  // Without branches between them, all loads are in flight at once.
  const uint loads = window_runs * 8 / threads;
  vec4 values[loads];
  vec4 weights[loads];
  [[unroll]] for (uint i = 0; i < loads; ++i) {
    const uvec2 place = place_of(first_run + (i * threads + thread_index()) / 8);
    const uint quad = place.y * 8 + thread_index() % 8;
    values[i] = uintBitsToFloat(InputQuads(row_of(arguments.x, token, place.x)).at[quad]);
    weights[i] = weighted ? uintBitsToFloat(InputQuads(arguments.norm_weight.data).at[quad]) : vec4(1);
  }
  [[unroll]] for (uint i = 0; i < loads; ++i) stage(first_run, i * threads + thread_index(), values[i], weights[i]);
}

// `sums` are those of each half of x.
float multiply(Run run, vec4 x[8], vec2 sums) {
  vec2 products = vec2(0);
  [[unroll]] for (uint i = 0; i < 8; ++i) {
    const vec4 weights = quantized ? centred_codes(run.codes[i / 4][i % 4], middle_code) : run.values[i];
    [[unroll]] for (uint j = 0; j < 4; ++j) products[i / 4] = fma(weights[j], x[i][j], products[i / 4]);
  }
  if (!quantized) return products.x + products.y;
  const float scaled = dot(run.scale, products);
  return has_minimum ? scaled + dot(fma(run.scale, vec2(middle_code - code_zero), -run.minimum), sums) : scaled;
}

vec4 total_quad(uint row) { return vec4(totals[row], totals[row + 1], totals[row + 2], totals[row + 3]); }

void main() {
  const bool combined = given(arguments.combination.weights);
  const uint top_k = arguments.slots.top_k;
  // Neighbouring workgroups read the same rows if their experts agree, and so meet in the cache.
  const uint units = arguments.slots.tokens * (combined ? 1 : top_k);
  const uint unit = group_index() % units;
  token = combined ? unit : unit / top_k;
  first_choice = combined ? 0 : unit % top_k;

  const uint teams = threads / lanes / arguments.parts;
  const uint lane = thread_index() % lanes;
  const uint team = thread_index() / lanes % teams;
  const uint part = thread_index() / lanes / teams;
  const uint outputs = teams * thread_rows / (is_gated() ? 2 : 1);
  const uint first_row = group_index() / units * outputs;

  Wide rows[thread_rows];
  float sums[thread_rows];
  [[unroll]] for (uint i = 0; i < thread_rows; ++i) {
    const bool up = is_gated() && i >= thread_rows / 2;
    const uint row = min(first_row + i * teams + team - (up ? outputs : 0), arguments.result.columns - 1);
    rows[i] = up ? row_of(arguments.second, 0, row) : row_of(arguments.first, 0, row);
    sums[i] = 0;
  }

  row_runs = divide_up(arguments.first.columns, run_values);
  all_runs = combined ? row_runs * top_k : row_runs;
  for (uint first_run = 0; first_run < all_runs; first_run += arguments.parts * lanes) {
    const uint run = first_run + part * lanes + lane;
    const uvec2 place = place_of(run);
    const uint expert = expert_of(arguments.slots, token, place.x);
    const bool filled = expert < arguments.slots.experts;
    if (!combined && !filled) break;
    float weight = 1;
    if (combined) weight = weight_of(arguments.combination, token, place.x) * scale_of(arguments.first_scales, filled ? expert : 0);
    Fetched fetched[thread_rows];
    [[unroll]] for (uint i = 0; i < thread_rows; ++i) {
      const Wide stride = is_gated() && i >= thread_rows / 2 ? arguments.second.stride0 : arguments.first.stride0;
      fetched[i] = fetch_run(advance(rows[i], stride, filled ? expert : 0), arguments.row_bytes, place.y);
    }
    if (first_run % window_runs == 0) {
      if (first_run != 0) barrier();
      fill_window(first_run);
      barrier();
    }
    if (!filled || run >= all_runs) continue;
    vec4 x[8];
    [[unroll]] for (uint i = 0; i < 8; ++i) x[i] = window[run % window_runs * run_pitch + i];
    const vec2 x_sums = vec2(sum_of((x[0] + x[1]) + (x[2] + x[3])), sum_of((x[4] + x[5]) + (x[6] + x[7])));
    [[unroll]] for (uint i = 0; i < thread_rows; ++i) {
      sums[i] += weight * multiply(unpack_run(fetched[i], arguments.first.columns, place.y), x, x_sums);
    }
  }

  float factor = 1;
  if (given(arguments.norm_weight)) factor = inversesqrt(reduce(vec2(squares, 0)).x / arguments.x.columns + arguments.eps);
  const uint pitch = arguments.parts * lanes + 1;
  [[unroll]] for (uint i = 0; i < thread_rows; ++i) partials[(i * teams + team) * pitch + part * lanes + lane] = sums[i];
  barrier();
  if (thread_index() < teams * thread_rows) {
    float total = 0;
    for (uint first = 0; first + 1 < pitch; first += lanes) {
      [[unroll]] for (uint i = 0; i < lanes; ++i) total += partials[thread_index() * pitch + first + i];
    }
    totals[thread_index()] = total * factor;
  }
  barrier();

  const uint row = thread_index() * 4;
  if (row >= outputs || first_row + row >= arguments.result.columns) return;
  const uint quad = (first_row + row) / 4;
  if (combined) {
    finish_token(token, quad, total_quad(row));
  } else {
    finish_slot(token, first_choice, expert_of(arguments.slots, token, first_choice), quad, total_quad(row),
                total_quad(is_gated() ? outputs + row : row));
  }
}
