// The start and the end of a tile kernel: which slots and rows a workgroup has, and what becomes of its sums.
// The including file defines tile_rows, pass_tokens, scratch and its sum_pitch, and:
//
//   spill_sums(pass)      the sums of pass_tokens tokens, to scratch
//   unscale(sums, row)

#include "tile_rows.glsl"

layout(constant_id = 21) const bool has_half_results = false;  // of a call that is plain but for that

// The token and the choice. Places past the count repeat the last one.
shared uvec2 tile_slots[tile_tokens];
shared float tile_factors[tile_tokens];

Tile find_tile(uint group) {
  const uint number = group / arguments.row_blocks / arguments.parts;
  const bool sorted = given(arguments.tiles);
  uvec4 entry = uvec4(0, 0, arguments.slots.tokens, 0);
  if (sorted) entry = InputQuads(arguments.tiles).at[number / arguments.turns];
  const uint skipped = min((sorted ? number % arguments.turns : number) * tile_tokens, entry.z);
  const Tile tile = Tile(entry.x, min(entry.z - skipped, tile_tokens), group % arguments.row_blocks,
                         group / arguments.row_blocks % arguments.parts);
  if (thread_index() < tile_tokens && tile.count != 0) {
    const uint place = entry.y + skipped + min(thread_index(), tile.count - 1);
    const uint slot = sorted ? InputWords(arguments.order).at[place] : place;
    tile_slots[thread_index()] = uvec2(slot / arguments.slots.top_k, slot % arguments.slots.top_k);
  }
  barrier();
  return tile;
}

// The first step and the end, for steps of this many values. Empty slots have none.
uvec2 steps_of(Tile tile, uint values) {
  const uint steps = divide_up(arguments.first.columns, values);
  const uint part_steps = divide_up(steps, arguments.parts);
  return uvec2(tile.part * part_steps, tile.expert < arguments.slots.experts ? min((tile.part + 1) * part_steps, steps) : 0);
}

// What a quad of all of a tile's tokens shares.
struct Terms {
  vec2 scales;
  vec4 first_bias;
  vec4 second_bias;
};

Terms terms_of(uint expert, uint quad) {
  if (expert >= arguments.slots.experts) return Terms(vec2(0), vec4(0), vec4(0));
  return Terms(vec2(scale_of(arguments.first_scales, expert), scale_of(arguments.second_scales, expert)),
               bias_of(arguments.first_bias, expert, quad), bias_of(arguments.second_bias, expert, quad));
}

vec4 with_residual(uint token, uint quad, vec4 values) {
  const Wide row = row_of(arguments.combination.residual, token);
  return (plain_call ? uintBitsToFloat(Quads(row).at[quad]) : load_quad(arguments.combination.residual, row, quad)) + arguments.combination.scale * values;
}

// With few subgroups on a multiprocessor, only a thread's own independent work hides its waits.
const uint end_batch = plain_call && tile_tokens >= 64 ? 4 : 1;

void store_sums(uvec2 slot, uint quad, vec4 values) {
  const Wide row = row_of(arguments.result, slot.x, slot.y);
  if (has_half_results) {
    Pairs(row).at[quad] = pack_halves(values);
  } else {
    store_quad(arguments.result, row, quad, values);
  }
}

void finish_tile(Tile tile) {
  if (thread_index() < tile_tokens) {
    const uvec2 slot = tile_slots[thread_index()];
    const Wide factor = given(arguments.factors) ? row_of(arguments.factors, slot.x, slot.y) : Wide(0);
    tile_factors[thread_index()] = uintBitsToFloat(word_or(floatBitsToUint(1.0), factor, 0, arguments.result.data));
  }
  // A thread keeps its quad, and takes every nth token.
  const uint row_quads = tile_outputs() / 4;
  const uint own = thread_index() & (row_quads - 1);
  const uint other = own + tile_rows / 4 - row_quads;
  const uint quad = tile.row_block * row_quads + own;
  const uint row_shift = findLSB(row_quads);
  const uint stride = threads >> row_shift;
  const Terms terms = terms_of(tile.expert, quad);
  for (uint first = 0; first < tile.count; first += pass_tokens) {
    spill_sums(first / pass_tokens);
    barrier();
    const uint end = quad * 4 < arguments.result.columns ? min(pass_tokens, tile.count - first) : 0;
    for (uint start = thread_index() >> row_shift; start < end; start += end_batch * stride) {
      uint places[end_batch];
      uvec2 slots[end_batch];
      vec4 values[end_batch];
      [[unroll]] for (uint i = 0; i < end_batch; ++i) {
        places[i] = start + i * stride < end ? start + i * stride : start;
        slots[i] = tile_slots[first + places[i]] + uvec2(0, tile.part);
        values[i] = tile_factors[first + places[i]] * unscale(uintBitsToFloat(scratch[places[i] * sum_pitch + own]), own * 4);
        values[i] = values[i] * terms.scales.x + terms.first_bias;
      }
      if (is_gated()) {
        [[unroll]] for (uint i = 0; i < end_batch; ++i) {
          const vec4 up = tile_factors[first + places[i]] * unscale(uintBitsToFloat(scratch[places[i] * sum_pitch + other]), other * 4);
          values[i] = activate(arguments.gating, values[i], up * terms.scales.y + terms.second_bias);
        }
      }
      if (given(arguments.combination.residual)) {
        [[unroll]] for (uint i = 0; i < end_batch; ++i) values[i] = with_residual(slots[i].x, quad, values[i]);
      }
      [[unroll]] for (uint i = 0; i < end_batch; ++i) {
        if (start + i * stride < end) store_sums(slots[i], quad, tile.expert < arguments.slots.experts ? values[i] : vec4(0));
      }
    }
    barrier();
  }
}
