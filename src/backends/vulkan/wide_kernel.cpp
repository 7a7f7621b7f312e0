#include "backends/vulkan/wide_kernel.h"

#include <algorithm>

#include "backends/vulkan/tiles.h"
#include "formats/formats.h"

namespace gatefuse::vulkan {
namespace {

constexpr uint32_t threads = 128;
constexpr uint32_t tile_tokens = 64;
constexpr uint32_t thread_values = 2 * run_values;  // of the kernel that decodes

uint32_t row_lanes(const Capabilities& device) { return device.direct.subgroup / device.direct.n; }

// lavapipe has less shared memory.
uint32_t tile_rows(const Capabilities& device) { return device.software ? 128 : 256; }

// Each further round leaves a GPU half idle for a while. A CPU does better with what fits its cache.
int64_t most_room_bytes(const Capabilities& device) { return device.software ? 512 << 10 : 192 << 20; }

int64_t block_values(const Capabilities& device, const Tensor& weight) {
  return round_up(weight.columns(), int64_t{row_lanes(device)} * thread_values) * tile_rows(device);
}

int64_t row_blocks(const Capabilities& device, const WideKernel::Call& call) {
  return divide_up(call.arguments.result.columns, tile_rows(device) / (call.second ? 2 : 1));
}

}  // namespace

bool WideKernel::serves(const Launcher& launcher, int64_t tokens, const Tensor& weight) {
  const Capabilities& device = launcher.capabilities;
  // With fewer tiles than a GPU runs at once, the direct kernel's smaller ones win.
  const bool pays = tokens >= (weight.rows() >= 4096 ? 1024 : 2048) && weight.rows() >= 256;
  // Whether a row must be scaled shows only after a pass through it.
  const auto fits_halves = []<class Format>(Format) { return !Format::wide_range; };
  return pays && has_matrix_matmuls(launcher.set) && is_direct(launcher, weight.type) &&
         formats::visit(weight.type, fits_halves) && !weight.empty() &&
         2 * block_values(device, weight) <= most_room_bytes(device);
}

void WideKernel::launch(std::span<const Call> calls) {
  const Capabilities& device = launcher_.capabilities;
  const int64_t block_bytes = 2 * block_values(device, calls.front().first);
  int64_t all_blocks = 0;
  for (const Call& call : calls) all_blocks += row_blocks(device, call);
  const int64_t wanted_bytes = std::min(all_blocks * block_bytes, most_room_bytes(device));
  if (wanted_bytes > room_bytes_) {
    room_bytes_ = wanted_bytes;
    room_ = address_of(launcher_.arena.take<std::byte>(room_bytes_));
  }
  const int64_t round_blocks = divide_up(all_blocks, divide_up(all_blocks, wanted_bytes / block_bytes));
  for (int64_t round_start = 0; round_start < all_blocks; round_start += round_blocks) {
    std::vector<Call> pieces;
    int64_t call_start = 0;
    for (Call piece : calls) {
      const int64_t call_end = call_start + row_blocks(device, piece);
      const int64_t first = std::max(call_start, round_start);
      piece.arguments.decoded = room_ + (first - round_start) * block_bytes;
      piece.arguments.first_row_block = first - call_start;
      const int64_t end = std::min(call_end, round_start + round_blocks);
      piece.arguments.row_blocks = end - first;
      if (first < end) pieces.push_back(piece);
      call_start = call_end;
    }
    for (const auto phase : {&WideKernel::decode, &WideKernel::multiply}) {
      for (const Call& piece : pieces) {
        if (&piece != pieces.data()) launcher_.alongside();
        (this->*phase)(piece);
      }
    }
  }
}

Kernel WideKernel::kernel_of(std::string_view shader, const Call& piece) const {
  const Capabilities& device = launcher_.capabilities;
  const MatrixShape& shape = device.direct;
  Kernel kernel = make_kernel(shader, threads,
                              {tile_tokens, shape.m, shape.n, shape.k, tile_rows(device), row_lanes(device)});
  kernel.constants[pair_distance_constant] = pair_distance(piece.first.type);
  return kernel;
}

void WideKernel::decode(const Call& piece) {
  Kernel kernel = kernel_of("wide_weights", piece);
  set_format(kernel, piece.first, piece.second);
  kernel.constants[half_decode_constant] = precision_ == Precision::fast;
  const int64_t values = piece.arguments.row_blocks * block_values(launcher_.capabilities, piece.first);
  launcher_.launch(kernel, piece.arguments, values / thread_values / threads,
                   threads * thread_values * value_work);
}

void WideKernel::multiply(const Call& piece) {
  const Capabilities& device = launcher_.capabilities;
  Kernel kernel = kernel_of("wide_matrix", piece);
  set_tile_end(kernel, piece.arguments);
  kernel.subgroup = device.direct.subgroup;
  const int64_t tiles = divide_up(piece.arguments.slots.tokens, tile_tokens);
  launcher_.launch(kernel, piece.arguments, tiles * piece.arguments.row_blocks,
                   2.0 * tile_tokens * static_cast<double>(block_values(device, piece.first)) / matrix_speed);
}

}  // namespace gatefuse::vulkan
