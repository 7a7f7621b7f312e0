// Joins the splits of four values of a row, in order, and stores them. `number` is the item's in this launch.
void join_splits(Item item, uint number, uint splits, uint row, uint quad) {
  const uint first_place = number * arguments.splits * arguments.tile_rows + row;
  vec2 joined = vec2(no_peak, 0);
  vec4 sum = vec4(0);
  const uint batch = 4;  // splits whose loads are in flight together
  [[dont_unroll]] for (uint first = 0; first < splits; first += batch) {
    vec2 summaries[batch];
    vec4 partials[batch];
    [[unroll]] for (uint i = 0; i < batch; ++i) {
      const uint place = first_place + min(first + i, splits - 1) * arguments.tile_rows;
      summaries[i] = Summaries(arguments.summaries).at[place];
      partials[i] = Partials(partial_row(place)).at[quad];
    }
    [[unroll]] for (uint i = 0; i < batch; ++i) {
      if (first + i >= splits || summaries[i].y == 0) continue;
      const float peak = max(joined.x, summaries[i].x);
      const vec2 weights = exp2((vec2(joined.x, summaries[i].x) - peak) * arguments.scale);
      joined = vec2(peak, weights.x * joined.y + weights.y * summaries[i].y);
      sum = weights.x * sum + weights.y * partials[i];
    }
  }
  store_result(item, row, quad, sum, joined);
}
