// The lists of select_blocks, with a workgroup for each token. No score is negative, so their bits are in their
// order, and each of four passes settles a byte of the lowest score that is kept.
#version 450
#define ARGUMENTS SelectionArguments
#include "sparse.glsl"

shared uint counts[256];
shared uint sixteens[16];
shared uvec2 passing[threads];  // of each thread's stretch: the scores above the cut, and those at it

uint cut = 0;
uint ties;  // how many with just that score are kept

void settle(InputWords scores, uint whole, uint shift) {
  for (uint digit = thread_index(); digit < 256; digit += threads) counts[digit] = 0;
  barrier();
  for (uint block = thread_index(); block < whole; block += threads) {
    const uint digit = (scores.at[block] ^ cut) >> shift;
    if (digit < 256) atomicAdd(counts[digit], 1);
  }
  barrier();
  if (thread_index() < 16) {
    uint sum = 0;
    for (uint i = 0; i < 16; ++i) sum += counts[16 * thread_index() + i];
    sixteens[thread_index()] = sum;
  }
  barrier();
  uint digit = 255;
  for (; digit > 15 && sixteens[digit / 16] < ties; digit -= 16) ties -= sixteens[digit / 16];
  for (; digit > 0 && counts[digit] < ties; --digit) ties -= counts[digit];
  cut |= digit << shift;
  barrier();
}

void main() {
  const uint token = arguments.first_token + group_index();
  Words list = Words(row_of(arguments.blocks, token));
  const uint whole = whole_blocks(token);
  const bool has_tail = length_of(token) % arguments.queries.block_tokens != 0;
  const uint kept = min(whole, arguments.top_k);
  for (uint entry = (kept == whole ? 0 : kept) + thread_index(); entry <= arguments.top_k; entry += threads) {
    list.at[entry] = entry < kept ? entry : entry == kept && has_tail ? whole : ~0u;
  }
  if (kept == whole) return;

  InputWords scores = InputWords(advance(arguments.scores, Wide(arguments.score_bytes, 0), group_index()));
  ties = kept;
  for (uint pass = hidden_zero; pass < 4; ++pass) settle(scores, whole, 24 - 8 * pass);

  const uint first = thread_index() * divide_up(whole, threads);
  const uint end = min(first + divide_up(whole, threads), whole);
  uvec2 passed = uvec2(0);
  for (uint block = first; block < end; ++block) passed += uvec2(scores.at[block] > cut, scores.at[block] == cut);
  passing[thread_index()] = passed;
  barrier();
  passed = uvec2(0);
  for (uint thread = 0; thread < thread_index(); ++thread) passed += passing[thread];
  for (uint block = first; block < end; ++block) {
    const uint bits = scores.at[block];
    if (bits > cut || (bits == cut && passed.y < ties)) list.at[passed.x + min(passed.y, ties)] = block;
    passed += uvec2(bits > cut, bits == cut);
  }
}
