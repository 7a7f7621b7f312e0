// An adapter's two products for a few tokens, in one launch. The blocks of a cluster share out the columns of
// the first and the rows of the second. Both matrices reach shared memory while the main matmul still runs.
// Where x is known to be ready, both products run beside it too, and only the adding waits.

#include "backends/cuda/access.cuh"
#include "backends/cuda/adapter.h"
#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/ptx/cluster.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/shared_memory.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int threads = 512;
constexpr int cluster_blocks = 8;
constexpr int block_rows = 256;
constexpr int rank_lanes = 16;  // that share a row of the first product
constexpr int most_ranks = Adapter::most_small_ranks;

// A piece is 8 halves.
struct AdapterArguments {
  View x, norm_weight, down, up, out;
  int block_pieces;  // of a row of `down`
  float eps, scale;
  bool settled;
  bool has_x;  // from the start

  // Odd, so that neighbouring rows share no banks.
  GATEFUSE_INLINE int up_pitch() const { return up.columns / 8 | 1; }
  size_t shared_bytes() const { return 16 * ((up.columns + 4) * block_pieces + block_rows * up_pitch()); }
};

__device__ __forceinline__ void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;");
#endif
}

__device__ __forceinline__ void await_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// Past L1, like load_early.
__device__ __forceinline__ float4 load_four_early(const View& view, const char* row, int index) {
  if (view.vectors && view.type == Type::f32) return __ldcg(reinterpret_cast<const float4*>(row) + index / 4);
  const auto one = [&](int i) { return load_early(row, view.type, index + i); };
  return {one(0), one(1), one(2), one(3)};
}

__device__ __forceinline__ float4 widen(uint32_t first, uint32_t second) {
  const float2 low = unpack_halves(first);
  const float2 high = unpack_halves(second);
  return {low.x, low.y, high.x, high.y};
}

__device__ __forceinline__ float add_piece(float sum, uint4 halves, const float4* values) {
  return sum + (add_dot(0, widen(halves.x, halves.y), values[0]) +
                add_dot(0, widen(halves.z, halves.w), values[1]));
}

__global__ GATEFUSE_CLUSTER(cluster_blocks)
    __launch_bounds__(threads, 2) void adapter_kernel(const __grid_constant__ AdapterArguments arguments,
                                                      uint64_t* clock) {
  extern __shared__ __align__(16) float dynamic_memory[];
  // After the ranks comes the sum of x's squares.
  __shared__ float parts[cluster_blocks][most_ranks + 1];
  __shared__ __align__(16) float inner[most_ranks + 1];
  const int ranks = arguments.up.columns;
  const int member = blockIdx.x % cluster_blocks;
  const int first_piece = member * arguments.block_pieces;
  const int pieces = max(min(arguments.block_pieces, arguments.x.columns / 8 - first_piece), 0);
  const int row = blockIdx.x * block_rows + threadIdx.x;
  const bool has_row = threadIdx.x < block_rows && row < arguments.out.columns;
  auto* plain = reinterpret_cast<float4*>(dynamic_memory);
  float4* weighted = plain + 2 * arguments.block_pieces;
  auto* down = reinterpret_cast<uint4*>(weighted + 2 * arguments.block_pieces);
  uint4* up = down + ranks * arguments.block_pieces + threadIdx.x * arguments.up_pitch();

  arrive_in_cluster();  // All blocks must be there before any is written to.
  if (arguments.settled) {
    release_next_kernel();
  } else {
    await_previous_kernel(nullptr);
  }
  for (int rank = threadIdx.x / 32; rank < ranks; rank += threads / 32) {
    for (int piece = threadIdx.x % 32; piece < pieces; piece += 32) {
      copy_16_async(shared_address(down + rank * pieces + piece),
                    arguments.down.row(rank) + 16 * (first_piece + piece));
    }
  }
  for (int piece = 0; has_row && piece < ranks / 8; ++piece)
    copy_16_async(shared_address(up + piece), arguments.up.row(row) + 16 * piece);
  commit_copies();
  touch_arguments(arguments);
  if (!arguments.has_x) await_previous_kernel(clock);

  const bool has_norm = arguments.norm_weight.data != nullptr;
  for (int four = threadIdx.x; four < 2 * pieces; four += threads) {
    const int column = 8 * first_piece + 4 * four;
    const float4 values = load_four_early(arguments.x, arguments.x.row(blockIdx.y), column);
    weighted[four] =
        has_norm ? values * load_four(arguments.norm_weight, arguments.norm_weight.data, column) : values;
    plain[four] = values;
  }
  await_copies<0>();
  __syncthreads();
  await_cluster();

  const int lane = threadIdx.x % rank_lanes;
  // The ranks are even in number, so both halves of a warp take the same turns.
  for (int rank = threadIdx.x / rank_lanes; rank < ranks + 2; rank += threads / rank_lanes) {
    float sum = 0;
    if (rank < ranks) {
#pragma unroll 2
      for (int piece = lane; piece < pieces; piece += rank_lanes)
        sum = add_piece(sum, down[rank * pieces + piece], weighted + 2 * piece);
    } else if (has_norm) {
      for (int four = lane; four < 2 * pieces; four += rank_lanes)
        sum = add_dot(sum, plain[four], plain[four]);
    }
#pragma unroll
    for (int distance = rank_lanes / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(all_lanes, sum, distance);
    if (lane < cluster_blocks && rank <= ranks) const_cast<float&>(in_block(parts[member][rank], lane)) = sum;
  }
  synchronize_cluster();
  if (threadIdx.x <= ranks) {
    float sum = 0;
#pragma unroll
    for (const auto& part : parts) sum += part[threadIdx.x];
    inner[threadIdx.x] = sum;
  }
  __syncthreads();

  if (!has_row) return;
  float sum = 0;
#pragma unroll 2
  for (int piece = 0; piece < ranks / 8; ++piece)
    sum = add_piece(sum, up[piece], reinterpret_cast<const float4*>(inner) + 2 * piece);
  const float factor = has_norm ? rsqrtf(inner[ranks] / arguments.x.columns + arguments.eps) : 1.0F;
  char* out = unforeseen(arguments.out.row(blockIdx.y));
  const float product = bit_cast<float>(unforeseen(bit_cast<int>(sum * (factor * arguments.scale))));
  if (arguments.has_x) await_previous_kernel(clock);
  if (arguments.out.type == Type::f32) {
    // The memory does the adding, so nothing waits for the old value.
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(reinterpret_cast<float*>(out) + row), "f"(product));
  } else {
    store(out, arguments.out.type, row, load_early(out, arguments.out.type, row) + product);
  }
}

}  // namespace

void launch_adapter(Launcher& launcher, const Linear& call, bool has_x) {
  const Linear::Fusion& fusion = call.fusion;
  const AdapterArguments arguments{
      .x = view_of(call.x),
      .norm_weight = view_of(fusion.norm_weight),
      .down = view_of(fusion.adapter.down),
      .up = view_of(fusion.adapter.up),
      .out = view_of(call.out),
      .block_pieces = divide_up(static_cast<int>(call.x.columns() / 8), cluster_blocks),
      .eps = fusion.eps,
      .scale = fusion.residual ? fusion.scale : 1,
      .settled = fusion.settled,
      .has_x = has_x};
  const int64_t blocks = round_up(divide_up(call.out.columns(), block_rows), cluster_blocks);
  launcher.launch(adapter_kernel, {blocks_of(blocks, call.x.shape[0]), threads, arguments.shared_bytes()},
                  arguments);
}

}  // namespace gatefuse::cuda
