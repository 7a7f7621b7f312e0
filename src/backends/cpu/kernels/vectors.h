// The start of every kernel header: the set's vector operations, and what follows from them.
//
// All that this folder defines lies in the set's own namespace, and it calls only functions that are
// always inlined. The linker could give every CPU this set's copy of any other, even of std::min.
#pragma once

#include GATEFUSE_SET_HEADER
#include "backends/cpu/kernel_set.h"

namespace gatefuse::cpu::GATEFUSE_SET {

// In a panel, a lane belongs to one row of weights, so that no sum crosses a vector.
inline constexpr int panel_vectors = 2;
inline constexpr int panel_rows = panel_vectors * lanes;
static_assert(panel_rows <= most_panel_rows);

using Shorts = uint16_t __attribute__((vector_size(sizeof(Words))));
using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));

template <class Value>
GATEFUSE_INLINE constexpr Value lesser(Value first, Value second) {
  return second < first ? second : first;
}

template <class Value>
GATEFUSE_INLINE constexpr Value greater(Value first, Value second) {
  return second > first ? second : first;
}

template <class Value>
GATEFUSE_INLINE Value load(const void* address) {
  Value value;
  memcpy(&value, address, sizeof(Value));
  return value;
}

template <class Value>
GATEFUSE_INLINE void save(Value value, void* address) {
  memcpy(address, &value, sizeof(Value));
}

GATEFUSE_INLINE Words broadcast(uint32_t value) { return value + Words{}; }
GATEFUSE_INLINE Floats broadcast(float value) { return value - Floats{}; }

// Of signed lanes.
GATEFUSE_INLINE Floats to_floats(Words words) {
  return __builtin_convertvector(reinterpret_cast<Integers>(words), Floats);
}

// Wraps around.
GATEFUSE_INLINE Words add_shorts(Words first, Words second) {
  return reinterpret_cast<Words>(reinterpret_cast<Shorts>(first) + reinterpret_cast<Shorts>(second));
}

// Adding this to a small float rounds it to an integer, which then lies in the low bits.
inline constexpr float rounder = 0x1.8p23F;
inline constexpr uint32_t rounder_bits = 0x4B400000U;

}  // namespace gatefuse::cpu::GATEFUSE_SET
