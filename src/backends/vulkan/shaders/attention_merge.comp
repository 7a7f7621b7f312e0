// Joins the splits of each item, in order. A thread takes four values of a row.
#version 450
#include "attention_items.glsl"

void main() {
  const uint row_quads = quads_of(arguments.result);
  const uint item_groups = divide_up(arguments.tile_rows * row_quads, threads);
  const uint number = group_index() / item_groups;
  const Item item = find_item(number);
  const uint index = group_index() % item_groups * threads + thread_index();
  const uint row = index / row_quads;
  if (row >= item.rows) return;

  const uint first_place = number * arguments.splits * arguments.tile_rows + row;
  const uint splits = busy_splits(item);
  vec2 joined = vec2(no_peak, 0);
  vec4 sum = vec4(0);
  const uint batch = 4;  // splits whose loads are in flight together
  for (uint first = 0; first < splits; first += batch) {
    vec2 summaries[batch];
    vec4 partials[batch];
    [[unroll]] for (uint i = 0; i < batch; ++i) {
      const uint place = first_place + min(first + i, splits - 1) * arguments.tile_rows;
      summaries[i] = uintBitsToFloat(Pairs(arguments.summaries).at[place]);
      partials[i] = uintBitsToFloat(InputQuads(partial_row(place)).at[index % row_quads]);
    }
    [[unroll]] for (uint i = 0; i < batch; ++i) {
      if (first + i >= splits || summaries[i].y == 0) continue;
      const float peak = max(joined.x, summaries[i].x);
      const vec2 weights = exp2((vec2(joined.x, summaries[i].x) - peak) * arguments.scale);
      joined = vec2(peak, weights.x * joined.y + weights.y * summaries[i].y);
      sum = weights.x * sum + weights.y * partials[i];
    }
  }
  store_result(item, row, index % row_quads, sum, joined);
}
