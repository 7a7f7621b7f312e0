// Guesses from uniform routing, since the real numbers are known only on the device.
#pragma once

#include <cmath>
#include <cstdint>

namespace gatefuse::cuda {

inline double expected_experts(int64_t slots, int64_t experts) {
  return static_cast<double>(experts) * (1 - std::pow(1 - 1.0 / static_cast<double>(experts), slots));
}

// The slots of an expert that has any.
inline double expected_load(int64_t slots, int64_t experts) {
  return static_cast<double>(slots) / expected_experts(slots, experts);
}

}  // namespace gatefuse::cuda
