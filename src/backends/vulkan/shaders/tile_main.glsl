// The matmul for many tokens: a workgroup multiplies up to tile_tokens slots of one expert by tile_rows rows
// of weights, half of them up rows if there are any. Each sum runs through its row in order, whatever the
// tile, so a token's bits do not depend on the batch.
//
// In each step, a thread decodes one run into shared memory, and loads the next one while all multiply.
// The including file supplies the main loop:
//
//   begin_first_try()
//   clear_sums()
//   stage_weights(Run, row, run of the step)
//   accumulate(tokens in the tile)
//   needs_second_try()    after a pass through the row; it may have changed how weights are scaled

#include "tile_frame.glsl"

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

void find_sources(Tile tile) {
  weight_source = weight_row_of(tile, weight_row());
  [[unroll]] for (uint i = 0; i < token_loads; ++i) {
    const uint index = i * threads + thread_index();
    const uvec2 slot = tile_slots[min(index / token_quads, tile_tokens - 1)];
    token_sources[i] = advance(row_of(arguments.x, slot.x, slot.y), index % token_quads * 16);
  }
}

void main() {
  begin_first_try();
  const Tile tile = find_tile(group_index());
  if (tile.count == 0) return;
  find_sources(tile);
  const uvec2 steps = steps_of(tile, step_runs * run_values);
  do {
    clear_sums();
    if (steps.x < steps.y) multiply(tile.count, steps.x, steps.y);
  } while (needs_second_try());
  finish_tile(tile);
}
