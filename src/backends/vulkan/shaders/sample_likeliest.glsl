// Lists a row's N likeliest tokens. They lie in the N tiles with the highest peaks.

const uint groups = 256;

shared uvec2 best[32];
shared uvec2 last_leader;
shared uint listed;

// An item is a tile, or a token of the best tiles.
uvec2 item_entry(bool of_tokens, uint item) {
  if (!of_tokens) return uvec2(InputWords(tile_address(item)).at[0], item);
  const uint token = best[item / tile_logits].y * tile_logits + item % tile_logits;
  const int level = level_of(token_word_or(0, given_logits, token));
  return token < arguments.logits.columns ? uvec2(level, token) : no_entry;
}

uint rank_in_scratch(uvec2 entry, uint count) {
  uint rank = 0;
  for (uint i = hidden_zero; i < count; ++i) rank += beats(scratch_entry(i), entry) ? 1 : 0;
  return rank;
}

// Puts the best of `count` items into `best`, in order. Only items of the N best groups can reach the leader of
// the last of these, so the list has at most 32 times 32 entries.
void rank_best(bool of_tokens, uint count) {
  const uint ranks = arguments.top_tokens.columns;
  for (uint group = thread_index(); group < groups; group += threads) {
    uvec2 leader = no_entry;
    for (uint item = group; item < count; item += groups) leader = better(leader, item_entry(of_tokens, item));
    set_scratch_entry(group, leader);
  }
  if (thread_index() == 0) {
    last_leader = no_entry;
    listed = 0;
  }
  barrier();
  for (uint group = thread_index(); group < groups; group += threads) {
    const uvec2 leader = scratch_entry(group);
    if (leader != no_entry && rank_in_scratch(leader, groups) == ranks - 1) last_leader = leader;
  }
  barrier();
  for (uint item = thread_index(); item < count; item += threads) {
    const uvec2 entry = item_entry(of_tokens, item);
    if (entry != no_entry && !beats(last_leader, entry)) set_scratch_entry(atomicAdd(listed, 1), entry);
  }
  barrier();
  for (uint i = thread_index(); i < listed; i += threads) {
    const uint rank = rank_in_scratch(scratch_entry(i), listed);
    if (rank < ranks) best[rank] = scratch_entry(i);
  }
  barrier();
}

// Gives each of the first N threads the token of its rank.
uint likeliest() {
  rank_best(false, arguments.row_tiles);
  rank_best(true, min(arguments.top_tokens.columns, arguments.row_tiles) * tile_logits);
  return best[thread_index() % 32].y;
}
