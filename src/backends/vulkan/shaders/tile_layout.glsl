// The shared memory of a tile kernel, whose main loop has defined tile_rows, step_runs and run_quads.
// While it multiplies, each row of weights and then each token has `pitch` entries. Afterwards the same
// memory holds the sums, `pass_tokens` tokens at a time.

const uint token_quads = step_runs * run_quads;
const uint pitch = token_quads + 1;  // odd, so that neighbouring rows start in different banks
const uint first_token_entry = tile_rows * pitch;
const uint sum_pitch = tile_rows / 4 + 1;
const uint operand_entries = (tile_rows + tile_tokens) * pitch;
const uint sum_entries = pass_tokens * sum_pitch;
shared uvec4 scratch[operand_entries > sum_entries ? operand_entries : sum_entries];
