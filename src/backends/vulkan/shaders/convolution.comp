// causal_conv. A thread takes four channels of a piece of one sequence. Only the first piece reaches back into
// the state, so that is also the one that writes it.
#version 450
#define ARGUMENTS ConvolutionArguments
#include "common.glsl"
#include "values.glsl"

#include "activation.glsl"
#include "sequences.glsl"

layout(constant_id = 2) const uint width = 4;
layout(constant_id = 3) const uint dilation = 1;
const uint kept = (width - 1) * dilation;

Stretch stretch;
uint quad;

vec4 input_of(uint token) {
  const uint head_quads = divide_up(arguments.x.columns, 4);
  return load_quad(arguments.x, row_of(arguments.x, token, quad / head_quads), quad % head_quads);
}

// Of the token that lies `back` before this one.
vec4 input_before(uint token, uint back) {
  if (token >= stretch.first + back) return input_of(token - back);
  if (stretch.fresh) return vec4(0);
  const uint row = kept + token - stretch.first - back;
  return load_quad(arguments.state, row_of(arguments.state, stretch.slot, row), quad);
}

void main() {
  const uint block = group_index() / arguments.channel_blocks;
  quad = group_index() % arguments.channel_blocks * threads + thread_index();
  stretch = stretch_of(arguments.stretches, block / arguments.pieces);
  const uint piece = max(divide_up(stretch.end - stretch.first, arguments.pieces), max(kept, 8));
  const uint first = stretch.first + block % arguments.pieces * piece;
  const uint end = min(first + piece, stretch.end);
  if (first >= end || 4 * quad >= arguments.result.columns) return;

  vec4 taps[width];
  vec4 inputs[width];
  for (uint tap = hidden_zero; tap < width; ++tap) {
    for (uint i = hidden_zero; i < 4; ++i) {
      const uint channel = min(4 * quad + i, arguments.result.columns - 1);
      taps[tap][i] = load_value(arguments.weight, row_of(arguments.weight, channel), tap);
    }
    inputs[tap] = dilation == 1 && stretch.has_state && tap != 0 ? input_before(first, width - tap) : vec4(0);
  }
  for (uint token = first; token < end; ++token) {
    [[unroll]] for (uint tap = 0; tap < width - 1; ++tap) {
      inputs[tap] = dilation == 1 ? inputs[tap + 1] : stretch.has_state ? input_before(token, kept - tap * dilation) : vec4(0);
    }
    inputs[width - 1] = input_of(token);
    vec4 sum = vec4(0);
    [[unroll]] for (uint tap = 0; tap < width; ++tap) sum = fma(taps[tap], inputs[tap], sum);
    if (arguments.silu != 0) sum *= logistic(sum);
    store_quad(arguments.result, row_of(arguments.result, token), quad, stretch.has_state ? sum : vec4(0));
  }
  if (first != stretch.first || !stretch.has_state) return;
  // Oldest first, so that no row is written before it is read.
  for (uint token = given(arguments.stretches.token_slots) ? first : stretch.end - 1; token < stretch.end; ++token) {
    const uint slot = slot_after(arguments.stretches, stretch, token);
    for (uint row = hidden_zero; row < kept; ++row)
      store_quad(arguments.state, row_of(arguments.state, slot, row), quad, input_before(token + 1, kept - row));
  }
}
