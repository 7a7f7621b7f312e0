// Joins the splits of each item, in order. A thread takes four values of a row.
#version 450
#include "attention_items.glsl"
#include "attention_join.glsl"

void main() {
  const uint row_quads = quads_of(arguments.result);
  const uint item_groups = divide_up(arguments.tile_rows * row_quads, threads);
  const uint number = group_index() / item_groups;
  const Item item = find_item(number);
  const uint index = group_index() % item_groups * threads + thread_index();
  const uint row = index / row_quads;
  if (row >= item.rows) return;

  join_splits(item, number, busy_splits(item), row, index % row_quads);
}
