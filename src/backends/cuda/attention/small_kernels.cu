// What runs before and after the attention kernels: conversion, the list of items, and the merge of splits.

#include "backends/cuda/attention/output.cuh"
#include "backends/cuda/attention/shared_tile.cuh"
#include "backends/cuda/attention/stages.h"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda::attention {

namespace {

constexpr int threads = 256;

struct ConversionArguments {
  Heads from;
  uint4* to;
  Type type;
  uint32_t tokens;
  uint32_t token_pieces;  // of eight values
  uint32_t head_pieces;
};

// A block converts one token.
__global__ __launch_bounds__(threads) void conversion_kernel(ConversionArguments arguments, uint64_t* clock) {
  await_previous_kernel(clock);
  const Heads& from = arguments.from;
  for (uint32_t piece = threadIdx.x; piece < arguments.token_pieces; piece += threads) {
    const char* row =
        from.at(blockIdx.x / arguments.tokens, blockIdx.x % arguments.tokens, piece / arguments.head_pieces);
    const int column = piece % arguments.head_pieces * 8;
    arguments.to[int64_t{blockIdx.x} * arguments.token_pieces + piece] =
        arguments.type == Type::f16 ? convert_eight<Type::f16>(row, from.type, from.aligned, column, 1)
                                    : convert_eight<Type::bf16>(row, from.type, from.aligned, column, 1);
  }
}

struct ListingArguments {
  Pass pass;
  int items;
  int* counters;
};

// A warp finds one item.
__global__ __launch_bounds__(threads) void listing_kernel(const __grid_constant__ ListingArguments arguments,
                                                          uint64_t* clock) {
  await_previous_kernel(clock);
  const int index = blockIdx.x * (threads / 32) + threadIdx.x / 32;
  if (index >= arguments.items) return;
  const Item item = find_item(arguments.pass, index);
  if (threadIdx.x % 32 == 0) arguments.pass.list[index] = item;
  if (arguments.counters == nullptr) return;
  const bool is_last = item.queries != 0 && find_item(arguments.pass, index + 1).queries == 0;
  if (threadIdx.x % 32 == 0 && (is_last || (index == 0 && item.queries == 0))) {
    arguments.counters[0] = 0;
    arguments.counters[1] = is_last ? index + 1 : 0;
  }
}

// Joins the splits first, first + step, ... of a row.
__device__ __forceinline__ Piece join_splits(const Pass& pass, const Assignment& assignment, int row,
                                             int column, int first, int step) {
  constexpr int in_flight = 8;
  Piece total;
  for (; first < assignment.item.splits; first += in_flight * step) {
    Piece parts[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      if (first + i * step >= assignment.item.splits) continue;
      const int64_t place = assignment.partial_row(pass, first + i * step, row);
      parts[i] = {pass.summaries[place],
                  *reinterpret_cast<const float4*>(pass.partials + place * pass.problem.size + column)};
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i) total.add(parts[i], pass.problem.scale);
  }
  return total;
}

// The blocks of a tile's splits share its rows. A team of threads spans one row. With many splits that need
// not be joined in order, all teams work on the same row.
__global__ __launch_bounds__(threads) void merge_kernel(const __grid_constant__ Pass pass, uint64_t* clock) {
  __shared__ Piece pieces[threads];
  if (pass.problem.sequences.settled) release_next_kernel();
  const Assignment assignment(pass);  // from what earlier kernels wrote
  const Problem& problem = pass.problem;
  const Item& item = assignment.item;
  if (assignment.rows == 0 || item.splits == 1) return leave_idle(true, clock);
  await_previous_kernel(clock);
  const int team_size = problem.size / 4;
  const int teams = threads / team_size;
  const int team = threadIdx.x / team_size;
  const int column = threadIdx.x % team_size * 4;
  if (pass.partition.fixed_splits || item.splits <= 8 || item.splits < assignment.rows) {
    if (team >= teams) return;
    for (int row = item.split + team * item.splits; row < assignment.rows; row += teams * item.splits)
      store_piece(problem, assignment, row, column, join_splits(pass, assignment, row, column, 0, 1));
    return;
  }
  const int row = item.split;
  if (row >= assignment.rows) return;
  if (team < teams) pieces[threadIdx.x] = join_splits(pass, assignment, row, column, team, teams);
  __syncthreads();
  if (team != 0) return;
  Piece total;
#pragma unroll 4
  for (int other = 0; other < teams; ++other)
    total.add(pieces[other * team_size + threadIdx.x], problem.scale);
  store_piece(problem, assignment, row, column, total);
}

}  // namespace

void launch_conversion(Launcher& launcher, const Heads& from, const Tensor& to) {
  const auto head_pieces = static_cast<uint32_t>(to.columns() / 8);
  launcher.launch(conversion_kernel, {blocks_of(to.shape[0] * to.shape[1]), threads},
                  {from, static_cast<uint4*>(to.data), to.type, static_cast<uint32_t>(to.shape[1]),
                   static_cast<uint32_t>(to.shape[2]) * head_pieces, head_pieces});
}

void launch_listing(Launcher& launcher, const Pass& pass, int64_t items, int* counters) {
  launcher.launch(listing_kernel, {blocks_of(divide_up(items, threads / 32)), threads},
                  {pass, static_cast<int>(items), counters});
}

void launch_merge(Launcher& launcher, const Pass& pass, int64_t items) {
  launcher.launch(merge_kernel, {blocks_of(items * pass.problem.kv_heads), threads}, pass);
}

}  // namespace gatefuse::cuda::attention
