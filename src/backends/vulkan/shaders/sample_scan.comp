// The first shader of sample, which spreads over the whole device: a workgroup of 32 threads adjusts one tile
// of logits and sums it up. Masses are added as integers, whose order does not matter.
#version 450
#define ARGUMENTS SampleArguments
#include "common.glsl"
#include "sample_row.glsl"

const float mass_unit = float(1 << 23);

shared int given_peak;
shared int peak;
shared int least;
shared int best_score;
shared uint given_mass;
shared uint mass;
shared uint winner;

uint first;
int given_levels[lane_tokens];
int levels[lane_tokens];

float finite_or_zero(uint bits) { return is_finite(level_of(bits)) ? uintBitsToFloat(bits) : 0; }

void adjust() {
  const Wide penalties = given(counts) ? row_of(arguments.penalties, row) : Wide(0);
  const float repetition = setting_or(1, word_or(0, penalties, 0), uint(-lowest_level));
  const float presence = finite_or_zero(word_or(0, penalties, 1));
  const float frequency = finite_or_zero(word_or(0, penalties, 2));
  const uint last = arguments.logits.columns - 1;
  uint biases[lane_tokens];
  int seen[lane_tokens];
  uint allowed[lane_tokens];
  [[unroll]] for (uint i = 0; i < lane_tokens; ++i) {
    const uint token = min(first + 32 * i, last);
    biases[i] = word_or(0, bias, token);
    seen[i] = int(word_or(0, counts, token));
    allowed[i] = word_or(~0u, mask, token / 32);
  }
  const int depth = given(counts) ? min(int(word_or(0, arguments.depths, row)), int(row) + 1) : 0;
  for (int back = 0; back < depth; ++back) {
    const uint draft = word_or(~0u, arguments.drafts, row - back);
    [[unroll]] for (uint i = 0; i < lane_tokens; ++i) {
      if (draft == first + 32 * i && seen[i] < 0x7FFFFFFE) seen[i] += 2;
    }
  }
  [[unroll]] for (uint i = 0; i < lane_tokens; ++i) {
    precise float logit = value_at(levels[i]) + uintBitsToFloat(biases[i]);
    if (seen[i] > 0) logit = logit > 0 ? logit / repetition : logit * repetition;
    if (seen[i] > 1) logit -= presence + float(seen[i] >> 1) * frequency;
    const bool stays = first + 32 * i <= last && (allowed[i] >> thread_index() & 1) != 0;
    levels[i] = stays ? level_of(logit) : -infinite_level;
    if (inverse_temperature != 0) Words(adjusted_logits).at[first + 32 * i] = bits_at(levels[i]);
  }
}

uint own_mass(int own[lane_tokens], int tile_peak) {
  float sum = 0;
  [[unroll]] for (uint i = 0; i < lane_tokens; ++i) sum += chance_of(own[i], tile_peak);
  return uint(round(sum * mass_unit));
}

void main() {
  const uint index = group_index() % arguments.row_tiles;
  first = index * tile_logits + thread_index();
  if (thread_index() == 0) {
    given_peak = peak = best_score = no_level;
    least = infinite_level;
    given_mass = mass = 0;
    winner = ~0u;
  }
  const Wide logits = row_of(arguments.logits, group_index() / arguments.row_tiles);
  [[unroll]] for (uint i = 0; i < lane_tokens; ++i)
    given_levels[i] = levels[i] = level_of(token_word_or(minus_infinity, logits, first + 32 * i));
  open_row(group_index() / arguments.row_tiles);
  if (has_table) adjust();
  ivec3 own = ivec3(no_level, no_level, infinite_level);
  [[unroll]] for (uint i = 0; i < lane_tokens; ++i)
    own = ivec3(max(own.xy, ivec2(given_levels[i], levels[i])), levels[i] >= lowest_level ? min(own.z, levels[i]) : own.z);
  barrier();
  atomicMax(peak, own.y);
  if (has_table) atomicMax(given_peak, own.x);
  if (top_k != 0 || top_p < 1) atomicMin(least, own.z);
  barrier();

  Tile tile = Tile(has_table ? given_peak : peak, 0, peak, 0, least, levels[0], first);
  const bool reports = given(arguments.log_probabilities) || arguments.top_tokens.columns != 0;
  if (top_p < 1 || (reports && !has_table)) atomicAdd(mass, own_mass(levels, tile.peak));
  if (reports && has_table) atomicAdd(given_mass, own_mass(given_levels, tile.given_peak));
  int own_score = no_level;
  [[unroll]] for (uint i = 0; i < lane_tokens; ++i) {
    int score = levels[i];
    if (inverse_temperature != 0 && is_finite(score)) score = score_of(levels[i], tile.peak, first + 32 * i);
    if (score > own_score) {
      own_score = score;
      tile.winner_level = levels[i];
      tile.winner = first + 32 * i;
    }
  }
  atomicMax(best_score, own_score);
  barrier();
  if (own_score == best_score) atomicMin(winner, tile.winner);
  barrier();
  if (tile.winner != winner) return;
  tile.mass = float(mass) / mass_unit;
  tile.given_mass = float(has_table ? given_mass : mass) / mass_unit;
  store_tile(index, tile);
}
