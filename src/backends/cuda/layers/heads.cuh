// The way of the token's queries, key and value from the mail to shared memory and the cache.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/layers/splits.cuh"
#include "backends/cuda/layers/worker.cuh"
#include "backends/cuda/rows/cache_write.cuh"

namespace gatefuse::cuda::layers {

// Of AttentionScratch::heads, and of the warps that fill them.
inline constexpr int key_row = Attention::tile_rows;
inline constexpr int value_row = key_row + 1;

__device__ __forceinline__ float4 four_at(const float* values) {
  return __ldg(reinterpret_cast<const float4*>(values));
}

// Turns each value of the first quad with its place in the second.
__device__ __forceinline__ void turn_quads(float4 (&quads)[2], float4 cos, float4 sin) {
  const auto [low, high] = quads;
  quads[0] = add_scaled(low * cos, high * sin, -1);
  quads[1] = add_scaled(low * sin, high * cos, 1);
}

// By one warp: rounds a head to Q8_0, for which neighbouring lanes need neighbouring quads.
__device__ __forceinline__ void pack_head(const Worker& worker, const Attention& attention,
                                          const float4 (&quads)[2], const int (&columns)[2], bool is_used,
                                          uint16_t* packed) {
  auto* in_order = reinterpret_cast<float4*>(&worker.scratch<AttentionScratch>()->of_warps[worker.warp]);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (is_used) in_order[columns[i] / 4] = quads[i];
  }
  __syncwarp();
  const int size = 1 << attention.size_bits;
#pragma unroll 1
  for (int first = 0; first < size; first += 128) {
    const int column = first + threadIdx.x % 32 * 4;
    write_q8_0(column < size ? reinterpret_cast<char*>(packed) : nullptr, column,
               in_order[column % size / 4]);
    __syncwarp();
  }
}

// By one warp: normalizes and rotates the head that lies at `place` in the mail. A lane has two quads, which
// hold four pairs that turn, or are neighbours. Lanes past the head repeat the first.
template <bool packed>
__device__ __forceinline__ void prepare_head(const Worker& worker, const Attention& attention, int row,
                                             int place) {
  const int lane = threadIdx.x % 32;
  const bool is_used = 8 * lane >> attention.size_bits == 0;
  const int pair = is_used ? 4 * lane : 0;
  const bool is_value = row == value_row;
  const bool interleaved = attention.interleaved;
  const int pairs = attention.pairs;
  const bool turns = !is_value & (pair < pairs);
  const bool is_apart = turns & !interleaved;
  const int columns[2] = {is_apart ? pair : 2 * pair, is_apart ? pair + pairs : 2 * pair + 4};
  const float* head = worker.mail(place);
  float4 quads[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) quads[i] = load_relaxed(reinterpret_cast<const float4*>(head + columns[i]));

  const float* weight = is_value ? nullptr : attention.norm_weights[row == key_row ? 1 : 0];
  float4 weights[2] = {{1, 1, 1, 1}, {1, 1, 1, 1}};
  if (weight != nullptr) {
    weights[0] = four_at(weight + columns[0]);
    weights[1] = four_at(weight + columns[1]);
  }
  const uint32_t position = worker.memory.token.position;
  const int64_t angle = uint64_t{position} * static_cast<uint32_t>(attention.angle_stride) + pair;
  float4 cos{NAN, NAN, NAN, NAN};
  float4 sin = cos;
  if (turns & (position < attention.angle_rows)) {
    cos = four_at(attention.angles[0] + angle);
    sin = four_at(attention.angles[1] + angle);
  }
  const bool norms = attention.norm & !is_value;
  const float inverse_size = __int_as_float((127 - attention.size_bits) << 23);
  const float eps = attention.eps;
  uint16_t* halves = worker.scratch<AttentionScratch>()->heads[row];

#pragma unroll 1
  while (__any_sync(all_lanes, is_missing(quads[0]) | is_missing(quads[1]))) {
#pragma unroll
    for (int i = 0; i < 2; ++i) quads[i] = load_relaxed(reinterpret_cast<const float4*>(head + columns[i]));
  }
  float inverse = 1;
  if (norms) {
    const float squares = add_dot(0, quads[0], quads[0]) + add_dot(0, quads[1], quads[1]);
    inverse = rsqrtf(fmaf(warp_sum(is_used ? squares : 0), inverse_size, eps));
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) quads[i] = quads[i] * inverse * weights[i];
  if (is_apart) {
    turn_quads(quads, cos, sin);
  } else if (turns) {
    const auto [a, b] = quads;
    float4 sorted[2] = {{a.x, a.z, b.x, b.z}, {a.y, a.w, b.y, b.w}};
    turn_quads(sorted, cos, sin);
    quads[0] = {sorted[0].x, sorted[1].x, sorted[0].y, sorted[1].y};
    quads[1] = {sorted[0].z, sorted[1].z, sorted[0].w, sorted[1].w};
  }
  if (packed && row >= key_row) return pack_head(worker, attention, quads, columns, is_used, halves);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint2 words{pack_halves(quads[i].x, quads[i].y), pack_halves(quads[i].z, quads[i].w)};
    if (is_used) *reinterpret_cast<uint2*>(halves + columns[i]) = words;
  }
}

// By one warp: the key (0) or the value (1) that `prepare_head` has left, unless it lies outside the cache.
__device__ __forceinline__ void write_cache(const Worker& worker, const Attention& attention, int part,
                                            int kv_head) {
  const Token& token = worker.memory.token;
  if (token.written_slot < 0 || token.written_slot >= attention.slot_count || token.position < 0 ||
      token.position >= attention.capacity)
    return;
  const int page = attention.table.entry(token.written_slot, token.position);
  const auto* from =
      reinterpret_cast<const uint32_t*>(worker.scratch<AttentionScratch>()->heads[key_row + part]);
  auto* to = reinterpret_cast<uint32_t*>(
      attention.caches[part] + key_offset(attention, page, token.position) + kv_head * attention.head_stride);
  const int words = attention.table.is_page(page) ? attention.head_bytes / 4 : 0;
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < words; i += 32) to[i] = from[i];
  __syncwarp();
}

}  // namespace gatefuse::cuda::layers
