// The second shader of sample. A workgroup finishes a row from the summaries of its tiles, and reads only the
// tiles that can still matter. It either draws the token or lists the likeliest.
#version 450
#define ARGUMENTS SampleArguments
#include "common.glsl"
#include "sample_row.glsl"

#include "sample_group.glsl"

#include "sample_draw.glsl"
#include "sample_likeliest.glsl"

layout(constant_id = 2) const bool lists = false;

const uint unusable_logits = uint(-1);
const uint nothing_allowed = uint(-2);

int given_peak;
float log_total;

uint log_probability_bits(uint token) {
  precise float logarithm = uintBitsToFloat(token_word_or(0, given_logits, token)) - value_at(given_peak) - log_total;
  return int(token) < 0 ? 0x7FC00000u : floatBitsToUint(logarithm);
}

void main() {
  open_row(group_index());
  given_peak = no_level;
  uvec2 greedy = no_entry;
  for_tiles(index) {
    const Tile tile = load_tile(index);
    given_peak = max(given_peak, tile.given_peak);
    greedy = better(greedy, uvec2(tile.peak, tile.winner));
  }
  greedy = group_best(greedy);
  const int row_peak = int(greedy.x);
  given_peak = has_table ? group_peak(given_peak) : row_peak;
  const bool usable = is_finite(given_peak);
  if (lists || given(arguments.log_probabilities)) log_total = log(row_mass(true, given_peak));

  if (lists) {
    const uint token = usable ? likeliest() : unusable_logits;
    if (thread_index() >= arguments.top_tokens.columns) return;
    Words(row_of(arguments.top_tokens, row)).at[thread_index()] = token;
    Words(row_of(arguments.top_log_probabilities, row)).at[thread_index()] = log_probability_bits(token);
    return;
  }
  uint token = greedy.y;
  if (!usable || !is_finite(row_peak)) {
    token = usable && row_peak < 0 ? nothing_allowed : unusable_logits;
  } else if (inverse_temperature != 0) {
    token = draw(row_peak);
  }
  if (thread_index() != 0) return;
  Words(arguments.tokens).at[row] = token;
  if (given(arguments.log_probabilities)) Words(arguments.log_probabilities).at[row] = log_probability_bits(token);
  if (int(token) < 0 || given(arguments.drafts)) return;
  const int count = int(word_or(0x7FFFFFFF, counts, token));
  if (count < 0x7FFFFFFE) Words(counts).at[token] = count + 2;
}
