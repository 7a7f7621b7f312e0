// How the matmuls of a launch of the stream kernel share the GPU, and the shape of their blocks.
#pragma once

#include <algorithm>

#include "backends/cuda/matmul/matmul.h"

namespace gatefuse::cuda {

inline int strip_rows_of(const Banks& banks) { return banks.up ? warp_pairs : 2 * warp_pairs; }
inline int64_t strips_of(const Banks& banks) { return divide_up(banks.rows(), strip_rows_of(banks)); }
inline int spans_of(const Tensor& bank) { return static_cast<int>(divide_up(bank.columns(), span_values)); }

inline int64_t most_stream_tiles(int64_t slots, int64_t experts) {
  return slots / StreamTile::tokens + std::min(slots, experts + 1);
}

// Fills in the members' weights and all else that depends on their blocks, and where their runs
// start.
Grid shape_group(const Gpu& gpu, std::span<const StreamMatmul> matmuls, int parts, StreamGroup& group);

}  // namespace gatefuse::cuda
