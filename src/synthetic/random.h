// Fast seeded random numbers, which do not depend on the standard library's distributions.
#pragma once

#include "synthetic/host_tensor.h"

namespace gatefuse::synthetic {

// SplitMix64.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) { state_ = bits(); }

  uint64_t bits() {
    uint64_t mixed = state_ += 0x9E3779B97F4A7C15ULL;
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9ULL;
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EBULL;
    return mixed ^ (mixed >> 31);
  }
  // In [0, count), for a count of at most 2^32.
  int64_t below(int64_t count) {
    return static_cast<int64_t>(((bits() >> 32) * static_cast<uint64_t>(count)) >> 32);
  }
  double uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }  // in [0, 1)
  float gaussian();

 private:
  uint64_t state_;
};

// Fills a host view of F32, F16 or BF16.
void fill_gaussian(const Tensor& tensor, Random& random, float deviation = 1, float mean = 0);
HostTensor gaussian(Type type, std::initializer_list<int64_t> shape, Random& random, float deviation = 1,
                    float mean = 0);

}  // namespace gatefuse::synthetic
