// What runs before and after the attention kernels: conversion, the merge of splits, and the gate.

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
        arguments.type == Type::f16
            ? convert_eight<Type::f16>(row, from.type, from.aligned, column, from.size, 1)
            : convert_eight<Type::bf16>(row, from.type, from.aligned, column, from.size, 1);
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
      parts[i] = {pass.summaries[place], *reinterpret_cast<const float4*>(
                                             pass.partials + place * pass.problem.partial_size + column)};
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i) total.add(parts[i], pass.problem.scale);
  }
  return total;
}

__device__ __forceinline__ float4 shares_of(float4 logits) {
  return {logistic(logits.x), logistic(logits.y), logistic(logits.z), logistic(logits.w)};
}

struct GateArguments {
  Problem problem;
  View gate;
};

// For calls without a merge. A thread takes four values.
__global__ __launch_bounds__(threads) void gate_kernel(const __grid_constant__ GateArguments arguments,
                                                       uint64_t* clock) {
  const auto& [problem, gate] = arguments;
  const uint32_t head_quads = problem.partial_size / 4;
  const uint32_t quad = blockIdx.y * threads + threadIdx.x;
  const int head = quad / head_quads;
  const int column = quad % head_quads * 4;
  touch_arguments(arguments);
  await_previous_kernel(clock);
  if (head >= problem.kv_heads * problem.group) return;
  const View out{nullptr, {}, Type::f32, problem.out.size, problem.out.aligned};
  char* row = problem.out.at(0, blockIdx.x, head);
  const float4 logits = load_four(gate, gate.row(blockIdx.x, head), column);
  store_four(out, row, column, load_four(out, row, column) * shares_of(logits));
}

struct MergeArguments {
  Pass pass;
  View gate;  // it and the results are aligned
};

// Null if there is none.
__device__ __forceinline__ const float4* gate_at(const MergeArguments& arguments,
                                                 const Assignment& assignment, int row, int column) {
  if (arguments.gate.data == nullptr || row >= assignment.rows) return nullptr;
  const Problem& problem = arguments.pass.problem;
  const int token = assignment.item.first_token + assignment.query(problem, row);
  return reinterpret_cast<const float4*>(arguments.gate.row(token, assignment.head(problem, row))) +
         column / 4;
}

__device__ __forceinline__ float4 fetch(const float4* address) {
  return address != nullptr ? __ldcg(address) : float4{};
}

// For rows that were not split, and so lack only their gate. Little is left to do after the wait.
__device__ __forceinline__ void gate_rows(const MergeArguments& arguments, const Assignment& assignment,
                                          int team, int teams, int column, uint64_t* clock) {
  constexpr int in_flight = 2;
  const Problem& problem = arguments.pass.problem;
  const int step = in_flight * teams;
  // The first round is a rehearsal.
#pragma unroll 1
  for (int first = team - unforeseen(step); first < assignment.rows; first += step) {
    const float4* gates[in_flight];
    float4* places[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const int row = first < 0 ? assignment.rows : first + i * teams;
      gates[i] = unforeseen(gate_at(arguments, assignment, row, column));
      char* out = assignment.in(problem.out, problem, row);
      places[i] = unforeseen(gates[i] != nullptr ? reinterpret_cast<float4*>(out) + column / 4 : nullptr);
    }
    if (first == team) await_previous_kernel(clock);
    float4 values[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) values[i] = fetch(places[i]) * shares_of(fetch(gates[i]));
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      if (places[i] != nullptr) __stcg(places[i], values[i]);
    }
  }
}

// The blocks of a tile's splits share its rows. A team of threads spans one row. With many splits that need
// not be joined in order, all teams work on the same row, or on a quarter of a long one.
__global__ __launch_bounds__(threads) void merge_kernel(const __grid_constant__ MergeArguments arguments,
                                                        uint64_t* clock) {
  __shared__ Piece pieces[threads];
  const Pass& pass = arguments.pass;
  if (pass.problem.sequences.settled) release_next_kernel();
  const Assignment assignment(pass);  // from what earlier kernels wrote
  const Problem& problem = pass.problem;
  const Item& item = assignment.item;
  const bool has_gate = arguments.gate.data != nullptr;
  const bool shares_rows = problem.partial_size == 512 && !pass.partition.fixed_splits && item.splits > 8 &&
                           item.splits >= 4 * assignment.rows;
  const int part_bits = shares_rows ? 2 : 0;
  if (item.split >> part_bits >= assignment.rows || (item.splits == 1 && !has_gate))
    return leave_idle(true, clock);
  const int team_size = problem.partial_size / 4 >> part_bits;
  const int teams = threads / team_size;
  const int team = threadIdx.x / team_size;
  const int column = ((shares_rows ? item.split % 4 * team_size : 0) + threadIdx.x % team_size) * 4;
  if (item.splits == 1) {
    if (team < teams) gate_rows(arguments, assignment, team, teams, column, clock);
    return;
  }
  touch_arguments(arguments);
  await_previous_kernel(clock);
  const auto finish = [&](int row, const Piece& piece, float4 logits) {
    const float4 values = piece.values * final_factor(problem, assignment.head(problem, row), piece.summary);
    store_finished(problem, assignment.in(problem.out, problem, row), column,
                   has_gate ? values * shares_of(logits) : values);
  };
  if (pass.partition.fixed_splits || item.splits <= 8 || item.splits < assignment.rows) {
    if (team >= teams) return;
    for (int row = item.split + team * item.splits; row < assignment.rows; row += teams * item.splits) {
      const float4 logits = fetch(gate_at(arguments, assignment, row, column));
      finish(row, join_splits(pass, assignment, row, column, 0, 1), logits);
    }
    return;
  }
  const int row = item.split >> part_bits;
  const float4 logits = fetch(gate_at(arguments, assignment, row, column));
  if (team < teams) pieces[threadIdx.x] = join_splits(pass, assignment, row, column, team, teams);
  __syncthreads();
  if (team != 0) return;
  Piece total;
#pragma unroll 4
  for (int other = 0; other < teams; ++other)
    total.add(pieces[other * team_size + threadIdx.x], problem.scale);
  finish(row, total, logits);
}

}  // namespace

void launch_conversion(Launcher& launcher, const Heads& from, const Tensor& to) {
  const auto head_pieces = static_cast<uint32_t>(to.columns() / 8);
  launcher.launch(conversion_kernel, {blocks_of(to.shape[0] * to.shape[1]), threads},
                  {from, static_cast<uint4*>(to.data), to.type, static_cast<uint32_t>(to.shape[1]),
                   static_cast<uint32_t>(to.shape[2]) * head_pieces, head_pieces});
}

void launch_merge(Launcher& launcher, const Pass& pass, int64_t items, const View& gate) {
  launcher.launch(merge_kernel, {blocks_of(items * pass.problem.kv_heads), threads}, {pass, gate});
}

void launch_gate(Launcher& launcher, const Problem& problem, const View& gate) {
  const int64_t quads = int64_t{problem.kv_heads} * problem.group * (problem.partial_size / 4);
  launcher.launch(gate_kernel, {blocks_of(problem.sequences.tokens, divide_up(quads, threads)), threads},
                  {problem, gate});
}

}  // namespace gatefuse::cuda::attention
