// The matmul for many tokens: a workgroup multiplies up to tile_tokens slots of one expert by tile_rows rows
// of weights, half of them up rows if there are any. Each sum runs through its row in order, whatever the
// tile, so a token's bits do not depend on the batch.
//
// In each step, a thread decodes one run into shared memory, and loads the next one while all multiply.
// The including file supplies the main loop:
//
//   clear_sums()
//   stage_weights(Run, row, run of the step)
//   accumulate(tokens in the tile)
//   spill_sums(pass)      the sums of pass_tokens tokens, to scratch
//   needs_second_try()    after a pass through the row; it may have changed how weights are scaled
//   unscale(sums, row)

shared uint tile_slots[tile_tokens];

const uint token_loads = (tile_tokens * token_quads + threads - 1) / threads;

Wide weight_source;
Wide token_sources[token_loads];
Fetched loaded_weights;
uvec4 loaded_tokens[token_loads];

uint weight_row() { return thread_index() / step_runs; }

// A run past the end repeats the last one, and meets activations of 0.
uint weight_run(uint step) {
  return min(step * step_runs + thread_index() % step_runs, (arguments.first.columns - 1) / run_values);
}

void load_step(uint step) {
  loaded_weights = fetch_run(weight_source, arguments.row_bytes, weight_run(step));
  [[unroll]] for (uint i = 0; i < token_loads; ++i) loaded_tokens[i] = InputQuads(token_sources[i]).at[step * token_quads];
}

void multiply(uint count, uint first_step, uint end_step) {
  load_step(first_step);
  for (uint step = first_step; step < end_step; ++step) {
    stage_weights(unpack_run(loaded_weights, arguments.first.columns, weight_run(step)), weight_row(),
                  thread_index() % step_runs);
    [[unroll]] for (uint i = 0; i < token_loads; ++i) {
      const uint index = i * threads + thread_index();
      if ((i + 1) * threads <= tile_tokens * token_quads || index < tile_tokens * token_quads) {
        scratch[first_token_entry + index / token_quads * pitch + index % token_quads] = loaded_tokens[i];
      }
    }
    barrier();
    load_step(min(step + 1, end_step - 1));
    accumulate(count);
    barrier();
  }
}

void find_sources(uint expert, uint first_row, uint outputs) {
  const uint row = min(first_row + weight_row() % outputs, arguments.result.columns - 1);
  weight_source = weight_row() < outputs ? row_of(arguments.first, expert, row) : row_of(arguments.second, expert, row);
  [[unroll]] for (uint i = 0; i < token_loads; ++i) {
    const uint index = i * threads + thread_index();
    const uint slot = tile_slots[min(index / token_quads, tile_tokens - 1)];
    const Wide start = row_of(arguments.x, slot / arguments.slots.top_k, slot % arguments.slots.top_k);
    token_sources[i] = advance(start, index % token_quads * 16);
  }
}

void main() {
  const uint row_block = group_index() % arguments.row_blocks;
  const uint part = group_index() / arguments.row_blocks % arguments.parts;
  const uint tile = group_index() / arguments.row_blocks / arguments.parts;
  const bool sorted = given(arguments.tiles);
  uvec4 entry = uvec4(0, tile * tile_tokens, min(tile_tokens, arguments.slots.tokens - tile * tile_tokens), 0);
  if (sorted) entry = InputQuads(arguments.tiles).at[tile];
  const uint expert = entry.x;
  const uint count = entry.z;
  if (count == 0) return;
  if (thread_index() < tile_tokens) {
    const uint place = entry.y + min(thread_index(), count - 1);
    tile_slots[thread_index()] = sorted ? InputWords(arguments.order).at[place] : place;
  }
  barrier();

  const uint outputs = is_gated() ? tile_rows / 2 : tile_rows;
  const uint steps = divide_up(arguments.first.columns, step_runs * run_values);
  const uint part_steps = divide_up(steps, arguments.parts);
  const uint end_step = expert < arguments.slots.experts ? min((part + 1) * part_steps, steps) : 0;
  find_sources(expert, row_block * outputs, outputs);
  do {
    clear_sums();
    if (part * part_steps < end_step) multiply(count, part * part_steps, end_step);
  } while (needs_second_try());

  const uint row_shift = findLSB(outputs / 4);
  for (uint first = 0; first < count; first += pass_tokens) {
    spill_sums(first / pass_tokens);
    barrier();
    for (uint index = thread_index(); index < min(pass_tokens, count - first) << row_shift; index += threads) {
      const uint place = index >> row_shift;
      const uint own = index - (place << row_shift);
      const uint quad = row_block * outputs / 4 + own;
      if (quad * 4 >= arguments.result.columns) continue;
      const uint slot = tile_slots[first + place];
      const uint token = slot / arguments.slots.top_k;
      const uint choice = slot % arguments.slots.top_k;
      float factor = 1;
      if (given(arguments.factors)) factor = uintBitsToFloat(InputWords(row_of(arguments.factors, token, choice)).at[0]);
      const uint other = own + (tile_rows - outputs) / 4;
      finish_slot(token, choice + part, expert, quad,
                  factor * unscale(uintBitsToFloat(scratch[place * sum_pitch + own]), own * 4),
                  factor * unscale(uintBitsToFloat(scratch[place * sum_pitch + other]), other * 4));
    }
    barrier();
  }
}
