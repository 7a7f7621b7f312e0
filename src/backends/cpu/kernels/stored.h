// Vectors in rows of F32, F16 or BF16.
#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/row_kernels.h"

namespace gatefuse::cpu::GATEFUSE_SET {

#define GATEFUSE_LAMBDA __attribute__((always_inline))

// `count` is how many of the lanes exist. Missing ones read as zero, and their memory is not touched.
template <Type type>
struct Stored {
  static constexpr int bytes = type == Type::f32 ? 4 : 2;

  GATEFUSE_INLINE static Floats read(const std::byte* row, int64_t first, int count = lanes) {
    if (count != lanes) return read_part(row + first * bytes, count);
    const auto* shorts = reinterpret_cast<const uint16_t*>(row + first * bytes);
    if constexpr (type == Type::f32) return load<Floats>(shorts);
    return type == Type::f16 ? load_halves(shorts) : reinterpret_cast<Floats>(load_high_shorts(shorts));
  }

  GATEFUSE_INLINE static void write(Floats values, std::byte* row, int64_t first, int count = lanes) {
    if (count != lanes) return write_part(values, row + first * bytes, count);
    auto* shorts = reinterpret_cast<uint16_t*>(row + first * bytes);
    if constexpr (type == Type::f32) {
      save(values, shorts);
    } else if constexpr (type == Type::f16) {
      store_halves(values, shorts);
    } else {
      const auto bits = reinterpret_cast<Words>(values);
      const auto is_nan = reinterpret_cast<Integers>(bits & 0x7FFFFFFFU) > 0x7F800000;
      store_high_shorts(is_nan ? bits | 0x400000U : bits + 0x7FFFU + ((bits >> 16) & 1U), shorts);
    }
  }

 private:
  __attribute__((noinline)) static Floats read_part(const std::byte* data, int count) {
    alignas(Floats) std::byte padded[sizeof(Floats)] = {};
    memcpy(padded, data, count * bytes);
    return read(padded, 0);
  }

  __attribute__((noinline)) static void write_part(Floats values, std::byte* data, int count) {
    alignas(Floats) std::byte padded[sizeof(Floats)];
    write(values, padded, 0);
    memcpy(data, padded, count * bytes);
  }
};

template <class Body>
GATEFUSE_INLINE void with_stored(Type type, const Body& body) {
  if (type == Type::f16) {
    body(Stored<Type::f16>{});
  } else if (type == Type::f32) {
    body(Stored<Type::f32>{});
  } else {
    body(Stored<Type::bf16>{});
  }
}

// Calls body(first, count) for each step. In all but the last, the count is a constant.
template <int step, class Body>
GATEFUSE_INLINE void for_steps(int64_t begin, int64_t end, const Body& body) {
  for (; begin + step <= end; begin += step) body(begin, step);
  if (begin < end) body(begin, static_cast<int>(end - begin));
}

GATEFUSE_INLINE void prefetch_bytes(const std::byte* data, int64_t offset, int bytes) {
  for (int line = 0; line < bytes; line += 64) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie outside every object
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + offset + line));
  }
}

// An ordinary store first reads its line from memory. `to` is a multiple of 16.
template <int bytes>
GATEFUSE_INLINE void copy_past_cache(const std::byte* from, std::byte* to) {
#ifdef __SSE2__
#pragma GCC unroll 16
  for (int i = 0; i < bytes; i += 16)
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + i), load<__m128i>(from + i));
#else
  memcpy(to, from, bytes);
#endif
}

// Orders such stores before whatever tells another thread of them.
GATEFUSE_INLINE void finish_output([[maybe_unused]] const Row& row) {
#ifdef __SSE2__
  if (row.bypasses_cache) _mm_sfence();
#endif
}

GATEFUSE_INLINE int value_bytes(const Row& row) { return row.type == Type::f32 ? 4 : 2; }

GATEFUSE_INLINE float sum_of_lanes(Floats values) {
  const Floats pairs = values + swap_neighbours(values);
  float sum = pairs[0] + pairs[2];
  for (int lane = 4; lane < lanes; lane += 4) sum += pairs[lane] + pairs[lane + 2];
  return sum;
}

GATEFUSE_INLINE float inverse_rms(Floats squares, int64_t count, float eps) {
  return 1 / __builtin_sqrtf(sum_of_lanes(squares) / static_cast<float>(count) + eps);
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
