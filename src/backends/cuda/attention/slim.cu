// Attention for a token or a few on an F16 cache, built for latency. Such a call takes as long as its code
// does to run once, so this kernel has little: keys and values go from memory straight to registers.
//
// A block takes one item for one key head, and its warps take turns at 16 keys. The keys, and then the
// values' columns, are the wide operand of the matrix instruction, and the tile's 8 rows are the narrow one.

#include <utility>

#include "backends/cuda/attention/key_sums.cuh"
#include "backends/cuda/attention/output.cuh"
#include "backends/cuda/attention/stages.h"
#include "backends/cuda/attention/streaming.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace gatefuse::cuda::attention {

namespace {

constexpr int warp_keys = 16;
constexpr int warps = SlimTile::keys / warp_keys;

// Lane (g, j) = (lane / 4, lane % 4) has columns 32p + 8j on of keys g and g + 8, and columns 64p + 8g on of
// values 2j, 2j + 1, 2j + 8 and 2j + 9.
template <int size>
class WarpKeys {
 public:
  __device__ __forceinline__ WarpKeys(const Pass& pass, const Assignment& assignment, Span span)
      : problem_(pass.problem),
        k_(unforeseen(problem_.k.at(0, 0, assignment.kv_head))),
        v_(unforeseen(problem_.v.at(0, 0, assignment.kv_head))),
        slot_(assignment.item.slot),
        span_(span),
        reads_(StreamingReads::of(pass, assignment.item)) {}

  // The page table's entry for the keys from `first` on, which is a multiple of 16.
  __device__ __forceinline__ int look_up(int first) const {
    return first < span_.end ? problem_.sequences.table.entry(slot_, first) : 0;
  }

  // Where those keys and their values lie.
  struct Rows {
    const char* k;
    const char* v;
  };
  __device__ __forceinline__ Rows locate(int first, int entry) const {
    const PageTable& table = problem_.sequences.table;
    const auto start = [&](const char* head, const Heads& source) {
      return unforeseen(step(head + static_cast<uint32_t>(table.page_to_read(entry)) * source.batch_stride,
                             source, table.within_page(first)));
    };
    return {start(k_, problem_.k), start(v_, problem_.v)};
  }

  // Keys outside the span repeat the nearest one in it.
  __device__ __forceinline__ void fetch(int first, Rows rows) {
    const int g = threadIdx.x % 32 / 4;
    const int j = threadIdx.x % 4;
    const Span span = span_.from(first);
    const auto within = [&](int row) { return max(min(row, span.end - 1), span.begin); };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const char* row = step(rows.k + 16 * j, problem_.k, within(g + 8 * i));
#pragma unroll
      for (int piece = 0; piece < size / 32; ++piece) keys[i][piece] = reads_.load(row + 64 * piece);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const char* row = step(rows.v + 16 * g, problem_.v, within(2 * j + i % 2 + i / 2 * 8));
#pragma unroll
      for (int piece = 0; piece < size / 64; ++piece) values[i][piece] = reads_.load(row + 128 * piece);
    }
  }

  // Neighbouring lanes ask for neighbouring bytes, which memory serves faster.
  __device__ __forceinline__ void prefetch(int first, Rows rows) const {
    constexpr int row_lanes = 2 * size / 64;
    const int offset = threadIdx.x % row_lanes * 64;
#pragma unroll
    for (int i = 0; i < warp_keys; i += 32 / row_lanes) {
      const int row = i + threadIdx.x % 32 / row_lanes;
      if (first + row >= span_.end) continue;
      prefetch_to_l2(step(rows.k + offset, problem_.k, row));
      prefetch_to_l2(step(rows.v + offset, problem_.v, row));
    }
  }

  uint4 keys[2][size / 32];
  uint4 values[4][size / 64];

 private:
  // In one instruction, since this kernel's strides between tokens have 32 bits.
  __device__ __forceinline__ static const char* step(const char* row, const Heads& source, uint32_t tokens) {
    return row + uint64_t{tokens} * static_cast<uint32_t>(source.token_stride);
  }

  const Problem& problem_;
  const char* k_;
  const char* v_;
  int slot_;
  Span span_;
  StreamingReads reads_;
};

template <int size>
__device__ __forceinline__ void attend(KeySums<size>& sums, const WarpKeys<size>& tile,
                                       const uint32_t (&queries)[size / 8], int first,
                                       const Span (&visible)[2], float scale) {
  float scores[2][4] = {};
#pragma unroll
  for (int piece = 0; piece < size / 32; ++piece) {
    const uint4 upper = tile.keys[0][piece];
    const uint4 lower = tile.keys[1][piece];
    const uint32_t left[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      multiply_f16(scores[i], left + 4 * i, queries[4 * piece + 2 * i], queries[4 * piece + 2 * i + 1]);
  }
  float weights[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int key = first + threadIdx.x % 32 / 4 + i / 2 * 8;
    weights[i] =
        key >= visible[i % 2].begin && key < visible[i % 2].end ? scores[0][i] + scores[1][i] : -INFINITY;
  }
  sums.weigh(weights, scale);
  sums.add_values(weights,
                  [&](int key, int i) { return reinterpret_cast<const uint32_t*>(tile.values[key])[i]; });
}

template <int size>
struct SharedResults {
  float4 values[warps][SlimTile::rows][size / 4 + 1];
  float2 summaries[warps][SlimTile::rows];

  __device__ __forceinline__ void add(const KeySums<size>& own) {
    const int warp = threadIdx.x / 32;
    const int g = threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = threadIdx.x % 4 * 2 + i;
#pragma unroll
      for (int quad = 0; quad < size / 32; ++quad)
        values[warp][row][quad / 2 * 16 + 2 * g + quad % 2] = own.quad(i, quad);
      const float2 summary = own.summary(i);
      if (g == 0) summaries[warp][row] = summary;
    }
  }

  // Of all warps: the row's summary, and the factor of each warp's values.
  __device__ __forceinline__ float2 join(int row, float scale, float (&factors)[warps]) const {
    float2 total{no_peak, 0};
#pragma unroll
    for (int warp = 0; warp < warps; ++warp) total.x = fmaxf(total.x, summaries[warp][row].x);
#pragma unroll
    for (int warp = 0; warp < warps; ++warp) {
      factors[warp] = power_of_two((summaries[warp][row].x - total.x) * scale);
      total.y = fmaf(summaries[warp][row].y, factors[warp], total.y);
    }
    return total;
  }
};

template <int size>
__device__ __forceinline__ void load_queries(const Problem& problem, const char* row,
                                             uint32_t (&words)[size / 8]) {
  float4 values[size / 16];
  load_fours({nullptr, {}, problem.q.type, size, true}, values, [&](int i) {
    return Place{row, static_cast<int>(i / 2 * 32 + threadIdx.x % 4 * 8 + i % 2 * 4)};
  });
#pragma unroll
  for (int i = 0; i < size / 16; ++i) {
    words[2 * i] = pack_halves(values[i].x, values[i].y);
    words[2 * i + 1] = pack_halves(values[i].z, values[i].w);
  }
}

template <int size>
__global__ __launch_bounds__(32 * warps, 3) void slim_kernel(const __grid_constant__ Pass pass,
                                                             uint64_t* clock) {
  __shared__ SharedResults<size> shared;
  const Problem& problem = pass.problem;
  const bool starts_early = problem.sequences.settled;
  if (starts_early) {
    release_next_kernel();
  } else {
    touch_arguments(pass);
    await_previous_kernel(clock);
  }
  const Assignment assignment(pass);
  if (assignment.rows == 0) return leave_idle(starts_early, clock);

  const Item& item = assignment.item;
  const auto own_row = [&](int row) { return min(row, assignment.rows - 1); };
  const Span split = split_keys(pass, item);
  Span visible[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    visible[i] =
        visible_keys(problem.sequences, item, assignment.query(problem, own_row(threadIdx.x % 4 * 2 + i)));
    visible[i].end = min(visible[i].end, split.end);
  }
  const Span span{max(split.begin, __shfl_sync(all_lanes, visible[0].begin, 0)),
                  __shfl_sync(all_lanes, visible[1].end, 3)};
  WarpKeys<size> tile(pass, assignment, span);
  int key = (span.begin / warp_keys + threadIdx.x / 32) * warp_keys;
  // One tile is on its way to registers, the next one to L2, and the page of the third is being looked up.
  const int entries[2] = {tile.look_up(key), tile.look_up(key + SlimTile::keys)};
  int later_entry = tile.look_up(key + 2 * SlimTile::keys);
  const auto first_rows = tile.locate(key, entries[0]);
  auto next_rows = tile.locate(key + SlimTile::keys, entries[1]);
  if (key < span.end) tile.fetch(key, first_rows);
  tile.prefetch(key + SlimTile::keys, next_rows);

  const int row = threadIdx.x / 16;
  const char* query = unforeseen(assignment.in(problem.q, problem, own_row(threadIdx.x % 32 / 4)));
  char* out = unforeseen(assignment.in(problem.out, problem, own_row(row)));
  const int head = unforeseen(assignment.head(problem, own_row(row)));
  if (starts_early) await_previous_kernel(clock);
  uint32_t queries[size / 8];
  KeySums<size> results;
  // Earlier steps wrote all keys but the queries' own.
  if (starts_early && key < span.end && key + warp_keys > item.keys - item.queries)
    tile.fetch(key, first_rows);
  load_queries<size>(problem, query, queries);
#pragma unroll 1
  while (key < span.end) {
    attend(results, tile, queries, key, visible, problem.scale);
    key += SlimTile::keys;
    if (key >= span.end) break;
    const auto rows = std::exchange(next_rows, tile.locate(key + SlimTile::keys, later_entry));
    tile.fetch(key, rows);
    tile.prefetch(key + SlimTile::keys, next_rows);
    later_entry = tile.look_up(key + 2 * SlimTile::keys);
  }
  shared.add(results);
  __syncthreads();

  if (row >= assignment.rows) return;
  float factors[warps];
  const float2 summary = shared.join(row, problem.scale, factors);
  const int64_t place = assignment.partial_row(pass, item.split, row);
  if (item.splits != 1 && threadIdx.x % 16 == 0) pass.summaries[place] = summary;
  const float factor = item.splits == 1 ? final_factor(problem, head, summary) : 1;
#pragma unroll 1
  for (int quad = threadIdx.x % 16; quad < size / 4; quad += 16) {
    float4 values{};
#pragma unroll
    for (int warp = 0; warp < warps; ++warp)
      values = add_scaled(values, shared.values[warp][row][quad], factors[warp]);
    if (item.splits == 1) {
      store_finished(problem, out, 4 * quad, values * factor);
    } else {
      reinterpret_cast<float4*>(pass.partials + place * size)[quad] = values;
    }
  }
}

}  // namespace

void launch_slim(Launcher& launcher, const Pass& pass, int64_t items) {
  launcher.launch(pass.problem.k.size == 64 ? slim_kernel<64> : slim_kernel<128>,
                  {blocks_of(items * pass.problem.kv_heads), 32 * warps}, pass);
}

}  // namespace gatefuse::cuda::attention
