// How a warp brings 16 rows of a Q8_0 cache into shared memory, and widens them to F16 there.
//
// Rows are copied in aligned pieces of 16 bytes, so each lands a few bytes into its place: its skew.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/attention/items.cuh"
#include "backends/cuda/attention/streaming.cuh"

namespace gatefuse::cuda::attention {

// For a view of which `lands_packed` holds. A warp must synchronize between the two steps, in either order.
template <int size>
struct PackedRows {
  static constexpr int count = 16;
  static constexpr int stride = packed_stride(size);
  static constexpr int bytes = count * stride;

  __device__ __forceinline__ static uint32_t skew_of(const char* row) {
    return reinterpret_cast<uintptr_t>(row) % 16;
  }

  // Starts to copy the rows from `first` on, which is a multiple of 16 tokens into a page. Rows that are not
  // `present` land as zeros.
  template <class Reads>
  __device__ __forceinline__ static void land(uint32_t to, const char* first, int64_t token_stride,
                                              Span present, Reads reads) {
    constexpr int row_lanes = size / 16;
    constexpr int pass_rows = 32 / row_lanes;  // rows that are so far apart have the same skew
    const int lane = threadIdx.x % 32;
    const int own_row = lane / row_lanes;
    const char* own = first + own_row * token_stride;
    own += lane % row_lanes * 16 - static_cast<int>(skew_of(own));
#pragma unroll
    for (int row = 0; row < count; row += pass_rows) {
      reads.copy(to + (own_row + row) * stride + lane % row_lanes * 16, own + row * token_stride,
                 present.holds(own_row + row) ? 16 : 0);
    }
    if (lane >= count) return;
    const char* end = first + lane * token_stride + size;
    constexpr int scale_bytes = size / 16;  // by which a row is longer than its codes
    reads.copy(to + lane * stride + size, end - skew_of(end),
               present.holds(lane) ? skew_of(end) + scale_bytes : 0);
  }

  // Of the row that this lane widens.
  __device__ __forceinline__ static uint32_t own_skew(const Heads& source, int head) {
    return skew_of(source.at(0, threadIdx.x % count, head));
  }

  // Writes runs of 64 values, `run_bytes` apart along a row, with piece p of row r at p ^ (r % 8). A lane
  // takes one block of each run.
  template <int row_bytes, int run_bytes>
  __device__ __forceinline__ static void widen(uint32_t to, uint32_t from, uint32_t skew) {
    const int row = threadIdx.x % count;
    const int second = threadIdx.x % 32 / count;
    // Two blocks are 17 words. The first one's codes start in the middle of word 0, and the second one's
    // scale is the upper half of word 8.
    from = fresh(from) + row * stride + skew + second * 32;
    const uint32_t shift = second != 0 ? 32 : 16;
    const uint32_t scale_bytes = second != 0 ? 0x3232 : 0x1010;
    to += row * row_bytes;
#pragma unroll
    for (int run = 0; run < size / 64; ++run) {
      uint32_t words[9];
#pragma unroll
      for (int i = 0; i < 9; ++i) words[i] = read_shared_32(from + run * 68 + 4 * i);
      const auto scale = bit_cast<half2>(__byte_perm(words[0], 0, scale_bytes));
#pragma unroll
      for (int piece = 0; piece < 4; ++piece) {
        const uint2 low = scaled(__funnelshift_rc(words[2 * piece], words[2 * piece + 1], shift), scale);
        const uint2 high = scaled(__funnelshift_rc(words[2 * piece + 1], words[2 * piece + 2], shift), scale);
        write_shared_128(to + run * run_bytes + ((4 * second + piece) ^ row % 8) * 16,
                         {low.x, low.y, high.x, high.y});
      }
    }
  }

 private:
  // As the low byte of 0x6400, code + 128 gives the F16 number code + 1152.
  __device__ __forceinline__ static uint2 scaled(uint32_t codes, half2 scale) {
    const auto pair = [&](uint32_t bytes) {
      const auto raised = bit_cast<half2>(__byte_perm(codes ^ 0x80808080U, 0x64646464U, bytes));
      return bit_cast<uint32_t>(__hmul2(__hsub2(raised, bit_cast<half2>(0x64806480U)), scale));
    };
    return {pair(0x4140), pair(0x4342)};
  }
};

}  // namespace gatefuse::cuda::attention
