// The workers' part in a product. Thread 16r + 8s + g finishes row g of side s of the block's strip r.
#pragma once

#include "backends/cuda/layers/routing.cuh"
#include "backends/cuda/layers/units.cuh"

namespace gatefuse::cuda::layers {

// All of one output but its sum.
struct Output {
  int place = absent;  // in the mail
  float scale = 1;
  float bias = 0;
  float weight = 1;
  float out_scale = 1;
  float residual = 0;
  int up_row = 0;  // of an adapter
  float side_product = 0;
};

// Of all slots, where they are combined.
__device__ __forceinline__ float combined_bias(const Matrix& matrix, const Choices& chosen, int row) {
  float sum = 0;
#pragma unroll 4
  for (int slot = 0; slot < matrix.slots; ++slot)
    sum = fmaf(chosen.weights[slot], __ldg(matrix.biases[0] + chosen.ids[slot] * matrix.rows + row), sum);
  return sum;
}

// The results of gate and up get their slot's weight, so down only adds.
__device__ __forceinline__ Output locate_output(const Worker& worker, const Product& product, int strips) {
  const Choices& chosen = worker.memory.chosen;
  const int index = threadIdx.x / Block::strip_places;
  Output output;
  if (index >= strips) return output;
  int last = 0;
#pragma unroll
  for (int i = 1; i < VectorBlock::most_matrices; ++i)
    last += blockIdx.x + index * gridDim.x >= product.matrices[i].first_strip ? 1 : 0;
  const Matrix& matrix = product.matrices[last];
  const Strip strip(matrix, index);
  const int own_row = threadIdx.x & (product.gated ? warp_pairs - 1 : Block::strip_places - 1);
  if (own_row >= strip.rows) return output;

  const int row = strip.first_row + own_row;
  const int side = threadIdx.x / warp_pairs % 2;
  if (!product.gated || side == 0) output.place = matrix.out + strip.slot * matrix.rows + row;
  output.up_row = product.gated ? side * matrix.rows + row : output.place - product.matrices[0].out;
  // The block has collected it before, as an input.
  if (product.residual != absent) output.residual = load_relaxed(worker.mail(product.residual) + row);
  const float* bias = matrix.biases[side];
  if (product.combines && matrix.is_routed) {
    if (bias != nullptr) output.bias = combined_bias(matrix, chosen, row);
    return output;
  }
  const int expert = matrix.is_routed ? chosen.ids[strip.slot] : 0;
  if (bias != nullptr) output.bias = __ldg(bias + expert * matrix.rows + row);
  if (matrix.scales[side] != nullptr) output.scale = __ldg(matrix.scales[side] + expert);
  if (matrix.out_scales != nullptr) output.out_scale = __ldg(matrix.out_scales + expert);
  if (product.routes)
    output.weight = matrix.is_routed ? chosen.weights[strip.slot] : worker.memory.shared_weight;
  return output;
}

// Of a value from each worker.
__device__ __forceinline__ float sum_of_workers(const float4* values) {
  const float4 sums = add_scaled(add_scaled(values[0], values[1], 1), add_scaled(values[2], values[3], 1), 1);
  return (sums.x + sums.y) + (sums.z + sums.w);
}

// By whole warps.
__device__ __forceinline__ void finish_output(const Worker& worker, const Product& product,
                                              const Output& output) {
  auto* parts = reinterpret_cast<float4*>(block_sums() + threadIdx.x * Block::place_sums);
  const Ending ending = product.ending;
  const bool gated = product.gated;
  const float rms = rsqrtf(fmaf(sum_of_workers(worker.memory.squares), ending.inverse_columns, ending.eps));
  float sum =
      fmaf(sum_of_workers(parts) * (ending.inverse_columns != 0 ? rms : 1), output.scale, output.bias);
  sum = fmaf(output.side_product, ending.inverse_columns != 0 ? rms : 1, sum);
  if (gated) {
    const float up = __shfl_xor_sync(all_lanes, sum, warp_pairs);
    with_activation(ending.activation, [&](auto activate) { sum = activate(sum, up); });
    sum *= output.weight * output.out_scale;
  }
  sum = fmaf(sum, ending.scale, output.residual);
  if (output.place != absent) {
    post(worker.mail(output.place), sum);
    if (product.result != nullptr) product.result[output.place - product.matrices[0].out] = sum;
  }
#pragma unroll
  for (int i = 0; i < Block::workers / 4; ++i) parts[i] = {};
  __syncwarp();
}

__device__ __forceinline__ void run_product(const Worker& worker, const Product& product, Units& units) {
  const bool routes = product.routes;
  const int strips = product.strips.of_block(blockIdx.x);
  if (routes) {
    if (worker.from_the_last() == 0) choose_experts(worker, product.choice);
    if (worker.from_the_last() == 1) weigh_shared_expert(worker, product.choice);
    synchronize_workers();
  }
  const SideProduct& adapter = product.adapter;
  const bool has_rank = own_rank() < adapter.ranks;
  const uint16_t* down = has_rank ? adapter.down + own_rank() * product.input.first_columns : nullptr;
  const bool finishes = 32 * worker.warp < strips * Block::strip_places;
  Output output;
  // After a router, the input has no spans.
  stage_input(worker, product.input, down, [&] {
    output = locate_output(worker, product, strips);
    __syncwarp();
    units.begin(strips * product.strip_units);
  });
  if (!routes) synchronize_workers();
  if (has_rank && worker.from_the_last() == 0) post_inner(worker, adapter);
  units.multiply(worker, product.input);
  if (adapter.ranks != 0 && finishes) output.side_product = side_product(worker, adapter, output.up_row);
  synchronize_workers();
  if (finishes) finish_output(worker, product, output);
  if (routes && worker.from_the_last() == 0) await_answer();
  // The next stage's loads would hold up the stores.
  synchronize_workers();
}

}  // namespace gatefuse::cuda::layers
