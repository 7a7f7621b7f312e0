// Attention on cooperative matrices. Each subgroup owns matrix_m rows, and all share the keys and values.
// With large heads, several subgroups share their rows. Each then holds some columns of the queries and of the
// results, they add up their parts of the scores, and the values take the place of the keys.
//
// Which thread holds which element of a matrix is not known, so a row's maximum is costly. The weights are
// therefore relative to an old peak, which is raised only when a score passes it by far, and a product with
// ones sums them.
#version 450
#include "matrix_extensions.glsl"

#include "attention_items.glsl"
#include "matrices.glsl"

layout(constant_id = 2) const uint head_size = 128;  // padded
layout(constant_id = 6) const uint row_subgroups = 4;
layout(constant_id = 7) const uint block_keys = 64;
// type_q8_0, the type of 16-bit keys and values that are aligned to 16 bytes, and otherwise type_f32.
layout(constant_id = 8) const uint cache_type = 1;
layout(constant_id = 9) const uint column_subgroups = 1;
// Padded. In latent attention, the values and these columns after them are what the queries meet.
layout(constant_id = 10) const uint rotary_size = 0;
// Whether a lane has the same elements of a matrix of sums as of a left one. Then the weights stay in registers.
layout(constant_id = 13) const bool keeps_weights = false;
layout(constant_id = 15) const uint subgroup_size = 32;

const bool shares_rows = column_subgroups > 1;
const bool latent = rotary_size != 0;

const float peak_slack = 8;  // weights stay below 2^8

const uint tile_rows = row_subgroups * matrix_m;
const uint row_entries = head_size / 8;
const uint query_entries = row_entries + rotary_size / 8;
const uint pitch = query_entries + 1;
const uint first_value_entry = shares_rows ? 0 : block_keys * pitch;
const uint operand_entries = first_value_entry + block_keys * pitch;
// After the keys and values, each subgroup has room for its weights, or for one matrix of floats.
const uint float_pitch = matrix_n / 4 + 1;
const uint weight_pitch = block_keys / 8 + 1;
const uint own_entries = matrix_m * (!keeps_weights && weight_pitch > float_pitch ? weight_pitch : float_pitch);
// Then come the subgroups' parts of the scores. At the start, the queries pass through it all.
const uint subgroups = row_subgroups * column_subgroups;
const uint first_part_entry = operand_entries + subgroups * own_entries;
const uint part_pitch = block_keys / 4 + 1;
const uint part_entries = shares_rows ? matrix_m * part_pitch : 0;
const uint used_entries = first_part_entry + subgroups * part_entries;
shared uvec4 scratch[used_entries > tile_rows * pitch ? used_entries : tile_rows * pitch];
shared vec2 summaries[subgroups * matrix_m];

const uint pass_keys = threads / row_entries;  // head_size is a power of two
const uint loads = block_keys / pass_keys;
const uint key_matrices = block_keys / matrix_n;
const uint size_matrices = head_size / matrix_n / column_subgroups;
const uint query_matrices = (head_size + rotary_size) / matrix_k / column_subgroups;

uvec4 loaded[latent ? loads + 1 : loads];  // eight values each; of Q8_0, the word with their scale and the three with their codes
uint late_blocks = 0;  // bit i says whether the block of loaded[i] starts late
LeftMatrix queries[query_matrices];
SumMatrix sums[size_matrices];
LeftMatrix kept_weights[key_matrices];
SumMatrix totals;
SumMatrix peaks;
float own_peak = no_peak;  // of the row with this thread's number in the subgroup

// lavapipe's subgroups are in step anyway, and it takes their barriers for the workgroup's.
void sync_subgroup() {
  if (!in_software) subgroupBarrier();
  subgroupMemoryBarrierShared();
}

// Of the subgroup's columns, in a query and in a value.
uint query_entry() { return gl_SubgroupID % column_subgroups * query_matrices * matrix_k / 8; }
uint value_entry() { return gl_SubgroupID % column_subgroups * size_matrices * matrix_n / 8; }
uint own_entry() { return operand_entries + gl_SubgroupID * own_entries; }
uint own_row_entry() { return own_entry() + gl_SubgroupInvocationID * float_pitch; }

uvec2 to_halves(vec4 values) { return uvec2(packFloat2x16(f16vec2(values.xy)), packFloat2x16(f16vec2(values.zw))); }

uvec4 load_halves(View view, Wide row, uint entry, float factor) {
  return uvec4(to_halves(factor * load_quad(view, row, 2 * entry)), to_halves(factor * load_quad(view, row, 2 * entry + 1)));
}

Wide seen_row(View view, Item item, uint key) {
  const uint seen = nearest_seen(item, key);
  return key_row(view, item, page_of(item, seen), seen);
}

uint first_page(Item item, uint block) { return page_of(item, block * block_keys); }

// Of Q8_0, where the entry's block starts.
Wide entry_in(Wide row, uint entry) { return cache_type == type_q8_0 ? block_in(row, entry / 4) : advance(row, entry * 16); }

void load_entry(uint i, Wide base, uint offset, uint entry) {
  if (cache_type == type_q8_0) {
    const Wide address = advance(base, offset);
    InputWords words = InputWords(first_word_of(address));
    const uint quad = entry % 4 * 2;
    loaded[i] = uvec4(words.at[0], words.at[quad], words.at[quad + 1], words.at[quad + 2]);
    late_blocks = bitfieldInsert(late_blocks, uint(starts_late(address)), int(i), 1);
  } else {
    loaded[i] = InputQuads(base).at[offset / 16];
  }
}

// A thread has at most one entry of a block's rotated parts.
bool has_rotary_entry() { return latent && thread_index() < block_keys * 8; }
Wide rotary_row(Item item, uint block) { return seen_row(arguments.k, item, block * block_keys + thread_index() / 8); }

// Columns past the end repeat the last ones: they meet queries of 0, or are not stored.
void start_loading(View view, Item item, uint block, uint page) {
  if (cache_type == type_f32) return;
  const uint entry = min(thread_index() % row_entries, view.columns / 8 - 1);
  const uint begin = block * block_keys;
  const uint first_key = begin + thread_index() / row_entries;
  const bool in_one_page = !paged || block_keys <= 1u << arguments.paging.page_shift;
  const bool is_near = view.stride1.y == 0 && view.stride1.x < 1u << 24;
  if (in_one_page && is_near && begin >= first_seen(item) && begin + block_keys <= item.keys) {
    const Wide address = entry_in(key_row(view, item, page, first_key), entry);
    [[unroll]] for (uint i = 0; i < loads; ++i) load_entry(i, address, i * pass_keys * view.stride1.x, entry);
  } else {
    [[unroll]] for (uint i = 0; i < loads; ++i) load_entry(i, entry_in(seen_row(view, item, first_key + i * pass_keys), entry), 0, entry);
  }
  if (!has_rotary_entry()) return;
  const uint rotary_entry = min(thread_index() % 8, arguments.k.columns / 8 - 1);
  load_entry(loads - 1 + uint(latent), entry_in(rotary_row(item, block), rotary_entry), 0, rotary_entry);
}

// Four codes times their scale, with one rounding. As f16, the raised codes are 1152 + code.
uvec2 scaled_codes(uint codes, float16_t scale) {
  const uvec2 pairs = uvec2(codes & 0xFFFF, codes >> 16);
  const uvec2 raised = ((pairs | pairs << 8) & 0x00FF00FFu) ^ 0x64806480u;
  precise f16vec4 centred = f16vec4(unpackFloat2x16(raised.x), unpackFloat2x16(raised.y)) - float16_t(1152);
  return uvec2(packFloat2x16(centred.xy * scale), packFloat2x16(centred.zw * scale));
}

uvec4 loaded_halves(uint i) {
  const uvec4 bits = loaded[i];
  if (cache_type == type_f16) return bits;
  if (cache_type != type_q8_0) return uvec4(to_halves(unpack_bfloats(bits.xy)), to_halves(unpack_bfloats(bits.zw)));
  const bool late = (late_blocks >> i & 1) != 0;
  const float16_t scale = unpackFloat2x16(scale_bits(bits.x, late)).x;
  return uvec4(scaled_codes(quad_codes(bits.y, bits.z, late), scale), scaled_codes(quad_codes(bits.z, bits.w, late), scale));
}

void finish_loading(View view, Item item, uint block, uint first_entry) {
  if (cache_type == type_f32) {
    [[dont_unroll]] for (uint index = thread_index(); index < block_keys * row_entries; index += threads) {
      const Wide row = seen_row(view, item, block * block_keys + index / row_entries);
      scratch[first_entry + index / row_entries * pitch + index % row_entries] = load_halves(view, row, index % row_entries, 1);
    }
  } else {
    [[unroll]] for (uint i = 0; i < loads; ++i) {
      scratch[first_entry + (i * pass_keys + thread_index() / row_entries) * pitch + thread_index() % row_entries] = loaded_halves(i);
    }
  }
  if (has_rotary_entry()) {
    scratch[thread_index() / 8 * pitch + row_entries + thread_index() % 8] =
        cache_type == type_f32 ? load_halves(arguments.k, rotary_row(item, block), thread_index() % 8, 1) : loaded_halves(loads - 1 + uint(latent));
  }
  barrier();
}

// The matrix whose row r, which thread r gives, is first + step * column.
SumMatrix matrix_of_rows(float first, float step) {
  sync_subgroup();
  for (uint i = 0; gl_SubgroupInvocationID < matrix_m && i < matrix_n / 4; ++i) {
    scratch[own_row_entry() + i] = floatBitsToUint(first + step * (4 * i + vec4(0, 1, 2, 3)));
  }
  sync_subgroup();
  SumMatrix matrix;
  coopMatLoad(matrix, scratch, own_entry(), float_pitch, by_rows);
  sync_subgroup();
  return matrix;
}

void spill(SumMatrix matrix) {
  sync_subgroup();
  coopMatStore(matrix, scratch, own_entry(), float_pitch, by_rows);
  sync_subgroup();
}

// Each row decides for itself, so that its bits do not depend on its neighbours.
void raise_peaks(SumMatrix largest) {
  spill(largest);
  float peak = own_peak;
  for (uint i = 0; gl_SubgroupInvocationID < matrix_m && i < matrix_n / 4; ++i) {
    peak = max(peak, largest_of(uintBitsToFloat(scratch[own_row_entry() + i])));
  }
  if ((peak - own_peak) * arguments.scale > peak_slack) own_peak = peak;
  const SumMatrix raised = matrix_of_rows(own_peak, 0);
  SumMatrix rescales = peaks - raised;
  [[unroll]] for (int i = 0; i < rescales.length(); ++i) rescales[i] = exp2(rescales[i] * arguments.scale);
  peaks = raised;
  totals = totals * rescales;
  [[unroll]] for (uint j = 0; j < size_matrices; ++j) sums[j] = sums[j] * rescales;
}

void score_keys(out SumMatrix scores[key_matrices]) {
  [[unroll]] for (uint j = 0; j < key_matrices; ++j) scores[j] = SumMatrix(0);
  [[unroll]] for (uint i = 0; i < query_matrices + hidden_zero; ++i) {
    [[unroll]] for (uint j = 0; j < key_matrices; ++j) {
      RightMatrix keys;
      coopMatLoad(keys, scratch, j * matrix_n * pitch + query_entry() + i * matrix_k / 8, pitch, by_columns);
      scores[j] = coopMatMulAdd(queries[i], keys, scores[j]);
    }
  }
}

void share_part_of_scores() {
  SumMatrix scores[key_matrices];
  score_keys(scores);
  [[unroll]] for (uint j = 0; j < key_matrices; ++j) {
    coopMatStore(scores[j], scratch, first_part_entry + gl_SubgroupID * part_entries + j * matrix_n / 4, part_pitch, by_rows);
  }
}

void add_up_parts(out SumMatrix scores[key_matrices]) {
  const uint first = first_part_entry + gl_SubgroupID / column_subgroups * column_subgroups * part_entries;
  [[unroll]] for (uint j = 0; j < key_matrices; ++j) {
    scores[j] = SumMatrix(0);
    [[unroll]] for (uint i = 0; i < column_subgroups; ++i) {
      SumMatrix part;
      coopMatLoad(part, scratch, first + i * part_entries + j * matrix_n / 4, part_pitch, by_rows);
      scores[j] = scores[j] + part;
    }
  }
}

// `ends` are those of the subgroup's first and last row, relative to the block.
void weigh_keys(ivec2 ends, int own_end) {
  SumMatrix scores[key_matrices];
  if (shares_rows) {
    add_up_parts(scores);
  } else {
    score_keys(scores);
  }
  if (ends.x < int(block_keys) || ends.y > int(arguments.window)) {
    const int bound = int(block_keys);
    const SumMatrix to_end = matrix_of_rows(clamp(own_end, 0, bound), -1);
    const SumMatrix to_start = matrix_of_rows(clamp(max(own_end, 0) - int(arguments.window), 0, bound), -1);
    [[unroll]] for (uint j = 0; j < key_matrices; ++j) {
      [[unroll]] for (int i = 0; i < to_end.length(); ++i) {
        if (to_end[i] <= j * matrix_n || to_start[i] > j * matrix_n) scores[j][i] = hidden_score;
      }
    }
  }
  SumMatrix largest = scores[0];
  float excess = 0;
  [[unroll]] for (int i = 0; i < largest.length(); ++i) {
    [[unroll]] for (uint j = 1; j < key_matrices; ++j) largest[i] = max(largest[i], scores[j][i]);
    excess = max(excess, largest[i] - peaks[i]);
  }
  if (subgroupAny(excess * arguments.scale > peak_slack)) raise_peaks(largest);
  [[unroll]] for (uint j = 0; j < key_matrices; ++j) {
    [[unroll]] for (int i = 0; i < largest.length(); ++i) scores[j][i] = exp2((scores[j][i] - peaks[i]) * arguments.scale);
    if (keeps_weights) {
      [[unroll]] for (int i = 0; i < largest.length(); ++i) kept_weights[j][i] = float16_t(scores[j][i]);
    } else {
      coopMatStore(HalfSumMatrix(scores[j]), scratch, own_entry() + j * matrix_n / 8, weight_pitch, by_rows);
    }
  }
}

void add_values() {
  [[unroll]] for (uint i = 0; i < block_keys / matrix_k + hidden_zero; ++i) {
    LeftMatrix weights;
    if (keeps_weights) {
      weights = kept_weights[i];
    } else {
      coopMatLoad(weights, scratch, own_entry() + i * matrix_k / 8, weight_pitch, by_rows);
    }
    totals = coopMatMulAdd(weights, RightMatrix(1), totals);
    [[unroll]] for (uint j = 0; j < size_matrices; ++j) {
      RightMatrix values;
      coopMatLoad(values, scratch, first_value_entry + i * matrix_k * pitch + value_entry() + j * matrix_n / 8, pitch, by_rows);
      sums[j] = coopMatMulAdd(weights, values, sums[j]);
    }
  }
}

void store_rows(Item item, uint first_row) {
  spill(totals);
  const uint first_summary = gl_SubgroupID * matrix_m;
  if (gl_SubgroupInvocationID < matrix_m) {
    summaries[first_summary + gl_SubgroupInvocationID] = vec2(own_peak, uintBitsToFloat(scratch[own_row_entry()].x));
  }
  sync_subgroup();
  // A lane has the same rows in every pass.
  const uint quads = matrix_n / 4;
  const uint turn_rows = subgroup_size / quads;
  const uint turns = (matrix_m + turn_rows - 1) / turn_rows;
  Ending endings[turns];
  [[unroll]] for (uint i = 0; i < turns; ++i) {
    const uint row = min(i * turn_rows + gl_SubgroupInvocationID / quads, matrix_m - 1);
    if (!given(arguments.partials)) endings[i] = ending_of(item, first_row + row, summaries[first_summary + row]);
  }
  [[dont_unroll]] for (uint pass = 0; pass < size_matrices && value_entry() * 8 + pass * matrix_n < arguments.result.columns; ++pass) {
    [[unroll]] for (uint j = 0; j < size_matrices; ++j) {
      if (j == pass) spill(sums[j]);
    }
    const uint quad = value_entry() * 2 + pass * quads + gl_SubgroupInvocationID % quads;
    [[unroll]] for (uint i = 0; i < turns; ++i) {
      const uint row = i * turn_rows + gl_SubgroupInvocationID / quads;
      if (row >= matrix_m || first_row + row >= item.rows || quad * 4 >= arguments.result.columns) continue;
      const vec4 sum = uintBitsToFloat(scratch[own_entry() + row * float_pitch + gl_SubgroupInvocationID % quads]);
      if (given(arguments.partials)) {
        store_partial(first_row + row, quad, sum, summaries[first_summary + row]);
      } else {
        store_result(endings[i], quad, sum);
      }
    }
  }
}

// `entries` of each row, from `first_entry` on. A thread stays in one row, so that only its first load waits for memory.
void share_queries(Item item, View view, uint first_entry, uint entries) {
  const uint rows = divide_up(item.rows, matrix_m) * matrix_m;
  const uint shift = findMSB(threads) - findMSB(2 * rows - 1);
  const uint row = thread_index() >> shift;
  const Wide source = head_row(view, item, row);
  const uint count = divide_up(entries, 1u << shift);
  const uint first = (thread_index() - (row << shift)) * count;
  for (uint entry = first; row < rows && entry < min(first + count, entries); ++entry) {
    scratch[row * pitch + first_entry + entry] = load_halves(view, source, entry, arguments.query_sign);
  }
}

void main() {
  const Item item = find_item(group_index() / arguments.splits);
  if (is_idle(item)) return;
  const uvec2 blocks = blocks_of(item, group_index() % arguments.splits, block_keys);
  const uint first_row = gl_SubgroupID / column_subgroups * matrix_m;
  const bool has_rows = first_row < item.rows;
  const View scored = latent ? arguments.v : arguments.k;
  uint page = 0;
  if (blocks.x < blocks.y) {
    page = first_page(item, blocks.x);
    start_loading(scored, item, blocks.x, page);
    if (latent) share_queries(item, arguments.latent_q, 0, row_entries);
    share_queries(item, arguments.q, latent ? row_entries : 0, latent ? 8 : row_entries);
    barrier();
    [[unroll]] for (uint i = 0; i < query_matrices; ++i) {
      coopMatLoad(queries[i], scratch, (has_rows ? first_row : 0) * pitch + query_entry() + i * matrix_k / 8, pitch, by_rows);
    }
    barrier();
  }
  [[unroll]] for (uint j = 0; j < size_matrices; ++j) sums[j] = SumMatrix(0);
  totals = SumMatrix(0);
  peaks = SumMatrix(no_peak);

  const ivec2 ends = ivec2(end_of(item, first_row), end_of(item, first_row + matrix_m - 1));
  const int own_end = end_of(item, first_row + gl_SubgroupInvocationID);
  for (uint block = blocks.x; block < blocks.y; block += arguments.splits) {
    const int first_key = int(block * block_keys);
    const bool sees_block = has_rows && first_key < ends.y;
    // The table is read early, so that the next keys do not wait for it.
    const uint next_block = min(block + arguments.splits, blocks.y - 1);
    const uint next_page = first_page(item, next_block);
    finish_loading(scored, item, block, 0);
    start_loading(arguments.v, item, latent ? next_block : block, latent ? next_page : page);
    if (shares_rows) {
      if (sees_block) share_part_of_scores();
      barrier();
    }
    // Or they would hold their registers from one block to the next.
    [[unroll]] for (uint j = 0; j < key_matrices; ++j) kept_weights[j] = LeftMatrix(0);
    if (sees_block) weigh_keys(ends - first_key, own_end - first_key);
    page = next_page;
    if (latent) {
      sync_subgroup();
    } else {
      finish_loading(arguments.v, item, block, first_value_entry);
      start_loading(arguments.k, item, next_block, page);
    }
    if (sees_block) add_values();
    if (shares_rows) barrier();
  }
  if (has_rows) store_rows(item, first_row);
}
