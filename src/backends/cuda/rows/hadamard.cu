// A thread holds one quad of out, counted through all tokens. The butterflies run within the quad, then
// between lanes, and then through shared memory, three levels at a time.

#include <algorithm>

#include "backends/cuda/rows/forms.cuh"

namespace gatefuse::cuda {

namespace {

struct HadamardArguments {
  View x;  // a token's pieces, [A, B, C]
  View signs, out;
  int64_t token_stride;
  uint32_t inner;  // B
  uint32_t block_quads;
  uint32_t total_quads;
  float scale;
  bool inverse;
};

constexpr int most_threads = largest_hadamard_block / 4;

__device__ __forceinline__ float4 add_signed(float4 sum, float4 term, bool subtracts) {
  const float sign = subtracts ? -1.0F : 1.0F;
  return multiply_add(term, {sign, sign, sign, sign}, sum);
}

// All threads of the block call this.
__device__ __forceinline__ float4 transform(float4 value, uint32_t block_quads) {
  extern __shared__ float4 exchanged[];
  value = {value.x + value.y, value.x - value.y, value.z + value.w, value.z - value.w};
  value = {value.x + value.z, value.y + value.w, value.x - value.z, value.y - value.w};
#pragma unroll
  for (uint32_t distance = 1; distance < 32; distance *= 2) {
    if (distance >= block_quads) break;
    const auto partner = [&](float own) { return __shfl_xor_sync(all_lanes, own, distance); };
    value = add_signed({partner(value.x), partner(value.y), partner(value.z), partner(value.w)}, value,
                       (threadIdx.x & distance) != 0);
  }
  for (uint32_t shift = 5; 1U << shift < block_quads; shift += 3) {
    if (shift != 5) __syncthreads();
    exchanged[threadIdx.x] = value;
    __syncthreads();
    const uint32_t radix = min(block_quads >> shift, 8U);
    const uint32_t own = (threadIdx.x >> shift) & (radix - 1);
    const float4* first = exchanged + (threadIdx.x - (own << shift));
    value = *first;
#pragma unroll
    for (uint32_t other = 1; other < 8; ++other) {
      if (other < radix) value = add_signed(value, first[other << shift], __popc(own & other) % 2 != 0);
    }
  }
  return value;
}

template <bool aligned>
__global__ __launch_bounds__(most_threads) void hadamard_kernel(
    const __grid_constant__ HadamardArguments arguments, uint64_t* clock) {
  // The threads past the end repeat the last quad, and write nothing.
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t quad = min(index, arguments.total_quads - 1);
  const uint32_t row_quads = arguments.out.columns / 4;
  const uint32_t token = quad / row_quads;
  const uint32_t column = quad % row_quads * 4;
  const uint32_t piece_size = arguments.x.columns;
  const uint32_t piece = column / piece_size;
  auto x = quad_row<aligned>(arguments.x, piece / arguments.inner, piece % arguments.inner);
  x.data += token * arguments.token_stride;
  const auto signs = quad_row<aligned>(arguments.signs);
  const auto out = quad_row<aligned>(arguments.out, token);
  await_previous_kernel(clock);

  const Quad held = x.template fetch_within<Use::once>(column % piece_size);
  float4 factors{1, 1, 1, 1};
  if (signs.data != nullptr) factors = signs.widen(signs.template fetch_within<Use::once>(column));
  float4 value = x.widen(held) * arguments.scale;
  if (!arguments.inverse) value = times(value, factors);
  value = transform(value, arguments.block_quads);
  if (arguments.inverse) value = times(value, factors);
  if (index == quad) out.put_within(column, out.narrow(value));
}

}  // namespace

const char* queue(Launcher& launcher, const Hadamard& operation) {
  const Tensor pieces = operation.pieces();
  const int64_t tokens = pieces.shape[0];
  const HadamardArguments arguments{.x = view_of(pieces.select(0, 0)),
                                    .signs = view_of(operation.signs),
                                    .out = view_of(operation.out),
                                    .token_stride = pieces.strides[0],
                                    .inner = static_cast<uint32_t>(pieces.shape[2]),
                                    .block_quads = static_cast<uint32_t>(operation.block_size / 4),
                                    .total_quads = blocks_of(tokens * operation.columns() / 4).x,
                                    .scale = operation.scale(),
                                    .inverse = operation.inverse};
  const bool aligned = all_aligned({arguments.x, view_of(pieces), arguments.signs, arguments.out});
  const int threads = std::max(operation.block_size / 4, 128);
  const Grid grid{.blocks = blocks_of(divide_up<int64_t>(arguments.total_quads, threads)),
                  .threads = threads,
                  .shared_bytes = threads * sizeof(float4)};
  launcher.launch(aligned ? hadamard_kernel<true> : hadamard_kernel<false>, grid, arguments);
  return "butterflies";
}

}  // namespace gatefuse::cuda
