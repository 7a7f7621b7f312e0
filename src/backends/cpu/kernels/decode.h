// Decodes part of one row to floats.
#pragma once

#include "backends/cpu/kernels/vectors.h"
#include "formats/plain_block.h"

namespace gatefuse::cpu::GATEFUSE_SET {

// For a quantized format, `first` and `count` are whole blocks.
template <class Format>
void decode(const std::byte* row, int64_t first, int64_t count, float* __restrict values) {
  int64_t done = 0;
  if constexpr (Format::type == Type::f16) {
    const auto* halves = reinterpret_cast<const uint16_t*>(row) + first;
    for (; done + lanes <= count; done += lanes) save(load_halves(halves + done), values + done);
  }
  formats::decode_values<Format>(row, first + done, count - done, values + done);
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
