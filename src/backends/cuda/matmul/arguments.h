// What the matmul kernels take.
#pragma once

#include "backends/cuda/matmul/layout.h"
#include "backends/cuda/moe/arguments.h"
#include "ops/activation.h"

namespace gatefuse::cuda {

// The first or the second rows of all pairs.
struct Side {
  const char* data;
  int64_t expert_stride;
  int64_t stride;  // from one pair to the next
  int rows;
  const char* shared;  // the same rows of the shared expert, if slots take it
};

struct Weights {
  Side sides[2];
  int64_t row_bytes;
  int columns;
  int spans;
  // Whether every aligned 16 bytes that touch a row lie within the view, so that they may be copied whole.
  bool whole_pieces;
  int experts;  // the shared expert's index

  GATEFUSE_INLINE const char* start(int side, int expert) const {
    return expert == experts ? sides[side].shared : sides[side].data + expert * sides[side].expert_stride;
  }
};

// How a panel of 8 rows, or the same spans of each, lies in shared memory.
struct Staging {
  bool packed;  // it is copied in one piece, and not row by row
  int pitch;    // between its rows
  int panel_bytes;
};

// Factors on all weights of an expert.
struct ExpertScales {
  const float* sides[2];  // optional [E]
  bool given;             // for either side

  GATEFUSE_INLINE float of(int side, int expert) const {
    const float* own = side == 0 ? sides[0] : sides[1];
    return own != nullptr ? own[expert] : 1.0F;
  }
};

struct Epilogue {
  bool gated;
  Activation activation;
  View biases[2];  // optional [E, N], one for each side
  View out;        // [T, k, N]
  bool adds;       // to out, which is f32 in aligned runs; only on the tile kernel, and without a gate
  ExpertScales scales;
};

// Rows in an order of layout.h, padded with zeros to whole spans, each with the factor that restores it.
struct Activations {
  uint16_t* values = nullptr;
  float* scales = nullptr;
  int row_values = 0;
  bool per_slot = false;  // else a token's slots share a row
  Order order = Order::interleaved;
};

struct TileArguments {
  Weights weights;
  Epilogue epilogue;
  Activations x;
  SortedSlots sorted;
  int tokens;
  int top_k;
  int dense_tile_tokens;
  int row_blocks;
  int activation_stages;
  int weight_stages;
  bool early;  // the weights and the tiles do not come from the kernel just before
};

}  // namespace gatefuse::cuda
