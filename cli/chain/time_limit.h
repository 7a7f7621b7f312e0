// How fast the hardware could run a block.
#pragma once

#include "chain/chain_run.h"

namespace gatefuse::cli {

// The least time in which a block could read its weights, and do its arithmetic.
struct TimeLimit {
  double reading = 0;
  double arithmetic = 0;

  double seconds() const { return std::max(reading, arithmetic); }
  const char* cause() const { return reading >= arithmetic ? "memory" : "arithmetic"; }
};
// Empty for a device that has none.
std::optional<Limits> measure_limits(Device& device);
TimeLimit time_limit(const Chain& chain, const Trace& trace, const Limits& limits);
std::string limits_text(const Limits& limits);

}  // namespace gatefuse::cli
