// How the lanes that share a row of a matrix deal out its runs. In a step each takes a pair, which is 16 words of
// four codes.

layout(constant_id = 7) const uint row_lanes = 4;

const uint step_words = 16;
const uint step_values = row_lanes * step_words * 4;

// A run past the end repeats an earlier one, and meets activations of 0.
uint run_of_lane(uint lane, uint step, uint second) {
  const uint pair = step * row_lanes + lane % row_lanes;
  const uint last = (arguments.first.columns - 1) / run_values;
  return pair_distance != 0 ? run_of_pair(min(pair, last / 2), second) : min(run_of_pair(pair, second), last);
}

// Where a token's values for this word start. If a lane has a row to itself, they are in the order of the row.
uint token_quad(uint step, uint word) {
  return row_lanes == 1 ? run_of_pair(step, word / 8) * 4 + word % 8 / 2 : (step * step_words + word) * row_lanes / 2;
}
