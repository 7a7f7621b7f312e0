// An item of the transposed matmul is a tile of tokens and one span of the columns, through a part of the
// rows.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/shared_memory.cuh"
#include "backends/cuda/transposed/arguments.h"

namespace gatefuse::cuda {

struct TransposedItem {
  Tile tile;
  int span;
  int part;
  int first_stage;
  int end_stage;

  __device__ __forceinline__ static uint32_t count(const TransposedArguments& arguments) {
    const uint32_t tiles = arguments.sorted.slots != nullptr
                               ? *arguments.sorted.tile_count
                               : divide_up(arguments.tokens, TransposedTile::tokens);
    return tiles * arguments.parts * arguments.spans;
  }

  // Neighbours share their tokens, and read the same rows.
  __device__ __forceinline__ static TransposedItem at(const TransposedArguments& arguments, uint32_t index) {
    const int part = index / arguments.spans % arguments.parts;
    const int number = index / arguments.spans / arguments.parts;
    const int first = number * TransposedTile::tokens;
    Tile tile{first, 0, min(TransposedTile::tokens, arguments.tokens - first)};
    if (arguments.sorted.slots != nullptr) tile = arguments.sorted.tiles[number];
    return {tile, static_cast<int>(index % arguments.spans), part, part * arguments.part_stages,
            min((part + 1) * arguments.part_stages, divide_up(arguments.rows, TransposedTile::rows))};
  }
};

template <bool on_hopper>
struct TransposedBuffers {
  static constexpr TransposedTile::Stages counts = TransposedTile::stages(on_hopper);
  uint32_t start;
  int pitch;

  __device__ __forceinline__ uint32_t activations(uint32_t stage) const {
    return start + counts.decoded * TransposedTile::decoded_bytes +
           stage % counts.activations * TransposedTile::activation_bytes;
  }
  __device__ __forceinline__ uint32_t packed(uint32_t stage) const {
    return activations(0) + counts.activations * TransposedTile::activation_bytes +
           stage % counts.packed * TransposedTile::rows * pitch;
  }
};

// A lane's address for ldmatrix, of 16 swizzled rows by two pieces.
__device__ __forceinline__ uint32_t square_at(uint32_t rows, int first_row, int pair) {
  const int lane = threadIdx.x % 32;
  return rows + (first_row + lane % 16) * quarter_bytes + ((2 * pair + lane / 16) ^ lane % 8) * 16;
}

// The tokens of an item, for the threads that multiply. Each warp copies 16 of them.
class ItemTokens {
 public:
  __device__ __forceinline__ ItemTokens(const TransposedArguments& arguments, const TransposedItem& item)
      : arguments_(arguments), item_(item) {
    const int token = first_of_warp() + threadIdx.x % 32 / 8;
    const int piece = threadIdx.x % 8;
    // The compiler would otherwise work these out again in each stage.
    left_ = unforeseen(item.tile.count - token);
    offset_ = unforeseen(token * quarter_bytes + (piece ^ token % 8) * 16);
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const int64_t row = source(slot(token + 4 * pass));
      sources_[pass] = unforeseen(arguments.x.values + row * arguments.x.row_values + 8 * piece);
    }
  }

  __device__ __forceinline__ static int first_of_warp() {
    return threadIdx.x % TransposedTile::threads / 32 * 16;
  }

  __device__ __forceinline__ void copy(int stage, uint32_t to) const {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      if (4 * pass >= left_) continue;
      copy_16_async(to + (offset_ ^ pass % 2 * 64) + 4 * pass * quarter_bytes,
                    sources_[pass] + stage * TransposedTile::rows);
    }
  }

  // Stores a warp's sums of 16 tokens by some panels.
  template <int panels>
  __device__ __forceinline__ void store(const float* sums, int first_token, int first_panel,
                                        float unit) const {
    const View& out = arguments_.out;
    const int j = threadIdx.x % 4;
    const float scale = arguments_.scales != nullptr ? arguments_.scales[item_.tile.expert] : 1.0F;
    char* rows[2];
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Slot own = slot(first_token + 8 * half + threadIdx.x % 32 / 4);
      rows[half] = out.row(own.token, own.choice) + item_.part * arguments_.part_bytes;
      factors[half] = arguments_.x.scales[source(own)];
    }
    // Calls put(row, column, low, high) with each run of eight.
    const auto store_all = [&](auto put) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (first_token + 8 * half + threadIdx.x % 32 / 4 >= item_.tile.count) continue;
#pragma unroll
        for (int run = 0; run < 2 * panels; ++run) {
          const int group = group_of(Order::interleaved, run % 2 * 2 + j / 2, first_panel + run / 2);
          const float* own = sums + 16 * run + 2 * half;
          put(rows[half], item_.span * span_values + group * formats::group_values + j % 2 * 8,
              float4{own[0], own[4], own[1], own[5]} * (unit * scale) * factors[half],
              float4{own[8], own[12], own[9], own[13]} * (unit * scale) * factors[half]);
        }
      }
    };
    const auto store_eights = [&](auto pack) {
      store_all([&](char* row, int column, float4 low, float4 high) {
        if (column >= out.columns) return;
        *reinterpret_cast<uint4*>(row + int64_t{column} * 2) = {pack(low.x, low.y), pack(low.z, low.w),
                                                                pack(high.x, high.y), pack(high.z, high.w)};
      });
    };
    if (!arguments_.stores_eights) {
      store_all([&](char* row, int column, float4 low, float4 high) {
        store_four(out, row, column, low);
        store_four(out, row, column + 4, high);
      });
    } else if (out.type == Type::f16) {
      store_eights([](float first, float second) { return pack_halves(first, second); });
    } else {
      store_eights([](float first, float second) { return pack_bfloats(first, second); });
    }
  }

 private:
  static constexpr int passes = 4;

  __device__ __forceinline__ Slot slot(int token) const {
    const int position = item_.tile.first + min(token, item_.tile.count - 1);
    return arguments_.sorted.slots != nullptr ? arguments_.sorted.slots[position] : Slot{position, 0};
  }
  __device__ __forceinline__ int source(Slot own) const {
    return arguments_.x.per_slot ? own.token * arguments_.top_k + own.choice : own.token;
  }

  const TransposedArguments& arguments_;
  TransposedItem item_;
  // A lane copies a piece of every fourth token.
  int left_;
  uint32_t offset_;
  const uint16_t* sources_[passes];
};

}  // namespace gatefuse::cuda
