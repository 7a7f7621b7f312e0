// The plain form, which gives a token the same bits in any batch.
//
// The columns of a head's state are independent. A block keeps 16 of them in registers, with eight lanes for
// each, and runs through one sequence. Its warps first bring a batch of tokens into shared memory.

#include "backends/cuda/access.cuh"
#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/operators.h"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/recurrence/fused/launch.h"

namespace gatefuse::cuda {

namespace {

constexpr int columns = delta_head_step;
constexpr int column_lanes = 8;
constexpr int threads = columns * column_lanes;
constexpr int warps = threads / 32;
constexpr int batch = 16;

struct DeltaArguments {
  View q, k, v, decay, decay_bias, decay_scale, strength, out;
  View state;  // of one slot
  int64_t slot_stride;
  StretchList stretches;
  int heads;
  int key_heads;
  bool tiled_heads;
  float eps;
};

// Heads are padded with zeros to `size`.
template <int size>
struct Batch {
  float4 q[batch][size / 4];
  float4 k[batch][size / 4];
  float values[batch][columns];  // v, and then the results
  float kept[batch];
  float strength[batch];
};

// By all warps, each of which takes every fourth token.
template <int size>
__device__ __forceinline__ void stage_heads(const View& view, int first, int count, int head, float eps,
                                            float divisor, float4 (&staged)[batch][size / 4]) {
  constexpr int quads = divide_up(size / 4, 32);
  const int lane = threadIdx.x % 32;
  const auto token = [](int i) { return i / quads * warps + static_cast<int>(threadIdx.x / 32); };
  float4 values[batch / warps * quads];
  load_fours(view, values, [&](int i) {
    return Place{view.row(first + token(i), head),
                 token(i) < count ? 4 * (i % quads * 32 + lane) : view.columns};
  });
#pragma unroll
  for (int i = 0; i < batch / warps * quads; i += quads) {
    float squares = 0;
#pragma unroll
    for (int j = 0; j < quads; ++j) squares = add_dot(squares, values[i + j], values[i + j]);
    const float factor = rsqrtf((warp_sum(squares) + eps) * divisor);
#pragma unroll
    for (int j = 0; j < quads; ++j) {
      if (j * 32 + lane < size / 4) staged[token(i)][j * 32 + lane] = values[i + j] * factor;
    }
  }
}

__device__ __forceinline__ float column_sum(float4 parts) {
  float sum = (parts.x + parts.y) + (parts.z + parts.w);
#pragma unroll
  for (int distance = 1; distance < column_lanes; distance *= 2)
    sum += __shfl_xor_sync(all_lanes, sum, distance);
  return sum;
}

__device__ __forceinline__ float4 add_products(float4 sums, float4 a, float4 b) {
  return {fmaf(a.x, b.x, sums.x), fmaf(a.y, b.y, sums.y), fmaf(a.z, b.z, sums.z), fmaf(a.w, b.w, sums.w)};
}

template <int size, bool stores_each>
__global__ __launch_bounds__(threads) void delta_kernel(const __grid_constant__ DeltaArguments arguments,
                                                        uint64_t* clock) {
  __shared__ Batch<size> staged;
  await_previous_kernel(clock);
  const Stretch stretch = arguments.stretches[blockIdx.x / arguments.heads];
  if (stretch.first == stretch.end) return;
  const int head = blockIdx.x % arguments.heads;
  const int key_head =
      arguments.tiled_heads ? head % arguments.key_heads : head / (arguments.heads / arguments.key_heads);
  const int first_column = blockIdx.y * columns;
  const int column = threadIdx.x / column_lanes;
  const int part = threadIdx.x % column_lanes;
  const View& out = arguments.out;
  if (stretch.slot < 0) {
    for (int token = stretch.first + part; token < stretch.end; token += column_lanes)
      store(out.row(token, head), out.type, first_column + column, 0);
    return;
  }

  constexpr int quads = size / 4 / column_lanes;
  float4 state[quads];
  const auto for_cells = [&](int slot, auto body) {
#pragma unroll
    for (int i = 0; i < 4 * quads; ++i) {
      const int row = 4 * (i / 4 * column_lanes + part) + i % 4;
      char* cells = arguments.state.row(head, row) + slot * arguments.slot_stride;
      body(reinterpret_cast<float*>(state)[i], row < arguments.q.columns,
           reinterpret_cast<float*>(cells) + first_column + column);
    }
  };
  for_cells(stretch.slot,
            [&](float& own, bool exists, const float* cell) { own = exists && !stretch.fresh ? *cell : 0; });
  const auto store_state = [&](int slot) {
    for_cells(slot, [](float own, bool exists, float* cell) {
      if (exists) *cell = own;
    });
  };

  const auto scalar = [&](const View& view, int token) { return load(view.row(token), view.type, head); };
  for (int first = stretch.first; first < stretch.end; first += batch) {
    const int count = min(batch, stretch.end - first);
    if (threadIdx.x < count) {
      const float rate = scalar(arguments.decay, first + threadIdx.x) + scalar(arguments.decay_bias, 0);
      const float softplus = fmaxf(rate, 0) + log1pf(expf(-fabsf(rate)));
      staged.kept[threadIdx.x] = expf(scalar(arguments.decay_scale, 0) * softplus);
      staged.strength[threadIdx.x] = logistic(scalar(arguments.strength, first + threadIdx.x));
    }
    const int own_column = threadIdx.x % columns;
    for (int token = threadIdx.x / columns; token < count; token += column_lanes) {
      staged.values[token][own_column] =
          load(arguments.v.row(first + token, head), arguments.v.type, first_column + own_column);
    }
    stage_heads<size>(arguments.k, first, count, key_head, arguments.eps, 1, staged.k);
    stage_heads<size>(arguments.q, first, count, key_head, arguments.eps, arguments.q.columns, staged.q);
    __syncthreads();

#pragma unroll 2
    for (int token = 0; token < count; ++token) {
      float4 keys[quads];
      float4 sums{};
#pragma unroll
      for (int i = 0; i < quads; ++i) {
        keys[i] = staged.k[token][i * column_lanes + part];
        sums = add_products(sums, state[i], keys[i]);
      }
      const float kept = staged.kept[token];
      const float correction =
          staged.strength[token] * fmaf(-kept, column_sum(sums), staged.values[token][column]);
      sums = {};
#pragma unroll
      for (int i = 0; i < quads; ++i) {
        state[i] = add_scaled(state[i] * kept, keys[i], correction);
        sums = add_products(sums, state[i], staged.q[token][i * column_lanes + part]);
      }
      const float result = column_sum(sums);
      __syncwarp();
      if (part == 0) staged.values[token][column] = result;
      if constexpr (stores_each) store_state(arguments.stretches.slot_after(stretch, first + token));
    }
    __syncthreads();
    for (int token = threadIdx.x / columns; token < count; token += column_lanes)
      store(out.row(first + token, head), out.type, first_column + own_column,
            staged.values[token][own_column]);
  }
  if constexpr (!stores_each) store_state(stretch.slot);
}

template <int size>
auto kernel_for(const GatedDelta& operation) {
  return operation.sequences.token_slots ? delta_kernel<size, true> : delta_kernel<size, false>;
}

}  // namespace

const char* queue(Launcher& launcher, const GatedDelta& operation) {
  if (operation.is_fused()) return delta::queue_fused(launcher, operation);
  const DeltaArguments arguments{view_of(operation.q),
                                 view_of(operation.k),
                                 view_of(operation.v),
                                 view_of(operation.decay),
                                 view_of(operation.decay_bias),
                                 view_of(operation.decay_scale),
                                 view_of(operation.strength),
                                 view_of(operation.out),
                                 view_of(operation.state.select(0, 0)),
                                 operation.state.strides[0],
                                 operation.stretches(),
                                 static_cast<int>(operation.v.shape[1]),
                                 static_cast<int>(operation.q.shape[1]),
                                 operation.tiled_heads,
                                 operation.eps};
  const dim3 blocks =
      blocks_of(int64_t{arguments.stretches.size()} * arguments.heads, operation.v.columns() / columns);
  launcher.launch(
      operation.q.columns() <= 128 ? kernel_for<128>(operation) : kernel_for<largest_delta_head>(operation),
      {blocks, threads}, arguments);
  return "delta rule";
}

}  // namespace gatefuse::cuda
