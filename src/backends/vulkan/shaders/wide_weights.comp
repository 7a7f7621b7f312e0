// Decodes blocks of tile_rows rows to f16 for wide_matrix.comp. A thread decodes what its lane would in a step of the
// direct kernel. For each two words along the rows, a block has one entry of each lane of each row.
#version 450
#include "matrix_extensions.glsl"
#include "tile_start.glsl"

#include "half_weights.glsl"
#include "lane_runs.glsl"

layout(constant_id = 6) const uint tile_rows = 128;

#include "tile_rows.glsl"

const uint tile_lanes = tile_rows * row_lanes;

void main() {
  const uint steps = divide_up(arguments.first.columns, step_values);
  const uint index = group_index() * threads + thread_index();
  const uint lane = index % tile_lanes;
  const uint step = index / tile_lanes % steps;
  const uint block = index / tile_lanes / steps;
  const Wide row = weight_row_of(Tile(0, 0, arguments.first_row_block + block, 0), lane / row_lanes);
  Fetched fetched;
  [[unroll]] for (uint second = 0; second < 2; ++second) {
    if (second == 0 || pair_distance == 0) fetched = fetch_run(row, arguments.row_bytes, run_of_lane(lane, step, second));
    const Run run = unpack_run(fetched, arguments.first.columns, run_of_lane(lane, step, second));
    const uint place = (block * steps + step) * 2 + second;
    Quads entries = Quads(advance(arguments.decoded, (place * 4 * tile_lanes + lane) * 16));
    [[unroll]] for (uint i = 0; i < 4; ++i) entries.at[i * tile_lanes] = uvec4(plain_halves(run, 2 * i), plain_halves(run, 2 * i + 1));
  }
}
