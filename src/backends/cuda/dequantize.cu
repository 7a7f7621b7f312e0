// Decodes rows, all of them or those that ids name. Groups pass through shared memory, so that stores
// coalesce.

#include "backends/cuda/access.cuh"
#include "backends/cuda/operators.h"
#include "backends/cuda/ptx/dependency.cuh"
#include "formats/formats.h"
#include "formats/plain_block.h"

namespace gatefuse::cuda {

namespace {

constexpr int threads = 128;
constexpr int block_values = threads * formats::group_values;

// Up to three leading axes.
struct Rows {
  char* data;
  int64_t strides[3];

  __device__ __forceinline__ char* at(int64_t first, int64_t second, int64_t third) const {
    return data + first * strides[0] + second * strides[1] + third * strides[2];
  }
};

struct DecodeArguments {
  Rows weight;
  Rows out_rows;
  View out;  // for its type, length and alignment
  uint32_t second_size;
  uint32_t third_size;
  uint32_t row_parts;
  View ids;  // optional
  int64_t weight_rows;
};

template <class Format>
__global__ __launch_bounds__(threads) void decode_kernel(const __grid_constant__ DecodeArguments arguments,
                                                         uint64_t* clock) {
  __shared__ float decoded[threads][formats::group_values + 1];
  const uint32_t row = blockIdx.x / arguments.row_parts;
  const int start = blockIdx.x % arguments.row_parts * block_values;
  const uint32_t third = row % arguments.third_size;
  const uint32_t second = row / arguments.third_size % arguments.second_size;
  const uint32_t first = row / arguments.third_size / arguments.second_size;
  await_previous_kernel(clock);

  const bool gathers = arguments.ids.data != nullptr;
  const int64_t id = gathers ? load_id(arguments.ids.data, arguments.ids.type, first) : first;
  const bool exists = id >= 0 && id < arguments.weight_rows;
  const int columns = min(arguments.out.columns - start, block_values);
  const int own = threadIdx.x * formats::group_values;
  if (exists && own < columns) {
    const int count = Format::quantized ? formats::group_values : min(columns - own, formats::group_values);
    formats::decode_values<Format>(arguments.weight.at(id, second, third), start + own, count,
                                   decoded[threadIdx.x]);
  }
  __syncthreads();
  for (int index = 4 * threadIdx.x; index < columns; index += 4 * threads) {
    const float* values = decoded[index / formats::group_values] + index % formats::group_values;
    store_four(arguments.out, arguments.out_rows.at(first, second, third), start + index,
               exists ? float4{values[0], values[1], values[2], values[3]} : float4{});
  }
}

Rows rows_of(const Tensor& tensor) {
  Rows rows{static_cast<char*>(tensor.data), {0, 0, 0}};
  for (int axis = 0; axis + 1 < tensor.rank; ++axis) rows.strides[axis] = tensor.strides[axis];
  return rows;
}

const char* decode(Launcher& launcher, const Tensor& weight, const Tensor& ids, const Tensor& out) {
  const auto size = [&](int axis) {
    return static_cast<uint32_t>(axis + 1 < out.rank ? out.shape[axis] : 1);
  };
  DecodeArguments arguments{rows_of(weight), rows_of(out),
                            view_of(out),    size(1),
                            size(2),         static_cast<uint32_t>(divide_up(out.columns(), block_values)),
                            view_of(ids),    weight.rank > 1 ? weight.shape[0] : 1};
  arguments.out.vectors = arguments.out.vectors && arguments.out_rows.strides[2] % 16 == 0;
  formats::visit(weight.type, [&](auto format) {
    launcher.launch(decode_kernel<decltype(format)>, {blocks_of(out.rows() * arguments.row_parts), threads},
                    arguments);
  });
  return "decode";
}

}  // namespace

const char* queue(Launcher& launcher, const Dequantize& operation) {
  return decode(launcher, operation.weight, {}, operation.out);
}

const char* queue(Launcher& launcher, const GatherRows& operation) {
  return decode(launcher, operation.weight, operation.ids, operation.out);
}

}  // namespace gatefuse::cuda
