// Which weights the tile_rows rows of a tile are. With a gate, the second half are those of up.

struct Tile {
  uint expert;
  uint count;  // of slots; 0 in a gap of the list
  uint row_block;
  uint part;
};

uint tile_outputs() { return is_gated() ? tile_rows / 2 : tile_rows; }

Wide weight_row_of(Tile tile, uint own) {
  const bool up = own >= tile_outputs();
  const uint row = min(tile.row_block * tile_outputs() + own - (up ? tile_outputs() : 0), arguments.result.columns - 1);
  const Wide matrix = advance(up ? arguments.second.data : arguments.first.data, up ? arguments.second.stride0 : arguments.first.stride0, tile.expert);
  return advance(matrix, up ? arguments.second.stride1 : arguments.first.stride1, row);
}
