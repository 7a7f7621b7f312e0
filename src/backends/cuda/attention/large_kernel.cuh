// Attention for heads of more than 256 values, and latent attention.
//
// Items and rows are as in the general kernel, but 16 rows are too much for one warp's registers. So two or
// four warps share them. Each holds some columns of the queries and of the results. They add up their parts
// of the scores through shared memory, and all take the same softmax.
#pragma once

#include "backends/cuda/attention/large_stages.cuh"
#include "backends/cuda/attention/products.cuh"
#include "backends/cuda/attention/results.cuh"
#include "backends/cuda/attention/stages.h"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace gatefuse::cuda::attention {

static __device__ __noinline__ uint32_t load_pair_singly(const char* row, Type type, int column) {
  return pack_halves(load(row, type, column), load(row, type, column + 1));
}

// What one warp holds of 16 rows.
template <LargeForm form, bool latent>
struct LargeRows {
  static constexpr LargeShape shape = large_shape(form, latent);
  static constexpr bool by_warpgroups = form == LargeForm::warpgroups;
  static constexpr int keys = shape.keys;
  static constexpr int column_warps = shape.column_warps();
  static constexpr int panel_bytes = shape.panel_bytes();
  static constexpr int columns = 64 * shape.value_panels / column_warps;  // of the results
  // A latent's panels count for the scores too. The warps take turns at a panel's steps of 16 columns.
  static constexpr int first_scored_panel = latent ? 0 : shape.value_panels;
  static constexpr int panel_steps = 4 / column_warps;
  static constexpr int steps = (shape.value_panels + shape.key_panels - first_scored_panel) * panel_steps;

  int row_warp;
  int column_warp;
  uint32_t queries[4 * steps];
  float scores[keys / 2];
  float sums[columns / 2];
  RunningSoftmax softmax;

  // The warps that share rows lie on different schedulers, unless a warpgroup needs them all.
  __device__ __forceinline__ explicit LargeRows(int warp)
      : row_warp(form == LargeForm::narrow ? warp / 4 : warp % 4),
        column_warp(form == LargeForm::narrow ? warp % 4 : warp / 4) {}

  __device__ __forceinline__ int lane_row() const { return 16 * row_warp + threadIdx.x % 32 / 4; }

  // Straight from memory, with all loads in flight together. Rows that do not exist repeat the last one.
  template <int first, int end>
  __device__ __forceinline__ void load_queries(const Heads& source, const Problem& problem,
                                               const Assignment& assignment) {
    const char* const rows[2] = {assignment.in(source, problem, min(lane_row(), assignment.rows - 1)),
                                 assignment.in(source, problem, min(lane_row() + 8, assignment.rows - 1))};
    const int own_column = 16 * column_warp + threadIdx.x % 4 * 2;
    const auto for_words = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4 * (end - first); ++i) {
        const int column = own_column + i / 4 * 16 * column_warps + i / 2 % 2 * 8;
        visit(queries[4 * first + i], rows[i % 2], column, column < source.size);
      }
    };
    if (!by_warpgroups && !source.aligned) {
      for_words([&](uint32_t& word, const char* row, int column, bool exists) {
        word = exists ? load_pair_singly(row, source.type, column) : 0;
      });
    } else if (source.type == Type::f32) {
      for_words([](uint32_t& word, const char* row, int column, bool exists) {
        const float2 pair = exists ? *reinterpret_cast<const float2*>(row + 4 * column) : float2{};
        word = pack_halves(pair.x, pair.y);
      });
    } else {
      for_words([](uint32_t& word, const char* row, int column, bool exists) {
        word = exists ? *reinterpret_cast<const uint32_t*>(row + 2 * column) : 0;
      });
      if (source.type == Type::bf16) {
        for_words([](uint32_t& word, const char*, int, bool) {
          word = pack_halves(unpack_bfloats(word).x, unpack_bfloats(word).y);
        });
      }
    }
  }

  // Starts this warp's part of the scores.
  __device__ __forceinline__ void score(uint32_t tile) {
    tile += first_scored_panel * panel_bytes;
    if constexpr (by_warpgroups) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      const uint32_t own = tile + 32 * column_warp;
      pin(scores);
      open_products();
      held_score_step<Type::f16, 0>(scores, queries, describe_tile(own, 0));
#pragma unroll
      for (int step = 1; step < steps; ++step) {
        const int offset = step / panel_steps * panel_bytes + step % panel_steps * 32 * column_warps;
        held_score_step<Type::f16, 1>(scores, queries + 4 * step, describe_tile(own, offset / 16));
      }
      close_products();
#endif
    } else {
      const int lane = threadIdx.x % 32;
      const uint32_t own = piece_offset<64>(lane % 8 + lane / 16 * 8, lane / 8 % 2 + 2 * column_warp);
      clear(scores);
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        const uint32_t first =
            tile + (own ^ step % panel_steps * 32 * column_warps) + step / panel_steps * panel_bytes;
#pragma unroll
        for (int part = 0; part < keys / 16; ++part)
          multiply(scores + 8 * part, queries + 4 * step, load_matrices(first + part * 16 * 128));
      }
    }
  }

  // All warps of these rows end with the same bits.
  __device__ __forceinline__ void add_up_scores(uint32_t exchange) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if constexpr (by_warpgroups) await_products<0>(scores);
#endif
    constexpr int quads = keys / 8;
    const auto place = [&](int warp, int quad) -> float4& {
      return shared_object<float4>(exchange + ((row_warp * column_warps + warp) * quads + quad) * 512 +
                                   threadIdx.x % 32 * 16);
    };
    const auto own = [&](int quad) {
      return float4{scores[4 * quad], scores[4 * quad + 1], scores[4 * quad + 2], scores[4 * quad + 3]};
    };
#pragma unroll
    for (int quad = 0; quad < quads; ++quad) place(column_warp, quad) = own(quad);
    synchronize_some(1 + row_warp, 32 * column_warps);
#pragma unroll
    for (int quad = 0; quad < quads; ++quad) {
      float4 sum = column_warps == 2 ? own(quad) : place(0, quad);
#pragma unroll
      for (int warp = 1; warp < column_warps; ++warp)
        sum = add_scaled(sum, place(column_warps == 2 ? 1 - column_warp : warp, quad), 1);
      memcpy(scores + 4 * quad, &sum, sizeof(sum));
    }
  }

  __device__ __forceinline__ void mix(uint32_t tile, float scale) {
    uint32_t weights[keys / 4];
    softmax.weigh(scores, scale);
    softmax.rescale(sums);
    pack_all<Type::f16>(scores, weights);
    tile += column_warp * (columns / 64) * panel_bytes;
    if constexpr (by_warpgroups) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      start_mixing<Type::f16>(sums, weights, tile);
      await_products<0>(sums);
      pin(weights);
#endif
    } else {
      const uint32_t own = piece_offset<64>(threadIdx.x % 16, threadIdx.x % 32 / 16);
#pragma unroll
      for (int part = 0; part < keys / 16; ++part) {
#pragma unroll
        for (int step = 0; step < columns / 16; ++step) {
          const uint32_t place = tile + (own ^ step % 4 * 32) + step / 4 * panel_bytes + part * 16 * 128;
          multiply(sums + 8 * step, weights + 4 * part, load_transposed_matrices(place));
        }
      }
    }
  }

  // Adds left times a 16 x 16 operand to 16 columns.
  __device__ __forceinline__ static void multiply(float* to, const uint32_t* left, uint4 right) {
    multiply_f16(to, left, right.x, right.y);
    multiply_f16(to + 4, left, right.z, right.w);
  }
};

template <LargeForm form, bool latent>
__device__ __forceinline__ void attend_large(const LargePass& large, uint32_t shared, uint64_t* clock) {
  using Rows = LargeRows<form, latent>;
  constexpr int keys = Rows::keys;
  constexpr LargeShape shape = Rows::shape;
  const Pass& pass = large.pass;
  const Problem& problem = pass.problem;
  const bool looks_early = problem.sequences.settled && pass.list == nullptr;
  looks_early ? release_next_kernel() : await_previous_kernel(clock);
  const Assignment assignment(pass);
  // The shuffles tell the compiler that all lanes agree, without which it waits for each wgmma as it starts.
  const auto agreed = [](int value) { return __shfl_sync(all_lanes, value, 0); };
  if (agreed(assignment.rows) == 0) return leave_idle(looks_early, clock);
  const Item& item = assignment.item;
  const auto visible = [&](int row) {
    return visible_keys(problem.sequences, item, assignment.query(problem, min(row, assignment.rows - 1)));
  };

  const Span split = split_keys(pass, item);
  const int begin = agreed(max(split.begin, visible(0).begin) / keys * keys);
  const int end = agreed(min(split.end, visible(shape.rows()).end));
  using Reads = std::conditional_t<form == LargeForm::narrow, StreamingReads, PlainReads>;
  const LargeStages<form, latent, Reads> stages{problem,
                                                item.slot,
                                                assignment.kv_head,
                                                {visible(0).begin, end},
                                                shared + shape.exchange_bytes(),
                                                Reads::of(pass, item),
                                                large.packed};
  const int first_entries[2] = {stages.look_up(begin), stages.look_up(begin + keys)};
  // Earlier steps wrote all keys but the queries' own, so only the tiles that hold those are fetched again.
  const bool fetches_early = form == LargeForm::narrow && looks_early && stages.only_copies();
#pragma unroll 1
  for (int turn = fetches_early ? -2 : 0; turn < 2; ++turn) {
    const int key = begin + (turn & 1) * keys;
    const int entry = (turn & 1) == 0 ? first_entries[0] : first_entries[1];
    if (turn == 0) await_copies<0>();
    if (turn == 0 && looks_early) await_previous_kernel(clock);
    if (turn < 0 || !fetches_early || key + keys > item.keys - item.queries)
      stages.packed ? stages.fetch_packed(key, entry) : stages.fetch_rows(key, entry);
    commit_copies();
  }

  Rows rows(agreed(threadIdx.x / 32));
  const bool has_rows = Rows::by_warpgroups || 16 * rows.row_warp < assignment.rows;
  constexpr int latent_steps = latent ? shape.value_panels * Rows::panel_steps : 0;
  if (has_rows) {
    if constexpr (latent) rows.template load_queries<0, latent_steps>(large.latent_q, problem, assignment);
    rows.template load_queries<latent_steps, Rows::steps>(problem.q, problem, assignment);
  }
  if (problem.query_sign < 0) {
#pragma unroll
    for (uint32_t& word : rows.queries) word ^= 0x80008000U;
  }
  clear(rows.sums);
  // The keys that all of the warp's rows see.
  const Span unhidden{agreed(visible(16 * rows.row_warp + 15).begin),
                      agreed(visible(16 * rows.row_warp).end)};
  PartialRows partial{pass, assignment, rows.lane_row(), rows.column_warp * Rows::columns};

#pragma unroll 1
  for (int key = begin; key < end; key += keys) {
    if (form == LargeForm::narrow && pass.partition.fixed_splits && key != begin && key % fixed_granule == 0)
      partial.set_aside(rows.softmax, rows.sums);
    const int later = key + 2 * keys;
    const int entry = stages.look_up(later);
    await_copies<1>();
    stages.finish(key);
    if (stages.packed) stages.fetch_packed(later, entry);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if constexpr (Rows::by_warpgroups) fence_for_wgmma();
#endif
    __syncthreads();
    const uint32_t tile = stages.tile_of(key);
    if (has_rows) {
      rows.score(tile);
      // A third stage is free by now, and is filled while the matrix units work.
      if (shape.stages == 3 && !stages.packed) stages.fetch_rows(later, entry);
      rows.add_up_scores(shared);
      if (key < unhidden.begin || key + keys > unhidden.end)
        hide_keys(rows.scores, key, {visible(rows.lane_row()), visible(rows.lane_row() + 8)});
      rows.mix(tile, problem.scale);
    }
    if (shape.stages == 2 || stages.packed) __syncthreads();
    if (shape.stages == 2 && !stages.packed) stages.fetch_rows(later, entry);
    commit_copies();
  }
  await_copies<0>();
  if (has_rows) partial.finish(rows.softmax, rows.sums);
}

template <LargeForm form, bool latent>
__global__ __launch_bounds__(32 * LargeShape::warps,
                             1) void large_kernel(const __grid_constant__ LargePass large, uint64_t* clock) {
  extern __shared__ __align__(1024) char shared[];
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (form != LargeForm::warpgroups)
#endif
    attend_large<form, latent>(large, shared_address(shared), clock);
}

template <bool latent>
void launch_large(Launcher& launcher, const LargePass& large, LargeForm form, int64_t items) {
  const auto kernel = form == LargeForm::narrow ? large_kernel<LargeForm::narrow, latent>
                      : form == LargeForm::wide ? large_kernel<LargeForm::wide, latent>
                                                : large_kernel<LargeForm::warpgroups, latent>;
  launcher.launch(kernel,
                  {blocks_of(items * large.pass.problem.kv_heads), 32 * LargeShape::warps,
                   static_cast<size_t>(large_shape(form, latent).shared_bytes(large.packed))},
                  large);
}

}  // namespace gatefuse::cuda::attention
