// How fast the hardware could run a whole model's test.
#pragma once

#include "chain/time_limit.h"
#include "whole_model/workload.h"

namespace gatefuse::cli {

// Of all its steps. Experts count as if tokens chose them evenly and independently. Empty without limits, or
// if some experts run on another device.
std::optional<TimeLimit> workload_limit(engine::Decoder& decoder, const Workload& workload,
                                        const std::optional<Limits>& limits);

}  // namespace gatefuse::cli
