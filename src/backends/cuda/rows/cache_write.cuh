// What the kernels that write a KV cache share: where a token goes, and the rounding to Q8_0.
#pragma once

#include "backends/cuda/page_table.h"
#include "backends/cuda/rows/quads.cuh"
#include "formats/q8_0.h"
#include "ops/key_value_cache.h"

namespace gatefuse::cuda {

struct CachePlaces {
  View slots;  // of each token
  PageTable table;
  int slot_count = 0;
  int capacity = 0;

  static CachePlaces of(const Tensor& cache, const Tensor& page_table, const Tensor& slots) {
    const CacheShape shape = cache_shape(cache, page_table);
    return {view_of(slots), PageTable::of(cache, page_table), static_cast<int>(shape.slots),
            static_cast<int>(shape.capacity)};
  }

  struct Place {
    bool exists;
    int page;
    int row;
  };
  // It reads past L1.
  __device__ __forceinline__ Place find(uint32_t token, int64_t position) const {
    const int64_t slot = load_id(slots.data, slots.type, token);
    if (slot < 0 || slot >= slot_count || position < 0 || position >= capacity) return {};
    const int page = table.entry(slot, position);
    return {table.is_page(page), page, table.within_page(position)};
  }
};

// The whole warp calls this. Each eight lanes hold the quads of one block, and `column` is that of a lane's
// own. A lane whose row is null writes nothing.
__device__ __forceinline__ void write_q8_0(char* row, int column, float4 values) {
  using formats::Q8_0;
  // As integers, magnitudes keep their order and NaN is the largest.
  const auto magnitude = [](float value) { return __float_as_uint(value) & 0x7FFFFFFFU; };
  uint32_t peak =
      max(max(magnitude(values.x), magnitude(values.y)), max(magnitude(values.z), magnitude(values.w)));
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2)
    peak = max(peak, __shfl_xor_sync(all_lanes, peak, distance));
  if (row == nullptr) return;
  const float scale = __fdiv_rn(__uint_as_float(peak), 127);
  const float inverse = scale != 0 ? __frcp_rn(scale) : 0;
  const auto code = [&](float value) { return __float2int_rz(roundf(__fmul_rn(value, inverse))); };
  auto* block = reinterpret_cast<uint16_t*>(row + int64_t{column / Q8_0::block_values} * Q8_0::block_bytes);
  const int pair = column % Q8_0::block_values / 2;
  if (pair == 0) block[0] = pack_halves(scale, 0);
  block[pair + 1] = __byte_perm(code(values.x), code(values.y), 0x40);
  block[pair + 2] = __byte_perm(code(values.z), code(values.w), 0x40);
}

}  // namespace gatefuse::cuda
