// The matmul for a few tokens and quantized weights, on 8-bit dot products. It serves the calls of token.comp
// whose x is plain, with far fewer instructions. Each 16 activations are rounded to planes of bytes
// with one scale: two planes give 15 bits, and three about as many as f32 has.
//
// A team of `width` threads takes two rows, and each of its threads a piece of them. The grid is made so
// that a small matrix is asked for all at once: then the time is one wait for memory.
#version 450
#extension GL_EXT_integer_dot_product : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_ballot : require
#define ARGUMENTS MatmulArguments
#include "common.glsl"
#include "values.glsl"

#include "activation.glsl"
#include "decoder.glsl"
#include "epilogue.glsl"

layout(constant_id = 2) const uint width = 32;
layout(constant_id = 3) const uint unit_tokens = 1;  // more only for dense work
layout(constant_id = 4) const uint code_offset = 0;  // 128 if codes do not fit a signed byte
layout(constant_id = 5) const bool combined = false;
layout(constant_id = 6) const bool one_unit = false;  // a lone token without slots to tell apart
layout(constant_id = 7) const bool has_third_plane = false;
// Products count the codes from here, since taking their mean off later would magnify the rounding.
layout(constant_id = 20) const uint middle_code = 0;

#include "top_k.glsl"

const uint thread_rows = 2;
const uint piece_runs = pair_distance != 0 ? 2 : 1;
const uint teams = threads / width;
const uint piece_halves = 2 * piece_runs;
const uint halves = unit_tokens * width * piece_halves;
const uint half_pitch = width + 1;
const float third_steps = 254;  // in one step of the low byte, so that half of that fits a signed byte
shared uvec4 high_bytes_of_x[unit_tokens * piece_halves * half_pitch];
shared uvec4 low_bytes_of_x[unit_tokens * piece_halves * half_pitch];
shared uvec4 third_bytes_of_x[has_third_plane ? unit_tokens * piece_halves * half_pitch : 1];
shared int third_starts[has_third_plane ? unit_tokens * piece_halves * half_pitch : 1];
// The scale, the sum, the squares before the norm, and what the products start from.
shared uvec4 terms_of_x[unit_tokens * piece_halves * half_pitch];

// Each token has a line of sums for each row, and one for its squares.
const uint token_lines = teams * thread_rows + 1;
const uint line_pitch = width + 4;
shared float partials[unit_tokens * token_lines * line_pitch];
shared vec4 quarters[unit_tokens * token_lines];

uint first_token;
uint first_choice;
uint row_pieces;
uint all_pieces;

// The choice, and the piece within its row. With a combination, the rows of all slots count as one long row.
uvec2 place_of(uint piece) {
  piece = min(piece, all_pieces - 1);
  const uint choice = combined ? piece / row_pieces : 0;
  return uvec2(first_choice + choice, piece - choice * row_pieces);
}

uint run_of(uint piece, uint second) { return piece_runs == 2 ? run_of_pair(piece, second) : piece; }

int add_products(int sum, uvec4 first, uvec4 second) {
  [[unroll]] for (uint i = 0; i < 4; ++i) sum += dotPacked4x8EXT(int(first[i]), int(second[i]));
  return sum;
}

// With the upper two planes, and with the third.
ivec2 add_products(ivec2 sums, uvec4 codes, uvec4 high, uvec4 low, uvec4 third) {
  return ivec2(add_products((add_products(0, codes, high) << 8) + sums.x, codes, low), add_products(sums.y, codes, third));
}

float join_planes(ivec2 sums) { return has_third_plane ? fma(float(sums.y), 1 / third_steps, float(sums.x)) : float(sums.x); }

void round_half(uint first_piece, uint index) {
  const uint token = index / piece_halves / width;
  const uint lane = index / piece_halves % width;
  const uvec2 place = place_of(first_piece + lane);
  const uint first_quad = run_of(place.y, index % piece_halves / 2) * 8 + index % 2 * 4;
  InputQuads source = InputQuads(row_of(arguments.x, min(first_token + token, arguments.slots.tokens - 1), place.x));
  vec4 values[4];
  [[unroll]] for (uint i = 0; i < 4; ++i) values[i] = uintBitsToFloat(source.at[first_quad + i]);
  vec4 squares = vec4(0);
  if (!combined && given(arguments.norm_weight)) {
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      squares = fma(values[i], values[i], squares);
      values[i] *= uintBitsToFloat(InputQuads(arguments.norm_weight.data).at[first_quad + i]);
    }
  }
  vec4 sizes = vec4(0);
  vec4 poison = vec4(0);  // max() drops a NaN, which must still reach the result
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    sizes = max(sizes, abs(values[i]));
    poison += abs(values[i]);
  }
  const float least_normal = 1.17549435e-38;
  const float unit = max(largest_of(sizes) * (1.0 / (127 << 8)), least_normal);
  const vec4 factor = vec4(1 / unit);
  const float rounder = 12582912;  // adding it leaves an integer in the low bits
  uvec4 high, low, third;
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    // The low bits of this sum are the integer plus 128, whose high byte goes with a signed low one.
    const uvec4 bits = floatBitsToUint(fma(values[i], factor, vec4(rounder + 128)));
    const uvec2 pairs = (bits.xy & 0xFFFF) | bits.zw << 16;
    high[i] = (pairs.x >> 8 & 0x00FF00FFu) | (pairs.y & 0xFF00FF00u);
    low[i] = ((pairs.x & 0x00FF00FFu) | (pairs.y << 8 & 0xFF00FF00u)) ^ 0x80808080u;
    const vec4 whole = vec4(ivec4(bits - floatBitsToUint(rounder + 128)));
    const vec4 rest = fma(values[i], factor, -whole);
    const uvec4 rests = floatBitsToUint(fma(rest, vec4(third_steps), vec4(rounder))) & 0xFF;
    third[i] = rests.x | rests.y << 8 | rests.z << 16 | rests.w << 24;
  }
  const bool is_finite = (floatBitsToUint(sum_of(poison)) & 0x7F800000u) != 0x7F800000u;
  const float scale = is_finite ? unit : not_a_number();
  const uint entry = (token * piece_halves + index % piece_halves) * half_pitch + lane;
  high_bytes_of_x[entry] = high;
  low_bytes_of_x[entry] = low;
  const ivec2 total = add_products(ivec2(0), uvec4(0x01010101u), high, low, third);
  const ivec2 starts = total * (int(code_offset) - int(middle_code));
  terms_of_x[entry] = uvec4(floatBitsToUint(vec3(scale, scale * join_planes(total), sum_of(squares))), starts.x);
  if (has_third_plane) {
    third_bytes_of_x[entry] = third;
    third_starts[entry] = starts.y;
  }
}

Fetched fetched[thread_rows];
float sums[unit_tokens][thread_rows + 1];

void multiply(uint piece, uint lane, float weight) {
  [[unroll]] for (uint run = 0; run < piece_runs; ++run) {
    Run runs[thread_rows];
    [[unroll]] for (uint i = 0; i < thread_rows; ++i) runs[i] = unpack_run(fetched[i], arguments.first.columns, run_of(piece, run));
    [[unroll]] for (uint token = 0; token < unit_tokens; ++token) {
      [[unroll]] for (uint side = 0; side < 2; ++side) {
        const uint entry = (token * piece_halves + 2 * run + side) * half_pitch + lane;
        const uvec4 high = high_bytes_of_x[entry];
        const uvec4 low = low_bytes_of_x[entry];
        const uvec4 third = has_third_plane ? third_bytes_of_x[entry] : uvec4(0);
        const uvec4 term_bits = terms_of_x[entry];
        const ivec2 starts = ivec2(term_bits.w, has_third_plane ? third_starts[entry] : 0);
        const vec3 terms = uintBitsToFloat(term_bits.xyz) * weight;
        sums[token][thread_rows] += terms.z;
        [[unroll]] for (uint i = 0; i < thread_rows; ++i) {
          const uvec4 codes = runs[i].codes[side] ^ code_offset * 0x01010101u;
          const float scale = runs[i].scale[side];
          sums[token][i] = fma(join_planes(add_products(starts, codes, high, low, third)) * terms.x, scale, sums[token][i]);
          if (has_minimum) sums[token][i] = fma(fma(float(middle_code), scale, -runs[i].minimum[side]), terms.y, sums[token][i]);
        }
      }
    }
  }
}

void add_up(uint team, uint lane) {
  [[unroll]] for (uint token = 0; token < unit_tokens; ++token) {
    [[unroll]] for (uint i = 0; i < thread_rows; ++i) {
      partials[(token * token_lines + team * thread_rows + i) * line_pitch + lane] = sums[token][i];
    }
    if (team == 0) partials[(token * token_lines + token_lines - 1) * line_pitch + lane] = sums[token][thread_rows];
  }
  barrier();
  [[dont_unroll]] for (uint index = thread_index(); index < unit_tokens * token_lines * 4; index += threads) {
    vec4 sum = vec4(0);  // four short sums round less than a long one
    [[unroll]] for (uint i = 0; i < width + hidden_zero; i += 16) {
      [[unroll]] for (uint j = 0; j < 4; ++j) sum[j] += partials[index / 4 * line_pitch + index % 4 + i + 4 * j];
    }
    quarters[index / 4][index % 4] = sum_of(sum);
  }
  barrier();
}

float total_of(uint line) { return sum_of(quarters[line]); }
vec4 total_quad(uint line) { return vec4(total_of(line), total_of(line + 1), total_of(line + 2), total_of(line + 3)); }

void finish(uint expert, uint first_row, uint outputs) {
  const uint own = thread_index() % unit_tokens;
  const uint row = thread_index() / unit_tokens * 4;
  const uint token = first_token + own;
  if (row >= outputs || first_row + row >= arguments.result.columns || token >= arguments.slots.tokens) return;
  const uint line = own * token_lines + row;
  if (combined) {
    finish_token(token, (first_row + row) / 4, total_quad(line));
    return;
  }
  float factor = 1;
  if (given(arguments.norm_weight)) factor = inversesqrt(total_of(own * token_lines + token_lines - 1) / arguments.x.columns + arguments.eps);
  finish_slot(token, first_choice, expert, (first_row + row) / 4, factor * total_quad(line),
              factor * total_quad(line + teams * thread_rows - outputs));
}

void main() {
  // Neighbouring workgroups read the same rows if their experts agree, and so meet in the cache.
  const uint choices = combined || one_unit ? 1 : arguments.slots.top_k;
  const uint units = one_unit ? 1 : divide_up(arguments.slots.tokens, unit_tokens) * choices;
  const uint unit = group_index() % units;
  first_token = unit / choices * unit_tokens;
  first_choice = unit % choices;
  row_pieces = arguments.first.columns / (run_values * piece_runs);
  all_pieces = combined ? row_pieces * arguments.slots.top_k : row_pieces;

  uint expert = 0;
  if (lane_experts != 0) {
    const uint id = choose_expert(first_token, first_choice, group_index() < units && first_choice == 0);
    expert = min(id - arguments.slots.first_expert, arguments.slots.experts);
  } else if (!combined) {
    expert = expert_of(arguments.slots, first_token, first_choice);
  }

  const uint team = thread_index() / width;
  const uint lane = thread_index() % width;
  const uint outputs = teams * thread_rows / (is_gated() ? 2 : 1);
  const bool up = team * thread_rows >= outputs;
  const Wide bank = up ? arguments.second.data : arguments.first.data;
  const Wide expert_stride = up ? arguments.second.stride0 : arguments.first.stride0;
  const Wide row_stride = up ? arguments.second.stride1 : arguments.first.stride1;
  uint first_row = group_index() / units * arguments.turns * outputs;
  [[dont_unroll]] for (uint turn = 0; turn < arguments.turns && first_row < arguments.result.columns; ++turn, first_row += outputs) {
    [[unroll]] for (uint token = 0; token < unit_tokens; ++token) {
      [[unroll]] for (uint i = 0; i <= thread_rows; ++i) sums[token][i] = 0;
    }
    [[dont_unroll]] for (uint first_piece = 0; first_piece < all_pieces; first_piece += width) {
      const uvec2 place = place_of(first_piece + lane);
      if (combined) expert = expert_of(arguments.slots, first_token, place.x);
      const bool filled = expert < arguments.slots.experts;
      const Wide matrix = advance(bank, expert_stride, filled ? expert : 0);
      [[unroll]] for (uint i = 0; i < thread_rows; ++i) {
        const uint row = min(first_row + team * thread_rows + i - (up ? outputs : 0), arguments.result.columns - 1);
        fetched[i] = fetch_run(advance(matrix, row_stride, row), arguments.row_bytes, run_of(place.y, 0));
      }
      float weight = 1;
      if (combined) weight = weight_of(arguments.combination, first_token, place.x) * scale_of(arguments.first_scales, filled ? expert : 0);
      if (turn == 0 || all_pieces > width) {
        if (first_piece != 0) barrier();
        [[dont_unroll]] for (uint index = thread_index(); index < halves; index += threads) round_half(first_piece, index);
      }
      barrier();
      if (filled && first_piece + lane < all_pieces) multiply(place.y, lane, weight);
    }
    add_up(team, lane);
    finish(expert, first_row, outputs);
  }
}
