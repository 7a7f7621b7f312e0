// An item is up to 16 heads of one token that share a key head. Each warp of its blocks takes every nth tile
// of the listed keys, with a running softmax of its own. It fetches keys while it mixes values, and values
// while it scores keys. A call with few items splits each over several blocks, whose results a second kernel
// joins.

#include <algorithm>
#include <cfloat>
#include <numbers>

#include "backends/cuda/operators.h"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/sparse/tiles.cuh"

namespace gatefuse::cuda {

namespace {

using namespace sparse;

constexpr int most_splits = 32;
constexpr float no_peak = -1e30F;  // finite, so that a row that has seen no key makes no NaN

struct SparseArguments {
  View q, gate, out, blocks;
  Cache keys, values;
  PageTable table;
  QueryList queries;
  float* partials;  // [T, heads, splits] of partial rows
  int heads, kv_heads, group, group_tiles, splits;
  float scale;  // positive, and for powers of 2
  float sign;
};

// A partial row holds the weighted sums of values, then the peak score and the sum of the weights. Its floats
// take the room of a row of keys and a row of values.
GATEFUSE_INLINE constexpr int partial_floats(int size) { return 2 * pitch_of(size) / 4; }

struct Joined {
  float4 sums{};
  float peak = no_peak;
  float total = 0;
};

// Four columns of several partial rows, which lie `stride` floats apart.
__device__ __forceinline__ Joined join(const float* rows, int count, int stride, int column,
                                       const SparseArguments& arguments) {
  const int size = arguments.q.columns;
  Joined joined;
#pragma unroll 8
  for (int i = 0; i < count; ++i) joined.peak = fmaxf(joined.peak, rows[i * stride + size]);
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const float* row = rows + i * stride;
    const float factor = exp2f((row[size] - joined.peak) * arguments.scale);
    joined.total = fmaf(row[size + 1], factor, joined.total);
    joined.sums = add_scaled(joined.sums, *reinterpret_cast<const float4*>(row + column), factor);
  }
  return joined;
}

__device__ __forceinline__ void finish(const SparseArguments& arguments, int token, int head, int column,
                                       const Joined& joined) {
  float4 values = joined.sums * (joined.total == 0 ? 0 : 1 / joined.total);
  if (arguments.gate.data != nullptr) {
    const float4 gate = load_four(arguments.gate, arguments.gate.row(token, head), column);
    values = values * float4{logistic(gate.x), logistic(gate.y), logistic(gate.z), logistic(gate.w)};
  }
  store_four(arguments.out, arguments.out.row(token, head), column, values);
}

// A lane's share of a warp's running softmax: rows lane / 4 and 8 more, as mma.cuh lays them out.
struct Softmax {
  float sums[largest_sparse_head / 8][4] = {};
  float peaks[2] = {no_peak, no_peak};
  float totals[2] = {};

  // Turns a tile's scores into weights, and rescales what came before. `seen` has a bit for each key.
  __device__ __forceinline__ void weigh(const float (&scores)[2][4], uint32_t seen,
                                        const SparseArguments& arguments, uint32_t (&weights)[4]) {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float own[4];
      float peak = peaks[half];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool is_seen = (seen >> (i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2) & 1) != 0;
        own[i] = is_seen ? arguments.sign * scores[i / 2][2 * half + i % 2] : -INFINITY;
        peak = fmaxf(peak, own[i]);
      }
      peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, 2));
      factors[half] = exp2f((peaks[half] - peak) * arguments.scale);
      peaks[half] = peak;
      totals[half] *= factors[half];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        weights[2 * i + half] = pack_halves(exp2f((own[2 * i] - peak) * arguments.scale),
                                            exp2f((own[2 * i + 1] - peak) * arguments.scale));
        // As they are rounded, so that equal values give just that value.
        const float2 rounded = unpack_halves(weights[2 * i + half]);
        totals[half] += rounded.x + rounded.y;
      }
    }
    if (!__any_sync(all_lanes, factors[0] != 1 || factors[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < largest_sparse_head / 2; ++i) sums[i / 4][i % 4] *= factors[i % 4 / 2];
  }

  __device__ __forceinline__ void mix(const uint32_t (&weights)[4], uint32_t values, int size) {
#pragma unroll
    for (int step = 0; step < largest_sparse_head / 16; ++step) {
      if (16 * step >= size) break;
      const uint4 v = load_transposed_matrices(values + matrix_offset(size) + 32 * step);
      multiply_f16(sums[2 * step], weights, v.x, v.y);
      multiply_f16(sums[2 * step + 1], weights, v.z, v.w);
    }
  }

  __device__ __forceinline__ void save(float* rows, int size) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* row = rows + (threadIdx.x % 32 / 4 + 8 * half) * partial_floats(size);
#pragma unroll
      for (int i = 0; i < largest_sparse_head / 8; ++i) {
        if (8 * i < size)
          *reinterpret_cast<float2*>(row + 8 * i + threadIdx.x % 4 * 2) = {sums[i][2 * half],
                                                                           sums[i][2 * half + 1]};
      }
      float total = totals[half] + __shfl_xor_sync(all_lanes, totals[half], 1);
      total += __shfl_xor_sync(all_lanes, total, 2);
      if (threadIdx.x % 4 == 0) *reinterpret_cast<float2*>(row + size) = {peaks[half], total};
    }
  }
};

__global__ __launch_bounds__(threads, 2) void sparse_attention_kernel(
    const __grid_constant__ SparseArguments arguments, uint64_t* clock) {
  extern __shared__ uint4 memory[];
  const int size = arguments.q.columns;
  const int warp = threadIdx.x / 32;
  const int first_row = blockIdx.x % arguments.group_tiles * tile_rows;
  const int kv_head = blockIdx.x / arguments.group_tiles % arguments.kv_heads;
  const int token = blockIdx.x / arguments.group_tiles / arguments.kv_heads;
  const int first_head = kv_head * arguments.group + first_row;
  const int rows = min(tile_rows, arguments.group - first_row);
  const uint32_t key_tile = shared_address(memory) + 2 * warp * tile_bytes(size);
  const uint32_t value_tile = key_tile + tile_bytes(size);
  const uint32_t query_tile = shared_address(memory) + 2 * warps * tile_bytes(size);
  await_previous_kernel(clock);

  const QueryList& queries = arguments.queries;
  const int slot = queries.slots[token];
  const int length = queries.length(token);
  const int keys = queries.listed_keys(token, arguments.blocks.columns);
  const auto place_of = [&](int first) {
    const int index = first + threadIdx.x % tile_rows;
    const auto* list = reinterpret_cast<const int32_t*>(arguments.blocks.row(token));
    return KeyPlace::at(arguments.table, slot,
                        index < keys ? queries.listed_position(list, index, length) : -1);
  };
  const int step = arguments.splits * warps * tile_rows;
  int first = (blockIdx.y * warps + warp) * tile_rows;
  KeyPlace place = place_of(first);
  if (first < keys) {
    gather_tile(key_tile, arguments.keys, place, kv_head, size);
    gather_tile(value_tile, arguments.values, place, kv_head, size);
  }
  load_queries(query_tile, 1, arguments.q, [&](int row) -> const char* {
    return row < rows ? arguments.q.row(token, first_head + row) : nullptr;
  });
  __syncthreads();

  Softmax softmax;
  for (; first < keys; first += step) {
    const uint32_t seen = __ballot_sync(all_lanes, place.page >= 0);
    const bool is_last = first + step >= keys;
    place = place_of(first + step);
    await_copies<1>();
    __syncwarp();
    float scores[2][4] = {};
    multiply_tiles(query_tile, key_tile, size, scores);
    __syncwarp();
    if (is_last) {
      commit_copies();
    } else {
      gather_tile(key_tile, arguments.keys, place, kv_head, size);
    }
    uint32_t weights[4];
    softmax.weigh(scores, seen, arguments, weights);
    await_copies<1>();
    __syncwarp();
    softmax.mix(weights, value_tile, size);
    __syncwarp();
    if (!is_last) gather_tile(value_tile, arguments.values, place, kv_head, size);
  }

  auto* const partials = reinterpret_cast<float*>(memory);
  const int warp_floats = tile_rows * partial_floats(size);
  softmax.save(partials + warp * warp_floats, size);
  __syncthreads();
  for (int index = 4 * threadIdx.x; index < rows * size; index += 4 * threads) {
    const int head = first_head + index / size;
    const int column = index % size;
    const Joined joined =
        join(partials + index / size * partial_floats(size), warps, warp_floats, column, arguments);
    if (arguments.splits == 1) {
      finish(arguments, token, head, column, joined);
      continue;
    }
    float* row = arguments.partials +
                 ((token * arguments.heads + head) * arguments.splits + blockIdx.y) * partial_floats(size);
    *reinterpret_cast<float4*>(row + column) = joined.sums;
    if (column == 0) *reinterpret_cast<float2*>(row + size) = {joined.peak, joined.total};
  }
}

// A block takes one head of one token.
__global__ __launch_bounds__(largest_sparse_head /
                             4) void sparse_merge_kernel(const __grid_constant__ SparseArguments arguments,
                                                         uint64_t* clock) {
  await_previous_kernel(clock);
  const int column = 4 * threadIdx.x;
  const int floats = partial_floats(arguments.q.columns);
  const float* rows = arguments.partials + blockIdx.x * arguments.splits * floats;
  finish(arguments, blockIdx.x / arguments.heads, blockIdx.x % arguments.heads, column,
         join(rows, arguments.splits, floats, column, arguments));
}

}  // namespace

const char* queue(Launcher& launcher, const SparseAttention& operation) {
  const auto size = static_cast<int>(operation.q.columns());
  const int64_t group_tiles = divide_up(operation.group(), tile_rows);
  const int64_t items = operation.q.shape[0] * operation.k_cache.shape[2] * group_tiles;
  const int64_t filling_blocks = 2 * launcher.gpu().multiprocessors;
  const int64_t worthwhile = std::min(filling_blocks / items, operation.most_keys() / (warps * tile_rows));
  const int64_t splits =
      operation.options.batch_invariant ? 1 : std::clamp<int64_t>(worthwhile, 1, most_splits);
  const double scale = operation.options.scale_for(size) * std::numbers::log2e;
  const SparseArguments arguments{
      .q = view_of(operation.q),
      .gate = view_of(operation.gate),
      .out = view_of(operation.out),
      .blocks = view_of(operation.blocks),
      .keys = Cache::of(operation.k_cache),
      .values = Cache::of(operation.v_cache),
      .table = PageTable::of(operation.k_cache, operation.queries.page_table),
      .queries = operation.queries.list(operation.k_cache),
      // Taken without splits too, since a plan also serves fewer tokens.
      .partials = launcher.arena().take<float>(filling_blocks * tile_rows * partial_floats(size)),
      .heads = static_cast<int>(operation.q.shape[1]),
      .kv_heads = static_cast<int>(operation.k_cache.shape[2]),
      .group = static_cast<int>(operation.group()),
      .group_tiles = static_cast<int>(group_tiles),
      .splits = static_cast<int>(splits),
      // Below 1e-20, no score within range changes a weight.
      .scale = static_cast<float>(std::clamp<double>(std::abs(scale), 1e-20, FLT_MAX)),
      .sign = scale < 0 ? -1.0F : 1.0F};
  launcher.launch(
      sparse_attention_kernel,
      {blocks_of(items, splits), threads, static_cast<size_t>((2 * warps + 1) * tile_bytes(size))},
      arguments);
  if (splits == 1) return "gathered tiles";
  launcher.launch(sparse_merge_kernel, {blocks_of(operation.q.rows()), size / 4}, arguments);
  return "split tiles";
}

}  // namespace gatefuse::cuda
