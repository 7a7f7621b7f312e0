// What the direct and wide kernels have around their weights: the tokens' way through shared memory, and the sums.
// The including file defines strips, tile_rows, stage_words and unscale, and fills loaded_tokens.

const uint matrix_words = matrix_k / row_lanes / 4;
const uint token_matrices = tile_tokens / matrix_m;
const uint stage_quads = stage_words * row_lanes / 2;
const uint token_loads = (tile_tokens * stage_quads + threads - 1) / threads;

// Two stages of tokens take turns. Afterwards the same memory holds the sums.
const uint pitch = stage_quads + 1;
const uint stage_entries = tile_tokens * pitch;
const uint pass_tokens = tile_tokens < 32 ? 16 : 32;
const uint sum_pitch = tile_rows / 4 + 2;
const uint sum_entries = pass_tokens * sum_pitch;
shared uvec4 scratch[2 * stage_entries > sum_entries ? 2 * stage_entries : sum_entries];

Wide token_sources[token_loads];
uvec4 loaded_tokens[token_loads];

vec4 unscale(vec4 values, uint row);

#include "strip_sums.glsl"
#include "tile_frame.glsl"

void find_token_sources() {
  [[unroll]] for (uint i = 0; i < token_loads; ++i) {
    const uvec2 slot = tile_slots[min((i * threads + thread_index()) / stage_quads, tile_tokens - 1)];
    token_sources[i] = advance(row_of(arguments.x, slot.x, slot.y), thread_index() % stage_quads * 16);
  }
}

uint first_entry_of(uint stage) { return stage % 2 * stage_entries; }

void share_tokens(uint stage) {
  [[unroll]] for (uint i = 0; i < token_loads; ++i) {
    const uint place = (i * threads + thread_index()) / stage_quads;
    if ((i + 1) * threads <= tile_tokens * stage_quads || place < tile_tokens) {
      scratch[first_entry_of(stage) + place * pitch + thread_index() % stage_quads] = loaded_tokens[i];
    }
  }
}
