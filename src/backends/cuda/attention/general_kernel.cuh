// Attention with mma.sync, for every GPU from sm_80 on.
//
// A block takes one item for one key head. The rows of its tile are (query, head of the group) pairs, so the
// group shares each read of the keys. Keys and values pass through two stages of shared memory. Tiles of keys
// lie at fixed positions, and one that a row cannot see leaves that row's bits as they are.
#pragma once

#include "backends/cuda/attention/key_stages.cuh"
#include "backends/cuda/attention/results.cuh"
#include "backends/cuda/attention/stages.h"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace gatefuse::cuda::attention {

// What one warp holds: `fragments` times 16 rows, against `keys` keys at a time.
template <Type type, int size, int fragments, int keys>
struct WarpRows {
  float sums[fragments][size / 2] = {};
  RunningSoftmax softmax[fragments];
  Span visible[fragments][2];

  // Adds left times a 16 x 16 operand to 16 columns.
  __device__ __forceinline__ static void multiply(float* columns, const uint32_t* left, uint4 right) {
    constexpr auto product = type == Type::f16 ? multiply_f16 : multiply_bf16;
    product(columns, left, right.x, right.y);
    product(columns + 4, left, right.z, right.w);
  }

  // The addresses are those of the warp's first rows in each tile.
  __device__ __forceinline__ void attend(uint32_t q, uint32_t k, uint32_t v, int first_key, bool hides,
                                         float scale) {
    constexpr int sixteen_rows = 16 * size * 2;
    const int lane = threadIdx.x % 32;
    const uint32_t by_rows = piece_offset<size>(lane % 16, lane / 16);
    const uint32_t by_columns = piece_offset<size>(lane % 8 + lane / 16 * 8, lane / 8 % 2);
    float scores[fragments][keys / 2] = {};
#pragma unroll
    for (int step = 0; step < size / 16; ++step) {
      uint4 left[fragments];
#pragma unroll
      for (int f = 0; f < fragments; ++f)
        left[f] = load_matrices(q + step_along(by_rows, step) + f * sixteen_rows);
#pragma unroll
      for (int part = 0; part < keys / 16; ++part) {
        const uint4 right = load_matrices(k + step_along(by_columns, step) + part * sixteen_rows);
#pragma unroll
        for (int f = 0; f < fragments; ++f) {
          const uint32_t words[4] = {left[f].x, left[f].y, left[f].z, left[f].w};
          multiply(scores[f] + 8 * part, words, right);
        }
      }
    }
    uint32_t weights[fragments][keys / 4];
#pragma unroll
    for (int f = 0; f < fragments; ++f) {
      if (hides) hide_keys(scores[f], first_key, visible[f]);
      softmax[f].weigh(scores[f], scale);
      softmax[f].rescale(sums[f]);
      pack_all<type>(scores[f], weights[f]);
    }
#pragma unroll
    for (int part = 0; part < keys / 16; ++part) {
#pragma unroll
      for (int step = 0; step < size / 16; ++step) {
        const uint4 right = load_transposed_matrices(v + step_along(by_rows, step) + part * sixteen_rows);
#pragma unroll
        for (int f = 0; f < fragments; ++f) multiply(sums[f] + 8 * step, weights[f] + 4 * part, right);
      }
    }
  }
};

// Joins the results of warps that shared the keys, through shared memory.
template <int size, int warps>
__device__ __forceinline__ void finish_shared_keys(const Pass& pass, const Assignment& assignment,
                                                   const RunningSoftmax& softmax, float (&sums)[size / 2],
                                                   char* shared) {
  constexpr int stride = size + 8;  // the padding holds the summary
  const auto shared_row = [&](int warp, int row) {
    return reinterpret_cast<float*>(shared) + (16 * warp + row) * stride;
  };
  char* rows[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float* row = shared_row(threadIdx.x / 32, threadIdx.x % 32 / 4 + 8 * i);
    const float2 summary = softmax.summary(i);
    if (threadIdx.x % 4 == 0) *reinterpret_cast<float2*>(row + size) = summary;
    rows[i] = reinterpret_cast<char*>(row);
  }
  store_float_rows(sums, rows, size);
  __syncthreads();
  const Problem& problem = pass.problem;
  const int column = threadIdx.x % (size / 4) * 4;
  if (column >= problem.out.size) return;
  for (int row = threadIdx.x / (size / 4); row < assignment.rows; row += 32 * warps / (size / 4)) {
    Piece piece;
#pragma unroll
    for (int warp = 0; warp < warps; ++warp) {
      const float* part = shared_row(warp, row);
      piece.add(
          {*reinterpret_cast<const float2*>(part + size), *reinterpret_cast<const float4*>(part + column)},
          problem.scale);
    }
    if (assignment.item.splits == 1) {
      store_piece(problem, assignment, row, column, piece);
      continue;
    }
    const int64_t place = assignment.partial_row(pass, assignment.item.split, row);
    *reinterpret_cast<float4*>(pass.partials + place * problem.partial_size + column) = piece.values;
    if (column == 0) pass.summaries[place] = piece.summary;
  }
}

template <Type stored, int size, Form form>
__global__ __launch_bounds__(tile_shape(form, size).threads(),
                             size < 256 && form != Form::wide
                                 ? 3
                                 : 1) void general_kernel(const __grid_constant__ Pass pass,
                                                          uint64_t* clock) {
  constexpr Type type = stored == Type::q8_0 ? Type::f16 : stored;
  constexpr TileShape shape = tile_shape(form, size);
  constexpr int tile_keys = shape.keys;
  constexpr int threads = shape.threads();
  constexpr int warp_keys = tile_keys / shape.key_warps;
  constexpr int row_bytes = 2 * size;
  extern __shared__ __align__(1024) char shared[];
  const Problem& problem = pass.problem;
  const bool looks_early = problem.sequences.settled && pass.list == nullptr;
  looks_early ? release_next_kernel() : await_previous_kernel(clock);
  const Assignment assignment(pass);
  if (assignment.rows == 0) return leave_idle(looks_early, clock);
  const Item& item = assignment.item;
  const auto visible = [&](int row) {
    return visible_keys(problem.sequences, item, assignment.query(problem, min(row, assignment.rows - 1)));
  };

  const Span split = split_keys(pass, item);
  const int begin = max(split.begin, visible(0).begin) / tile_keys * tile_keys;
  const int end = min(split.end, visible(shape.rows()).end);
  const uint32_t queries = shared_address(shared);
  using Reads = std::conditional_t<form == Form::narrow, StreamingReads, PlainReads>;
  using Stages = KeyStages<stored, size, tile_keys, threads, Reads>;
  const Stages stages{problem,
                      item.slot,
                      assignment.kv_head,
                      {visible(0).begin, end},
                      queries + shape.rows() * row_bytes,
                      Reads::of(pass, item)};
  const int first_entries[2] = {stages.look_up(begin), stages.look_up(begin + tile_keys)};
  // Earlier steps wrote all keys but the queries' own, so only the tiles that hold those are fetched again.
  const bool fetches_early = looks_early && stages.only_copies();
  const bool converts_queries = problem.q.type != type || !problem.q.aligned || problem.query_sign != 1;
  const auto query_at = [&](int row) { return assignment.in(problem.q, problem, row); };
  const auto copy_queries = [&] {
    copy_tile<size, tile_shape(form, size).rows(), threads>(queries, {0, assignment.rows}, problem.q.size,
                                                            PlainReads{}, query_at);
  };
  // The narrow form may take both turns twice: before the wait, and after it.
#pragma unroll 1
  for (int turn = form == Form::narrow && fetches_early ? -2 : 0; turn < 2; ++turn) {
    const int key = begin + (turn & 1) * tile_keys;
    if (turn == 0) await_copies<0>();
    if (turn == 0 && looks_early) await_previous_kernel(clock);
    if (turn == 0 && !converts_queries) copy_queries();
    if (form != Form::narrow || turn < 0 || !fetches_early || key + tile_keys > item.keys - item.queries)
      stages.fetch(key, (turn & 1) == 0 ? first_entries[0] : first_entries[1]);
    commit_copies();
  }
  // Converted queries are waited for, so both stages are on their way by then.
  if (converts_queries) {
    gather_tile<type, size, shape.rows(), threads>(queries, problem.q, {0, assignment.rows},
                                                   problem.query_sign, false, query_at);
  }

  const int warp_row = threadIdx.x / 32 % shape.row_warps * 16 * shape.fragments;
  const int warp_key = threadIdx.x / 32 / shape.row_warps * warp_keys;
  const int lane_row = warp_row + threadIdx.x % 32 / 4;
  const Span first_sees = visible(warp_row);
  const Span last_sees = visible(warp_row + 16 * shape.fragments - 1);
  WarpRows<type, size, shape.fragments, warp_keys> warp;
#pragma unroll
  for (int i = 0; i < 2 * shape.fragments; ++i) warp.visible[i / 2][i % 2] = visible(lane_row + 8 * i);
  PartialRows partial{pass, assignment, lane_row};
  // Whether a warp widens just the keys that it attends to, and so needs the others only for the queries.
  constexpr bool keeps_to_itself = Stages::packed && form == Form::narrow && warp_keys == 16;

#pragma unroll 1
  for (int key = begin; key < end; key += tile_keys) {
    if (form == Form::medium && pass.partition.fixed_splits && key != begin && key % fixed_granule == 0)
      partial.set_aside(warp.softmax[0], warp.sums[0]);
    const int entries = stages.look_up(key + 2 * tile_keys);
    const auto refill = [&] {
      stages.fetch(key + 2 * tile_keys, entries);
      commit_copies();
    };
    await_copies<1>();
    stages.finish(key);
    if (Stages::packed) refill();
    if (!keeps_to_itself || key == begin) __syncthreads();
    const int first = key + warp_key;
    if (warp_row < assignment.rows && first < last_sees.end && first + warp_keys > first_sees.begin) {
      const uint32_t keys = stages.tile_of(key) + warp_key * row_bytes;
      warp.attend(queries + warp_row * row_bytes, keys, keys + Stages::tile_bytes, first,
                  first < last_sees.begin || first + warp_keys > first_sees.end, problem.scale);
    }
    if (!keeps_to_itself) __syncthreads();
    if (!Stages::packed) refill();
  }
  await_copies<0>();
  if (keeps_to_itself) __syncthreads();

  if constexpr (form == Form::narrow) {
    finish_shared_keys<size, shape.key_warps>(pass, assignment, warp.softmax[0], warp.sums[0],
                                              shared + shape.rows() * row_bytes);
  } else if constexpr (form == Form::medium) {
    partial.finish(warp.softmax[0], warp.sums[0]);
  } else {
#pragma unroll
    for (int f = 0; f < shape.fragments; ++f) {
      finish_rows(problem, assignment, lane_row + 16 * f,
                  {warp.softmax[f].summary(0), warp.softmax[f].summary(1)}, warp.sums[f]);
    }
  }
}

template <Type type, int size>
auto general_kernel_of(Form form) {
  if (form == Form::narrow) return general_kernel<type, size, Form::narrow>;
  if constexpr (size < 256 && type != Type::q8_0) {
    if (form == Form::wide) return general_kernel<type, size, Form::wide>;
  }
  return general_kernel<type, size, Form::medium>;
}

template <Type type>
void launch_general(Launcher& launcher, const Pass& pass, Form form, int64_t items) {
  const int size = pass.problem.kernel_size();
  constexpr bool packed = type == Type::q8_0;
  const TileShape shape = tile_shape(form, size, packed);
  const auto kernel = size == 64    ? general_kernel_of<type, 64>(form)
                      : size == 128 ? general_kernel_of<type, 128>(form)
                                    : general_kernel_of<type, 256>(form);
  launcher.launch(kernel,
                  {blocks_of(items * pass.problem.kv_heads), shape.threads(),
                   static_cast<size_t>(shape.shared_bytes(size, packed))},
                  pass);
}

}  // namespace gatefuse::cuda::attention
