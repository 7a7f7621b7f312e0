// The start and the end of a tile kernel: which slots and rows a workgroup has, and what becomes of its sums.
// The including file defines tile_rows, pass_tokens, scratch and its sum_pitch, and:
//
//   spill_sums(pass)      the sums of pass_tokens tokens, to scratch
//   unscale(sums, row)

struct Tile {
  uint expert;
  uint count;  // of slots; 0 in a gap of the list
  uint row_block;
  uint part;
};

// The token and the choice. Places past the count repeat the last one.
shared uvec2 tile_slots[tile_tokens];
shared float tile_factors[tile_tokens];

uint tile_outputs() { return is_gated() ? tile_rows / 2 : tile_rows; }

Tile find_tile() {
  const uint number = group_index() / arguments.row_blocks / arguments.parts;
  const bool sorted = given(arguments.tiles);
  uvec4 entry = uvec4(0, 0, arguments.slots.tokens, 0);
  if (sorted) entry = InputQuads(arguments.tiles).at[number / arguments.turns];
  const uint skipped = min((sorted ? number % arguments.turns : number) * tile_tokens, entry.z);
  const Tile tile = Tile(entry.x, min(entry.z - skipped, tile_tokens), group_index() % arguments.row_blocks,
                         group_index() / arguments.row_blocks % arguments.parts);
  if (thread_index() < tile_tokens && tile.count != 0) {
    const uint place = entry.y + skipped + min(thread_index(), tile.count - 1);
    const uint slot = sorted ? InputWords(arguments.order).at[place] : place;
    tile_slots[thread_index()] = uvec2(slot / arguments.slots.top_k, slot % arguments.slots.top_k);
  }
  barrier();
  return tile;
}

// The first step and the end, for steps of this many values. Empty slots have none.
uvec2 steps_of(Tile tile, uint step_values) {
  const uint steps = divide_up(arguments.first.columns, step_values);
  const uint part_steps = divide_up(steps, arguments.parts);
  return uvec2(tile.part * part_steps, tile.expert < arguments.slots.experts ? min((tile.part + 1) * part_steps, steps) : 0);
}

Wide weight_row_of(Tile tile, uint own) {
  const bool up = own >= tile_outputs();
  const uint row = min(tile.row_block * tile_outputs() + own - (up ? tile_outputs() : 0), arguments.result.columns - 1);
  const Wide matrix = advance(up ? arguments.second.data : arguments.first.data, up ? arguments.second.stride0 : arguments.first.stride0, tile.expert);
  return advance(matrix, up ? arguments.second.stride1 : arguments.first.stride1, row);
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
  for (uint first = 0; first < tile.count; first += pass_tokens) {
    spill_sums(first / pass_tokens);
    barrier();
    const uint places = quad * 4 < arguments.result.columns ? min(pass_tokens, tile.count - first) : 0;
    for (uint place = thread_index() >> row_shift; place < places; place += threads >> row_shift) {
      const uvec2 slot = tile_slots[first + place];
      const float factor = tile_factors[first + place];
      finish_slot(slot.x, slot.y + tile.part, tile.expert, quad,
                  factor * unscale(uintBitsToFloat(scratch[place * sum_pitch + own]), own * 4),
                  factor * unscale(uintBitsToFloat(scratch[place * sum_pitch + other]), other * 4));
    }
    barrier();
  }
}
