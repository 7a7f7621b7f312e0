// Runs through the chunks of a sequence. The columns of a state are independent, so a warp keeps 16 of them
// in registers as the matrix instruction's sums, and needs nothing from other warps. All is transposed, which
// makes each result the left operand of the next product. Other warps bring the next chunk meanwhile.

#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/recurrence/fused/column.cuh"
#include "backends/cuda/recurrence/fused/state_products.cuh"

namespace gatefuse::cuda::delta {

namespace {

constexpr int warp_columns = delta_head_step;
constexpr int block_columns = 4 * warp_columns;
constexpr int threads = copying_threads + 32 * block_columns / warp_columns;

template <class Tile>
struct Stage {
  static constexpr int count = Tile::size == usual_size ? 2 : 1;  // as many as every GPU has room for
  Tile tile;
  Tables tables;
  float values[chunk_tokens][block_columns + 4];
};

// With zeros past the last token and the last column.
__device__ __forceinline__ void copy_values_async(float (&to)[chunk_tokens][block_columns + 4],
                                                  const View& from, int first, int end, int head) {
  constexpr int row_threads = block_columns / 4;
  const int own = threadIdx.x % row_threads * 4;
  const int column = blockIdx.y * block_columns + own;
#pragma unroll
  for (int token = threadIdx.x / row_threads; token < chunk_tokens; token += copying_threads / row_threads) {
    const bool exists = first + token < end && column < from.columns;
    copy_part_of_16_async(shared_address(&to[token][own]),
                          exists ? from.row(first + token, head) + column * sizeof(float) : from.data,
                          exists ? 16 : 0);
  }
}

// A lane's share of rows of floats: two neighbouring columns, which stand for the instruction's rows g and
// g + 8, in two of every eight rows.
struct Rows {
  Column pairs;

  __device__ __forceinline__ Rows(char* start, int64_t stride, int rows, int column)
      : pairs(start + threadIdx.x % 4 * 2 * stride, stride, column + threadIdx.x % 32 / 4 * 2,
              rows - static_cast<int>(threadIdx.x % 4 * 2)) {}

  template <int tiles>
  __device__ __forceinline__ void load(Sums (&sums)[tiles]) const {
#pragma unroll
    for (int i = 0; i < 2 * tiles; ++i) {
      const int row = i / 2 * 8 + i % 2;
      const float2 pair = pairs.load<float2>(row);
      sums[i / 2][i % 2] = pair.x;
      sums[i / 2][i % 2 + 2] = pair.y;
    }
  }

  template <int tiles>
  __device__ __forceinline__ void store(const Sums (&sums)[tiles]) const {
#pragma unroll
    for (int i = 0; i < 2 * tiles; ++i) {
      const int row = i / 2 * 8 + i % 2;
      pairs.store(row, float2{sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]});
    }
  }
};

// The lane's entry of a list with one for each token.
__device__ __forceinline__ float of_token(const float* list, int tile, int index) {
  const float2 pair = reinterpret_cast<const float2*>(list)[tile * 4 + threadIdx.x % 4];
  return index % 2 == 0 ? pair.x : pair.y;
}

template <int tiles>
__device__ __forceinline__ float peak_of(const Sums (&sums)[tiles]) {
  float peaks[4] = {};
#pragma unroll
  for (int i = 0; i < 4 * tiles; ++i) peaks[i % 4] = fmaxf(peaks[i % 4], fabsf(sums[i / 4][i % 4]));
  return fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3]));
}

// The state is `unit` times `sums`, with a power of two that keeps its parts within f16's range.
template <int size>
struct State {
  // A chunk adds 32 terms below 2^28 to sums that are below 2^28 as well.
  static constexpr float operand_factor = 0x1p-19F;
  Sums sums[size / 8] = {};
  float unit = 1;

  __device__ __forceinline__ void multiply(float factor) {
#pragma unroll
    for (int i = 0; i < size / 2; ++i) sums[i / 4][i % 4] *= factor;
  }

  struct Factors {
    float sums;
    float corrections;
  };

  // Chooses a unit for the decayed state, in which neither it nor the corrections pass `lane_peak`.
  __device__ __forceinline__ Factors change_unit(float kept, float lane_peak) {
    const float old_unit = kept * unit;
    const Range range = Range::of(fmaxf(warp_peak(lane_peak), 0x1p-80F));
    unit = range.inverse() / key_scale;
    return {old_unit * (range.factor() * key_scale), range.factor()};
  }

  // `column` is the warp's first within the block.
  template <class Tile>
  __device__ __forceinline__ void advance(const Stage<Tile>& stage, int column, const Rows& out) {
    const Tables& tables = stage.tables;
    const float kept = tables.from_start[chunk_tokens - 1];
    Sums read[2 * token_tiles] = {};  // with K, and then with Q
    stage.tile.read(sums, operand_factor, read);
    Sums errors[token_tiles];
    Sums results[token_tiles];
#pragma unroll
    for (int i = 0; i < 4 * token_tiles; ++i) {
      const float factor = of_token(tables.from_start, i / 4, i) * (unit / (operand_factor * key_scale));
      const float* row = stage.values[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2] + column;
      const float2 pair = reinterpret_cast<const float2*>(row)[threadIdx.x % 32 / 4];
      errors[i / 4][i % 4] = fmaf(-factor, read[i / 4][i % 4], i % 4 < 2 ? pair.x : pair.y);
      results[i / 4][i % 4] = factor * read[token_tiles + i / 4][i % 4];
    }
    Sums corrections[token_tiles] = {};
    multiply_triangle(corrections, errors, tables.corrections);
    multiply_triangle(results, corrections, tables.readings);
    out.store(results);

    Sums decayed[token_tiles];
#pragma unroll
    for (int i = 0; i < 4 * token_tiles; ++i)
      decayed[i / 4][i % 4] = corrections[i / 4][i % 4] * of_token(tables.to_end, i / 4, i);
    const Factors factors = change_unit(kept, fmaxf(kept * unit * peak_of(sums), peak_of(decayed)));
    Left lefts[token_steps];
#pragma unroll
    for (int step = 0; step < token_steps; ++step)
      lefts[step] = Left::of(decayed[2 * step], decayed[2 * step + 1], factors.corrections);
    stage.tile.update(sums, factors.sums, lefts);
  }
};

template <class Tile>
__device__ __forceinline__ void scan(const ChunkArguments& arguments, uint64_t* clock) {
  extern __shared__ __align__(alignof(WarpgroupTile)) uint4 memory[];
  auto* stages = reinterpret_cast<Stage<Tile>*>(memory);
  constexpr int stage_count = Stage<Tile>::count;
  const int sequence = blockIdx.x / arguments.heads;
  const int head = blockIdx.x % arguments.heads;
  const Stretch stretch = arguments.stretch(sequence);
  const int chunks = divide_up(stretch.end - stretch.first, chunk_tokens);
  if (chunks == 0) return leave_idle(true, clock);

  // The barrier hands a chunk over, and shows that the one before it is done with.
  if (__shfl_sync(all_lanes, threadIdx.x, 0) < copying_threads) {
    const int64_t first = arguments.first_chunk(sequence);
    const auto* tiles = static_cast<const KeyTile<Tile::size>*>(arguments.tiles) + arguments.key_head(head);
    await_previous_kernel(clock);
    for (int chunk = 0; chunk < chunks; ++chunk) {
      Stage<Tile>& stage = stages[chunk % stage_count];
      stage.tile.fetch(tiles[(first + chunk) * arguments.key_heads]);
      copy_async(stage.tables, arguments.tables[(first + chunk) * arguments.heads + head]);
      copy_values_async(stage.values, arguments.out, stretch.first + chunk * chunk_tokens, stretch.end, head);
      commit_copies();
      await_copies<0>();
      Tile::publish();
      synchronize_some(0, threads);
      if (stage_count == 1) synchronize_some(0, threads);
    }
    return;
  }

  // Warps past the last column go through the motions on no rows.
  const int own_column = (threadIdx.x - copying_threads) / 32 * warp_columns;
  const int column = blockIdx.y * block_columns + own_column;
  const bool exists = column < arguments.v.columns;
  const auto cells = [&](bool wanted) {
    return Rows(arguments.state_row(stretch.slot, head, 0), arguments.state.strides[1],
                exists && wanted ? arguments.q.columns : 0, column);
  };
  State<Tile::size> state;
  cells(!stretch.fresh).load(state.sums);
  state.multiply(state.change_unit(1, peak_of(state.sums)).sums);
  await_previous_kernel(clock);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const int first = stretch.first + chunk * chunk_tokens;
    const Rows out(arguments.out.row(first, head), arguments.out.strides[0], exists ? stretch.end - first : 0,
                   column);
    synchronize_some(0, threads);
    state.advance(stages[chunk % stage_count], own_column, out);
    if (stage_count == 1) synchronize_some(0, threads);
  }
  state.multiply(state.unit);
  cells(true).store(state.sums);
}

template <class Tile>
__global__ __launch_bounds__(threads, 1) void scan_kernel(const __grid_constant__ ChunkArguments arguments,
                                                          uint64_t* clock) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (!std::is_same_v<Tile, WarpgroupTile>)
#endif
    scan<Tile>(arguments, clock);
}

template <class Tile>
void launch_with(Launcher& launcher, const ChunkArguments& arguments) {
  const dim3 blocks = blocks_of(int64_t{arguments.stretches.sequences} * arguments.heads,
                                divide_up(arguments.v.columns, block_columns));
  launcher.launch(scan_kernel<Tile>, {blocks, threads, Stage<Tile>::count * sizeof(Stage<Tile>)}, arguments);
}

}  // namespace

void launch_scan(Launcher& launcher, const ChunkArguments& arguments) {
  if (!arguments.is_usual()) {
    launch_with<WarpTile<largest_delta_head>>(launcher, arguments);
  } else if (launcher.gpu().warpgroups) {
    launch_with<WarpgroupTile>(launcher, arguments);
  } else {
    launch_with<WarpTile<usual_size>>(launcher, arguments);
  }
}

}  // namespace gatefuse::cuda::delta
