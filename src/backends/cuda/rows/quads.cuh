// Four neighbouring values of a row, as they are stored. Fetching is apart from widening, so that the loads
// of several tensors are in flight together although their types are known only at run time.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/arithmetic.cuh"

namespace gatefuse::cuda {

struct Quad {
  uint4 bits{};  // 16-bit values fill x and y
};

// Whether L1 should keep what is read: weights and tables serve many tokens, and activations one.
enum class Use { once, often };

__device__ __forceinline__ int value_bytes(Type type) { return type == Type::f32 ? 4 : 2; }

static __device__ __noinline__ Quad fetch_singly(const char* data, Type type, int count) {
  const auto word = [&](int i) { return i < count ? reinterpret_cast<const uint32_t*>(data)[i] : 0U; };
  const auto half = [&](int i) {
    return i < count ? uint32_t{reinterpret_cast<const uint16_t*>(data)[i]} : 0U;
  };
  if (type == Type::f32) return {{word(0), word(1), word(2), word(3)}};
  return {{half(0) | half(1) << 16, half(2) | half(3) << 16, 0, 0}};
}

static __device__ __noinline__ void put_singly(char* data, Type type, int count, Quad quad) {
  const uint32_t words[4] = {quad.bits.x, quad.bits.y, quad.bits.z, quad.bits.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i >= count) break;
    if (type == Type::f32) {
      reinterpret_cast<uint32_t*>(data)[i] = words[i];
    } else {
      reinterpret_cast<uint16_t*>(data)[i] = words[i / 2] >> (i % 2 * 16);
    }
  }
}

// One row, of which nothing past `columns` is touched. `aligned` promises what View::vectors says.
template <bool aligned>
struct QuadRow {
  char* data;
  Type type;
  int columns;

  // Zeros past the end.
  template <Use use>
  __device__ __forceinline__ Quad fetch(int index) const {
    return index < columns ? fetch_within<use>(index) : Quad{};
  }

  template <Use use>
  __device__ __forceinline__ Quad fetch_within(uint32_t index) const {
    Quad quad;
    const char* address = data + uint64_t{index} * value_bytes(type);
    if constexpr (!aligned) return fetch_singly(address, type, columns - index);
    if (type == Type::f32) {
      const auto* whole = reinterpret_cast<const uint4*>(address);
      quad.bits = use == Use::once ? __ldcg(whole) : __ldca(whole);
    } else {
      const auto* whole = reinterpret_cast<const uint2*>(address);
      const uint2 pairs = use == Use::once ? __ldcg(whole) : __ldca(whole);
      quad.bits.x = pairs.x;
      quad.bits.y = pairs.y;
    }
    return quad;
  }

  __device__ __forceinline__ void put(int index, Quad quad) const {
    if (index < columns) put_within(index, quad);
  }

  __device__ __forceinline__ void put_within(uint32_t index, Quad quad) const {
    char* address = data + uint64_t{index} * value_bytes(type);
    if constexpr (!aligned) return put_singly(address, type, columns - index, quad);
    if (type == Type::f32) {
      *reinterpret_cast<uint4*>(address) = quad.bits;
    } else {
      *reinterpret_cast<uint2*>(address) = {quad.bits.x, quad.bits.y};
    }
  }

  __device__ __forceinline__ float4 widen(Quad quad) const {
    if (type == Type::f32) return bit_cast<float4>(quad.bits);
    const auto unpack = [&](uint32_t pair) {
      return type == Type::f16 ? unpack_halves(pair) : unpack_bfloats(pair);
    };
    const float2 low = unpack(quad.bits.x);
    const float2 high = unpack(quad.bits.y);
    return {low.x, low.y, high.x, high.y};
  }

  __device__ __forceinline__ Quad narrow(float4 value) const {
    Quad quad{bit_cast<uint4>(value)};
    if (type == Type::f16) {
      quad.bits.x = pack_halves(value.x, value.y);
      quad.bits.y = pack_halves(value.z, value.w);
    } else if (type == Type::bf16) {
      quad.bits.x = pack_bfloats(value.x, value.y);
      quad.bits.y = pack_bfloats(value.z, value.w);
    }
    return quad;
  }

  __device__ __forceinline__ void write(int index, float4 value) const { put(index, narrow(value)); }
};

// A view that was left out has no columns.
template <bool aligned>
__device__ __forceinline__ QuadRow<aligned> quad_row(const View& view, int64_t first = 0,
                                                     int64_t second = 0) {
  return {view.row(first, second), view.type, view.columns};
}

// Calls body(row, i) for each quad, in a copy of the loop for each type. Tests inside the loop would take
// most of the kernel's instructions.
template <int quads, bool aligned, class Body>
__device__ __forceinline__ void for_quads(const View& view, int index, Body body) {
  const auto loop = [&](Type type) {
#pragma unroll
    for (int i = 0; i < quads; ++i) body(QuadRow<aligned>{view.row(index), type, view.columns}, i);
  };
  if (!aligned) {
    loop(view.type);
  } else if (view.type == Type::f32) {
    loop(Type::f32);
  } else if (view.type == Type::f16) {
    loop(Type::f16);
  } else {
    loop(Type::bf16);
  }
}

// These are never fused with their neighbours, so that all forms of a kernel round alike.
__device__ __forceinline__ float4 plus(float4 a, float4 b) {
  return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y), __fadd_rn(a.z, b.z), __fadd_rn(a.w, b.w)};
}

__device__ __forceinline__ float4 times(float4 a, float4 b) {
  return {__fmul_rn(a.x, b.x), __fmul_rn(a.y, b.y), __fmul_rn(a.z, b.z), __fmul_rn(a.w, b.w)};
}

__device__ __forceinline__ float4 multiply_add(float4 a, float4 b, float4 addend) {
  return {fmaf(a.x, b.x, addend.x), fmaf(a.y, b.y, addend.y), fmaf(a.z, b.z, addend.z),
          fmaf(a.w, b.w, addend.w)};
}

__device__ __forceinline__ float inverse_rms(float squares, float inverse_count, float eps) {
  return rsqrtf(fmaf(squares, inverse_count, eps));
}

}  // namespace gatefuse::cuda
