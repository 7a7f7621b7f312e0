// Decodes part of one row of a float format to f32.
#pragma once

#include "backends/cpu/kernels/vectors.h"
#include "formats/plain_block.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Format>
void decode(const std::byte* row, int64_t first, int64_t count, float* __restrict values) {
  int64_t done = 0;
  if constexpr (Format::type == Type::f16) {
    const auto* halves = reinterpret_cast<const uint16_t*>(row) + first;
    for (; done + lanes <= count; done += lanes) save(load_halves(halves + done), values + done);
  } else if constexpr (Format::type == Type::f8_e4m3) {
    for (; done + 2 * lanes <= count; done += 2 * lanes) {
      using Octets = uint8_t __attribute__((vector_size(2 * lanes)));
      const Shorts high_bytes = __builtin_convertvector(load<Octets>(row + first + done), Shorts) << 8;
      uint16_t halves[2 * lanes];
      save(Format::as_halves(reinterpret_cast<Words>(high_bytes)), halves);
      for (int i = 0; i < 2 * lanes; i += lanes)
        save(load_halves(halves + i) * Format::half_unit, values + done + i);
    }
  }
  formats::decode_values<Format>(row, first + done, count - done, values + done);
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
