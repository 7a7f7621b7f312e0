// All of a chunk that needs no state. A block takes either one key head, for which it makes the KeyTile and
// the Tables of the heads that share it, or some channels of V.

#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/recurrence/fused/products.cuh"
#include "backends/cuda/recurrence/fused/token.cuh"

namespace gatefuse::cuda::delta {

namespace {

constexpr int threads = 256;
constexpr int warps = threads / 32;
constexpr int row_lanes = 8;

struct Chunk {
  int index;
  Stretch stretch;
  int first;
  int count;  // not positive in an empty place

  __device__ __forceinline__ Chunk(const ChunkArguments& arguments, int place) : index(place) {
    int sequence = 0;
    for (int end = arguments.stretches.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      (arguments.first_chunk(middle) <= place ? sequence : end) = middle;
    }
    stretch = arguments.stretch(sequence);
    first = stretch.first + (place - arguments.first_chunk(sequence)) * chunk_tokens;
    count = min(stretch.end - first, chunk_tokens);
  }
};

template <int size>
struct Shared {
  KeyTile<size> tile;                              // at first each row holds floats
  float dots[2 * chunk_tokens][chunk_tokens + 4];  // of its rows with the keys
};

// Calls receive(token, value) for all of a chunk's places. Only a sequence's first chunk reaches back into
// the state, so that is also the one that writes it.
template <int width, class Receive>
__device__ __forceinline__ void convolve(const Arguments& arguments, const Chunk& chunk, const View& x,
                                         int head, int column, int channel, Receive receive) {
  const Column source(x.row(chunk.first, head), x.strides[0], column, chunk.stretch.end - chunk.first);
  float inputs[chunk_tokens];
#pragma unroll
  for (int i = 0; i < chunk_tokens; ++i) inputs[i] = source.load(i);
  Channel<width> own;
  own.load_taps(arguments, channel);
  const Stretch& stretch = chunk.stretch;
  if (chunk.first == stretch.first) {
    own.load_past(arguments, stretch, channel);
    Channel<width> last = own;
#pragma unroll
    for (int i = 1 - width; i < 0; ++i) {
      if (stretch.end + i >= stretch.first) last.push(source.load(stretch.end - stretch.first + i));
    }
    last.store_past(arguments, stretch.slot, channel);
  } else {
#pragma unroll
    for (int i = 1 - width; i < 0; ++i) own.push(source.load(i));
  }
#pragma unroll
  for (int i = 0; i < chunk_tokens; ++i) {
    receive(i, own.output(inputs[i]));
    own.push(inputs[i]);
  }
}

// By eight lanes, from floats to their two parts in place.
template <int size>
__device__ __forceinline__ void normalize(typename KeyTile<size>::Row& row, typename KeyTile<size>::Row& copy,
                                          float eps, float divisor) {
  constexpr int quads = size / 4 / row_lanes;
  const int lane = threadIdx.x % row_lanes;
  const uint32_t address = fresh(shared_address(&row));
  float4 values[quads];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < quads; ++i) {
    values[i] = bit_cast<float4>(read_shared_128(address + 16 * (row_lanes * i + lane)));
    squares = add_dot(squares, values[i], values[i]);
  }
#pragma unroll
  for (int distance = 1; distance < row_lanes; distance *= 2)
    squares += __shfl_xor_sync(all_lanes, squares, distance);
  const float factor = key_scale * rsqrtf((squares + eps) * divisor);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < quads; ++i) {
    const float4 value = values[i] * factor;
    uint2 high, low;
    split_pair(value.x, value.y, high.x, low.x);
    split_pair(value.z, value.w, high.y, low.y);
    reinterpret_cast<uint2*>(row.high)[row_lanes * i + lane] =
        reinterpret_cast<uint2*>(copy.high)[row_lanes * i + lane] = high;
    reinterpret_cast<uint2*>(row.low)[row_lanes * i + lane] =
        reinterpret_cast<uint2*>(copy.low)[row_lanes * i + lane] = low;
  }
}

// Each warp makes 16 x 16 of them.
template <int size>
__device__ __forceinline__ void find_dots(Shared<size>& shared) {
  const TileReader<size> tile{shared_address(&shared.tile)};
  const int row = threadIdx.x / 64 * 16;
  const int key = threadIdx.x / 32 % 2 * 16;
  if (key > row % chunk_tokens) return;
  Sums sums[2] = {};
#pragma unroll
  for (int column = 0; column < size; column += 16)
    multiply_split<2>(sums, tile.left(row, column),
                      [&](int i) { return tile.along_rows(key + 8 * i, column); });
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    shared.dots[row + lane / 4 + (i & 2) * 4][key + i / 4 * 8 + lane % 4 * 2 + i % 2] =
        sums[i / 4][i % 4] / (key_scale * key_scale);
  }
}

// By a warp, with a column in each lane. The corrections solve a triangular system, in which the decay
// factors out. Decays are products, since differences of logarithms would lose their last bits.
template <int size>
__device__ __forceinline__ void make_tables(const Arguments& arguments, const Chunk& chunk, int head,
                                            const Shared<size>& shared, Tables& tables) {
  const int lane = threadIdx.x % 32;
  float kept = 1;
  float strength = 0;
  if (lane < chunk.count) {
    kept = Decay(arguments, head).kept(*floats_at(arguments.decay.row(chunk.first + lane), head));
    strength = logistic(*floats_at(arguments.strength.row(chunk.first + lane), head));
  }
  float solution[chunk_tokens] = {};
  float since_own = 1;
  float until_own = 1;
#pragma unroll
  for (int row = 0; row < chunk_tokens; ++row) {
    float rest = row == lane ? 1 : 0;
#pragma unroll
    for (int column = 0; column < row; ++column)
      rest = fmaf(-shared.dots[row][column], solution[column], rest);
    solution[row] = rest * __shfl_sync(all_lanes, strength, row);
    (row > lane ? since_own : until_own) *= __shfl_sync(all_lanes, kept, row);
    const float reading = shared.dots[chunk_tokens + row][lane];
    const auto put = [&](Triangle& triangle, float value) {
      float* own = &triangle.squares[Triangle::square(row / 8, 0) + lane / 8][row % 8][lane % 8];
      if (lane / 8 <= row / 8) *own = value;
    };
    put(tables.corrections, since_own * solution[row]);
    put(tables.readings, row >= lane ? since_own * reading : 0);
  }
  tables.from_start[lane] = until_own;
  tables.to_end[lane] = since_own;
}

template <int size, int width>
__global__ __launch_bounds__(threads, size == usual_size ? 3 : 1) void tables_kernel(
    const __grid_constant__ ChunkArguments arguments, uint64_t* clock) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<size>*>(memory);
  const int value_channels = arguments.heads * arguments.v.columns;
  const int parts = arguments.key_heads + divide_up(value_channels, threads);
  const int key_head = blockIdx.x % parts;
  const Chunk chunk(arguments, blockIdx.x / parts);
  await_previous_kernel(clock);
  if (chunk.count <= 0) return;
  if (key_head >= arguments.key_heads) {
    const int channel = (key_head - arguments.key_heads) * threads + threadIdx.x;
    if (channel >= value_channels) return;
    const int head = channel / arguments.v.columns;
    const int column = channel % arguments.v.columns;
    const Column out(arguments.out.row(chunk.first, head), arguments.out.strides[0], column, chunk.count);
    convolve<width>(arguments, chunk, arguments.v, head, column, arguments.value_channel(0) + channel,
                    [&](int token, float value) { out.store(token, value); });
    return;
  }

  for (int index = threadIdx.x; index < 2 * size; index += threads) {
    const bool is_key = index < size;
    const int column = index % size;
    const auto receive = [&](int token, float value) {
      reinterpret_cast<float*>(&shared.tile.rows[(is_key ? 0 : chunk_tokens) + token])[column] = value;
    };
    if (column < arguments.q.columns) {
      const int first = is_key ? arguments.key_channel(key_head) : arguments.query_channel(key_head);
      convolve<width>(arguments, chunk, is_key ? arguments.k : arguments.q, key_head, column, first + column,
                      receive);
    } else {
      for (int token = 0; token < chunk_tokens; ++token) receive(token, 0);
    }
  }
  __syncthreads();
  auto& copy =
      static_cast<KeyTile<size>*>(arguments.tiles)[int64_t{chunk.index} * arguments.key_heads + key_head];
#pragma unroll 1
  for (int row = threadIdx.x / row_lanes; row < 2 * chunk_tokens; row += threads / row_lanes) {
    // This makes zeros of the rows past the end.
    const float eps = row % chunk_tokens < chunk.count ? arguments.eps : INFINITY;
    normalize<size>(shared.tile.rows[row], copy.rows[row], eps, row < chunk_tokens ? 1 : arguments.q.columns);
  }
  __syncthreads();
  find_dots(shared);
  __syncthreads();
  // The shuffle tells the compiler that all lanes agree.
  for (int index = __shfl_sync(all_lanes, threadIdx.x / 32, 0); index < arguments.group(); index += warps) {
    const int head = arguments.member(key_head, index);
    make_tables(arguments, chunk, head, shared,
                arguments.tables[int64_t{chunk.index} * arguments.heads + head]);
  }
}

}  // namespace

void launch_tables(Launcher& launcher, const ChunkArguments& arguments) {
  const int parts = arguments.key_heads + divide_up(arguments.heads * arguments.v.columns, threads);
  const dim3 blocks = blocks_of(int64_t{arguments.chunks()} * parts);
  if (arguments.is_usual()) {
    launcher.launch(tables_kernel<usual_size, usual_width>, {blocks, threads, sizeof(Shared<usual_size>)},
                    arguments);
  } else {
    launcher.launch(tables_kernel<largest_delta_head, widest_convolution>,
                    {blocks, threads, sizeof(Shared<largest_delta_head>)}, arguments);
  }
}

}  // namespace gatefuse::cuda::delta
