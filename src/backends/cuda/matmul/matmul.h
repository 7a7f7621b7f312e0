// Chooses the shape of a matmul kernel's launch, and queues it.
#pragma once

#include "backends/cuda/launcher.h"
#include "backends/cuda/matmul/banks.h"
#include "backends/cuda/matmul/stream/arguments.h"
#include "backends/cuda/moe/stages.h"

namespace gatefuse::cuda {

// Of the tile kernel that serves these banks. It depends on their addresses.
int most_tile_tokens(const Gpu& gpu, const Banks& banks, int64_t slots);

// A dense matmul with little work for the tile kernel has its rows cut into parts, whose sums another launch
// adds up. This gives the room for those, by shapes alone, and no less for more tokens.
int64_t tile_part_values(const Gpu& gpu, const Banks& banks, int tokens);
// `needs_launch` tells that another launch follows even with one part.
int choose_tile_parts(const Gpu& gpu, const Banks& banks, int tokens, bool needs_launch);

// By its shape and type alone.
bool suits_stream(const Gpu& gpu, const Tensor& bank);
// The room for the stream kernel's partial sums, by shapes alone, and no less for more slots.
int64_t stream_part_values(const Gpu& gpu, const Banks& banks, int64_t slots);
// Whether the stream kernel can take the tile kernel's place, and would be faster. It depends on addresses.
bool uses_stream(const Gpu& gpu, const Banks& banks, const NormedInput& input, int64_t slots);
// Whether two matmuls that stream can share a launch.
bool joins_routed_stream(const Gpu& gpu, const Banks& dense, const Banks& routed);

// What a launch of the token kernel holds while the next one starts; nothing, unless it has one block on each
// multiprocessor.
struct Occupation {
  int shared_bytes = 0;      // of each multiprocessor
  int64_t weight_bytes = 0;  // in all
};

struct StreamMatmul {
  Banks banks;
  Tensor out;
  float* part_sums;
  StreamArguments arguments;
};

// These fill in the weights, the epilogue and the launch's shape. The caller gives the other arguments.
Occupation launch_token_matmul(Launcher& launcher, const Banks& banks, const Tensor& out,
                               TokenArguments arguments, Occupation before);
// Up to four projections of one input, or a routed matmul and a dense one that joins it.
void launch_stream_matmuls(Launcher& launcher, std::span<const StreamMatmul> matmuls);
// This one takes the epilogue from the caller.
void launch_tile_matmul(Launcher& launcher, const Banks& banks, TileArguments arguments, int parts);

}  // namespace gatefuse::cuda
