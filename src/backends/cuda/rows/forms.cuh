// Each row-wise kernel comes in three forms, which give the same bits, and the way it shares out its work.
#pragma once

#include "backends/cuda/operators.h"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/rows/quads.cuh"

namespace gatefuse::cuda {

enum class Form {
  few,        // for latency: little work a thread, and the split of L1 that lets it overlap with a matmul
  many,       // for bandwidth: several loads in flight a thread, and a large L1
  unaligned,  // any views, value by value
};

template <Form form>
using FormTag = std::integral_constant<Form, form>;

inline bool all_aligned(std::initializer_list<View> views) {
  for (const View& view : views) {
    if (view.data != nullptr && !view.vectors) return false;
  }
  return true;
}

inline bool is_few(const Gpu& gpu, int64_t values) {
  constexpr int64_t most_of_few = int64_t{1} << 19;
  return gpu.preference == Preference::token || (gpu.dependent_launch && values <= most_of_few);
}

// Calls launch(FormTag) for a call on this many values, and gives the kernel's name.
template <class Launch>
const char* with_form(const Gpu& gpu, int64_t values, bool aligned, Launch launch) {
  if (!aligned) {
    launch(FormTag<Form::unaligned>{});
  } else if (is_few(gpu, values)) {
    launch(FormTag<Form::few>{});
  } else {
    launch(FormTag<Form::many>{});
  }
  return is_few(gpu, values) ? "few rows" : "many rows";
}

// A token has up to three parts, and each part is cut into pieces, one a warp. Warps take them in the order
// of memory, so a fused panel is read from front to back.
struct WarpPieces {
  static constexpr int threads = 128;

  uint32_t ends[3];  // of each part, in pieces from the start of the token
  uint32_t total;

  static WarpPieces of(int64_t tokens, int64_t first, int64_t second = 0, int64_t third = 0) {
    const int64_t all = first + second + third;
    blocks_of(all);  // these refuse counts that 32 bits cannot hold
    return {{static_cast<uint32_t>(first), static_cast<uint32_t>(first + second), static_cast<uint32_t>(all)},
            blocks_of(tokens * all).x};
  }
  Grid grid(Form form) const {
    return {.blocks = blocks_of(divide_up(total, threads / 32)),
            .threads = threads,
            .wants_cache = form == Form::many};
  }

  struct Piece {
    bool exists;
    uint32_t token;
    int part;
    uint32_t index;  // within the part
  };
  __device__ __forceinline__ Piece own() const {
    // The shuffle tells the compiler that all lanes agree.
    const uint32_t warp = blockIdx.x * (threads / 32) + __shfl_sync(all_lanes, threadIdx.x / 32, 0);
    const uint32_t index = warp % ends[2];
    const int part = (index >= ends[0]) + (index >= ends[1]);
    return {warp < total, warp / ends[2], part, index - (part == 0 ? 0 : ends[part - 1])};
  }
};

}  // namespace gatefuse::cuda
