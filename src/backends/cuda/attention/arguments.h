// What the attention kernels are told. Every operator is a list of sequences, cut into items of work.
#pragma once

#include "backends/cuda/page_table.h"
#include "backends/cuda/view.h"

namespace gatefuse::cuda::attention {

// [batch, token, head, size]. A cache's batches are its pages.
struct Heads {
  char* data = nullptr;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  Type type = Type::f16;
  int16_t size = 0;
  bool aligned = false;  // whether every row starts at a multiple of 16 bytes, and has whole runs of 8 values

  GATEFUSE_INLINE char* at(int64_t batch, int64_t token, int64_t head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }
  // Whether the rows can be copied in pieces of eight 16-bit values.
  GATEFUSE_INLINE bool has_pieces() const { return aligned && (type == Type::f16 || type == Type::bf16); }
};

struct Sequences {
  bool cached = false;  // if not, sequence s is all of batch s, and the arrays are not used
  const int* starts = nullptr;
  const int* lengths = nullptr;
  const int* slots = nullptr;
  int count = 0;
  int tokens = 0;    // of one batch of q
  int capacity = 0;  // of one slot
  int slot_count = 0;
  PageTable table;
  bool causal = false;
  int window = 0;  // the capacity, if there is none
  bool settled =
      false;  // no kernel writes the arrays, the table, or the keys and values before the queries' own
};

// A sequence has `group` rows for each query, which are cut into tiles. Its keys are cut into granules at
// fixed positions, and these are shared out among splits. An item is one tile against one split.
struct Partition {
  int group = 1;
  int tile_rows = 0;
  int granule = 0;
  int target = 0;  // the most items that split sequences may have; 0 splits none
  // A merge takes time too, and a few splits gain little where memory is the limit. So a sequence with room
  // for n splits needs fewest_granules + crowded_granules / n granules to be split.
  int fewest_granules = 3;
  int crowded_granules = 0;
  bool fixed_splits = false;  // each granule is summed on its own, whether or not it is split off
  // Sequences with other counts of queries are left to another launch.
  int fewest_queries = 1;
  int most_queries = INT32_MAX;
};

// The granule of fixed splits.
inline constexpr int fixed_granule = 512;

struct alignas(16) Item {
  int batch;  // of q and out
  int slot;
  int first_token;
  int queries;  // of the whole sequence; 0 past the last item
  int keys;
  int tile;
  short split;
  short splits;
  int partial;  // the place of the tile's first split among the partial results
};

// The head size of the kernel that serves a size.
constexpr int padded_size(int size) { return size <= 64 ? 64 : size <= 128 ? 128 : size <= 256 ? 256 : 512; }

struct Problem {
  Heads q, k, v, out;
  View sinks;
  int partial_size = 0;  // the values' size, rounded up to a multiple of 8
  int kv_heads = 0;
  int group = 0;         // query heads for each key head
  float scale = 0;       // positive, and for powers of 2
  float query_sign = 1;  // of the caller's scale
  float out_scale = 1;
  Sequences sequences;

  int kernel_size() const { return padded_size(k.size > v.size ? k.size : v.size); }
};

struct Pass {
  Problem problem;
  Partition partition;
  Item* list = nullptr;         // if null, each block finds its own item
  float* partials = nullptr;    // [places, kv_heads, tile_rows, partial_size], not yet divided by the sum
  float2* summaries = nullptr;  // [places, kv_heads, tile_rows]: the peak score and the sum of weights
  Item* split_list = nullptr;   // optional: the items that have partial results, in their order
};

// How the warps of the general kernel share a tile.
enum class Form {
  narrow,  // 16 rows; the warps share the keys
  medium,  // 64 rows
  wide,    // 128 rows where the registers allow it, and never split
};

// The room that a row of Q8_0 takes in shared memory.
constexpr int packed_stride(int size) { return size + 16; }

struct TileShape {
  int row_warps;
  int key_warps;
  int fragments;  // of 16 rows, in one warp
  int keys;

  constexpr int threads() const { return 32 * row_warps * key_warps; }
  constexpr int rows() const { return 16 * fragments * row_warps; }
  constexpr int shared_bytes(int size, bool packed = false) const {
    return (rows() + 2 * keys) * size * 2 + 4 * keys * (packed ? packed_stride(size) : size);
  }
};

// Rows of Q8_0 leave no room for wide tiles.
constexpr TileShape tile_shape(Form form, int size, bool packed = false) {
  if (form == Form::narrow) return {1, size == 256 ? 2 : 4, 1, 8192 / size};
  return {4, 1, form == Form::wide && size < 256 && !packed ? 2 : 1, size == 256 ? 32 : 64};
}

struct SlimTile {
  static constexpr int rows = 8;
  static constexpr int keys = 64;
};

// How the warps of the kernel for large heads share a tile.
enum class LargeForm {
  narrow,      // 32 rows
  wide,        // 64 rows
  warpgroups,  // 64 rows, by wgmma
};

// A tile of keys is a series of panels, each 64 columns of all its rows: first the values, then the keys.
struct LargeShape {
  static constexpr int warps = 8;
  static constexpr int value_panels = 8;

  int row_warps;
  int keys;
  int key_panels;
  int stages;  // of a cache that is not packed

  constexpr int column_warps() const { return warps / row_warps; }
  constexpr int rows() const { return 16 * row_warps; }
  constexpr int panel_bytes() const { return 128 * keys; }
  constexpr int tile_bytes() const { return (value_panels + key_panels) * panel_bytes(); }
  constexpr int landing_bytes() const { return (value_panels + key_panels) * keys * packed_stride(64); }
  constexpr int exchange_bytes() const { return warps * 16 * keys * 4; }
  constexpr int shared_bytes(bool packed) const {
    return exchange_bytes() + (packed ? tile_bytes() + 2 * landing_bytes() : stages * tile_bytes());
  }
};

// Without warpgroups, every shape fits in 99 KB.
constexpr LargeShape large_shape(LargeForm form, bool latent) {
  const bool warpgroups = form == LargeForm::warpgroups;
  return {form == LargeForm::narrow ? 2 : 4, latent || warpgroups ? 32 : 16, latent ? 1 : 8,
          warpgroups ? 3 : 2};
}

struct LargePass {
  Pass pass;
  // Of latent attention, whose keys are only the rotated part: the queries that meet the values.
  Heads latent_q;
  bool packed = false;  // the cache is Q8_0, and lands so
};

// Of the Hopper kernel.
struct WarpgroupShape {
  int warpgroups;  // that compute, 64 queries each
  int keys;
  int query_stages;

  constexpr int rows() const { return 64 * warpgroups; }
};

constexpr WarpgroupShape warpgroup_shape(int size, bool packed) {
  if (packed) return {2, size == 256 ? 64 : 128, size == 64 ? 2 : 1};
  if (size == 64) return {3, 128, 2};
  return size == 128 ? WarpgroupShape{2, 128, 2} : WarpgroupShape{2, 80, 1};
}

}  // namespace gatefuse::cuda::attention
