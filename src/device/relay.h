// How a GPU asks the host about a cached MoE layer, without leaving its recording. For each layer:
//
// 1. The GPU routes, writes x and its choices to the host, and signals `asked`.
// 2. The host writes where each expert will lie and which copies bring it there, and signals `placed`.
// 3. The GPU makes the copies and runs its experts, while the host runs the others and signals `computed`.
// 4. The GPU adds the host's sums to its own.
//
// The host's thread makes no call of the driver, so nothing that waits for the GPU can hold it up.
#pragma once

#include "base/portable.h"
#include "device/device.h"

namespace gatefuse {

struct Relay {
  // A signal is one word: the number of the question, from 1 on, and two counts.
  struct Signal {
    uint32_t ticket = 0;
    uint16_t first = 0;
    uint16_t second = 0;

    GATEFUSE_INLINE uint64_t word() const { return uint64_t{ticket} << 32 | uint64_t{first} << 16 | second; }
    GATEFUSE_INLINE static Signal of(uint64_t word) {
      return {static_cast<uint32_t>(word >> 32), static_cast<uint16_t>(word >> 16),
              static_cast<uint16_t>(word)};
    }
  };

  struct Signals {
    alignas(128) uint64_t asked;     // with the layer's index and its tokens
    uint64_t fetch_nanoseconds;      // of the copies of the answer before, if it had any
    alignas(128) uint64_t placed;    // with the count of copies, and whether the host computes
    alignas(128) uint64_t computed;  // only if it does
    alignas(128) uint64_t gave_up;   // not 0 if the GPU ran out of patience
  };

  // What the GPU keeps between its kernels. All zeros at first.
  struct Notes {
    uint32_t ticket;
    uint32_t copies;
    uint32_t computes;
    uint32_t gave_up;      // from then on it asks nothing, and all slots are empty
    uint64_t fetch_start;  // by its clock
    uint64_t fetch_end;
  };

  // In staging memory. Rows are dense.
  Signals* signals = nullptr;
  float* x = nullptr;
  int32_t* ids = nullptr;
  float* weights = nullptr;
  int32_t* places = nullptr;
  Copy* copies = nullptr;
  float* sums = nullptr;
  // In device memory.
  Notes* notes = nullptr;
  Copy* noted_copies = nullptr;

  // A slow disk must get through, and a process that was stopped must not hold the GPU for good.
  uint64_t patience_nanoseconds = 30'000'000'000;
};

}  // namespace gatefuse
