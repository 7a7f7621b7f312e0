// accept_drafts. A thread takes one sequence.
#version 450
#define ARGUMENTS AcceptArguments
#include "common.glsl"

int entry(Wide words, int index) { return int(InputWords(advance(words, 4 * uint(index))).at[0]); }
void set_entry(Wide words, int index, int value) { Words(advance(words, 4 * uint(index))).at[0] = uint(value); }

int start_of(int sequence) {
  const int count = int(arguments.token_count);
  const int start = entry(arguments.starts, min(sequence, int(arguments.sequences) - 1));
  return sequence < arguments.sequences ? clamp(start, 0, count) : count;
}

void count_draws(int sequence, int first, int last) {
  const uint row = uint(entry(arguments.counts.rows, sequence));
  if (row >= arguments.counts.count) return;
  const Wide counts = row_of(arguments.counts.entries, row);
  for (int token = first; token <= last; ++token) {
    const uint draw = uint(entry(arguments.draws, token));
    if (draw >= arguments.counts.entries.columns) continue;
    const int count = int(Words(advance(counts, 4 * draw)).at[0]);
    if (count < 0x7FFFFFFE) set_entry(counts, int(draw), count + 2);
  }
}

void main() {
  const int sequence = int(group_index() * threads + thread_index());
  if (sequence >= arguments.sequences) return;
  const int first = start_of(sequence);
  const int end = start_of(sequence + 1);
  int last = -1;
  int draw = -1;
  for (int token = first; token < end; ++token) {
    if (token != first && (draw < 0 || draw != entry(arguments.tokens, token))) break;
    last = token;
    draw = entry(arguments.draws, token);
  }
  set_entry(arguments.rows, sequence, last);
  set_entry(arguments.next_tokens, sequence, draw);
  for (uint row = 0; row < arguments.table_rows; ++row) {
    int value = -1;
    if (last >= 0) value = entry(row_of(arguments.table, row), last);
    set_entry(row_of(arguments.chosen, row), sequence, value);
  }
  if (arguments.counts.count != 0) count_draws(sequence, first, last);
}
