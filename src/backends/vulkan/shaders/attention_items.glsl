// What the attention shaders share. A sequence's rows are its queries, each with all the heads of one key
// head. An item is a tile of them. Its `splits` workgroups take turns at the blocks of keys, which keeps them
// even although the host does not know a cache's lengths.
#define ARGUMENTS AttentionArguments
#include "common.glsl"
#include "values.glsl"

#include "activation.glsl"
#include "cache_blocks.glsl"
#include "paging.glsl"

layout(constant_id = 11) const bool paged = true;  // or a slot is one long page

// For a kernel that cannot afford to divide.
layout(constant_id = 12) const uint known_group = 0;
uint group_heads() { return known_group != 0 ? known_group : arguments.group; }

// Finite, since a device need not keep infinities. A hidden score is far below the peak of no keys.
const float no_peak = -1e38;
const float hidden_score = -3e38;

struct Item {
  uint batch;
  uint slot;
  uint kv_head;
  uint first_token;
  uint queries;
  uint keys;
  uint first_row;
  uint rows;  // 0 in a gap of the list
};

shared int found_sequence;
shared uint found_start;

// Sequence 0 stands for the tokens before the first start.
uint raw_start(uint sequence) {
  if (sequence == 0) return 0;
  if (sequence > arguments.sequences) return arguments.tokens;
  return clamp(int(InputWords(arguments.starts).at[sequence - 1]), 0, int(arguments.tokens));
}

uint whole_tiles(uint start) { return start * arguments.group / arguments.tile_rows; }

// Sequence s begins at tile whole_tiles(its start) + s, and its start is the largest raw one so far. So each
// raw start rules out the sequences from some number on, and the workgroup finds the least of those.
void find_sequence(uint tile, inout Item item) {
  if (thread_index() == 0) {
    found_sequence = int(arguments.sequences);
    found_start = 0;
  }
  barrier();
  for (uint i = thread_index(); i <= arguments.sequences; i += threads) {
    atomicMin(found_sequence, max(int(i) - 1, int(tile) - int(whole_tiles(raw_start(i)))));
  }
  barrier();
  const uint sequence = found_sequence;
  for (uint i = thread_index(); i <= sequence; i += threads) atomicMax(found_start, raw_start(i));
  barrier();
  item.first_token = found_start;
  item.queries = max(raw_start(sequence + 1), item.first_token) - item.first_token;
  item.first_row = (tile - whole_tiles(item.first_token) - sequence) * arguments.tile_rows;
  item.keys = 0;
  if (sequence == 0) return;
  item.slot = InputWords(arguments.slots).at[sequence - 1];
  const uint keys = InputWords(arguments.lengths).at[sequence - 1];
  if (item.slot < arguments.paging.slot_count && keys <= arguments.paging.capacity) item.keys = keys;
}

Item find_item(uint index) {
  index += arguments.first_item;
  // Late tiles see the most keys, so they start first.
  const uint tile = arguments.tiles - 1 - index % arguments.tiles;
  const uint batch = index / arguments.tiles / arguments.kv_heads;
  Item item = Item(batch, batch, index / arguments.tiles % arguments.kv_heads, 0, arguments.tokens,
                   arguments.paging.capacity, tile * arguments.tile_rows, 0);
  if (arguments.cached != 0) find_sequence(tile, item);
  const uint rows = item.queries * arguments.group;
  item.rows = min(rows - min(item.first_row, rows), arguments.tile_rows);
  return item;
}

// Rows past the item's end repeat its last one.
uint query_of(Item item, uint row) { return (item.first_row + min(row, item.rows - 1)) / group_heads(); }
uint head_of(Item item, uint row) {
  return item.kv_head * group_heads() + (item.first_row + min(row, item.rows - 1)) % group_heads();
}

Wide head_row(View view, Item item, uint row) {
  return row_of(view, item.batch, item.first_token + query_of(item, row), head_of(item, row));
}

// A row sees up to `window` keys before this one.
int end_of(Item item, uint row) {
  return arguments.causal != 0 ? max(int(item.keys - item.queries + query_of(item, row)) + 1, 0) : int(item.keys);
}

// The first key that any query of the sequence sees.
uint first_seen(Item item) {
  return max(int(item.keys - item.queries) + 1, int(arguments.window)) - int(arguments.window);
}

// A key that no query sees may be NaN, which a weight of 0 would not hide. The nearest seen one stands in for it.
uint nearest_seen(Item item, uint key) { return min(max(key, first_seen(item)), item.keys - 1); }

uint page_of(Item item, uint key) { return paged ? page_of(arguments.paging, item.slot, key) : item.slot; }

Wide key_row(View cache, Item item, uint page, uint key) {
  if (!paged) return row_of(cache, item.slot, key, item.kv_head);
  return row_in_page(cache, arguments.paging, page < arguments.paging.pool_pages ? page : 0, key, item.kv_head);
}

// Block b belongs to split b % splits, so a cache that is far from full leaves the later splits nothing to do. They
// store nothing either. The first one always does, if only zeros.
uint busy_splits(Item item) {
  return clamp(divide_up(end_of(item, item.rows - 1), arguments.tile_keys), 1u, arguments.splits);
}

bool is_idle(Item item) { return item.rows == 0 || group_index() % arguments.splits >= busy_splits(item); }

// The split's first block, and the end of all blocks.
uvec2 blocks_of(Item item, uint split, uint block_keys) {
  const uint first = uint(max(end_of(item, 0) - int(arguments.window), 0)) / block_keys;
  return uvec2(first + (split + arguments.splits - first % arguments.splits) % arguments.splits,
               divide_up(end_of(item, item.rows - 1), block_keys));
}

// What all quads of a row's result share.
struct Ending {
  Wide result;
  Wide gate;
  float total;  // 0 if the row sees no key
};

// A summary is a peak score, and the sum of the weights relative to it.
Ending ending_of(Item item, uint row, vec2 summary) {
  float total = summary.y;
  if (given(arguments.sinks) && total != 0) {
    const float sink = load_value(arguments.sinks, arguments.sinks.data, head_of(item, row));
    total += exp2(min(sink * 1.4426950409 - summary.x * arguments.scale, 125));
  }
  return Ending(head_row(arguments.result, item, row), given(arguments.gate) ? head_row(arguments.gate, item, row) : Wide(0), total);
}

void store_result(Ending ending, uint quad, vec4 sum) {
  vec4 values = ending.total == 0 ? vec4(0) : sum / ending.total * arguments.out_scale;
  if (given(arguments.gate)) values *= logistic(load_quad(arguments.gate, ending.gate, quad));
  store_quad(arguments.result, ending.result, quad, values);
}

void store_result(Item item, uint row, uint quad, vec4 sum, vec2 summary) { store_result(ending_of(item, row, summary), quad, sum); }

uint quads_of(View view) { return divide_up(view.columns, 4); }

// Coherent, for a kernel that joins its splits itself.
#ifndef SPLIT_ACCESS
#define SPLIT_ACCESS
#endif
layout(buffer_reference, std430, buffer_reference_align = 16) SPLIT_ACCESS buffer Partials { vec4 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) SPLIT_ACCESS buffer Summaries { vec2 at[]; };

Wide partial_row(uint place) { return advance(arguments.partials, Wide(quads_of(arguments.result) * 16, 0), place); }

void store_partial(uint row, uint quad, vec4 sum, vec2 summary) {
  const uint place = group_index() * arguments.tile_rows + row;
  if (quad == 0) Summaries(arguments.summaries).at[place] = summary;
  Partials(partial_row(place)).at[quad] = sum;
}

void finish(Item item, uint row, uint quad, vec4 sum, vec2 summary) {
  if (given(arguments.partials)) {
    store_partial(row, quad, sum, summary);
  } else {
    store_result(item, row, quad, sum, summary);
  }
}
