#pragma once

#include <cmath>

#include "ops/checker.h"

namespace gatefuse {

inline constexpr int smallest_hadamard_block = 16;
inline constexpr int largest_hadamard_block = 4096;

// out = H (signs x), or signs (H x) for the inverse. H acts on each block of a row on its own, and its entry
// (i, j) is (-1)^popcount(i & j) / sqrt(block_size).
struct Hadamard {
  static constexpr const char* name = "hadamard";
  Tensor x;            // floats [T, N], or [T, A, B, C] with N = A B C and C a multiple of 16
  Tensor signs;        // optional floats [N]
  Tensor out;          // floats [T, N]; may be x itself
  int block_size = 0;  // a power of two that divides N
  bool inverse = false;

  Tensor pieces() const { return x.rank == 2 ? x.repeat(1, 1).repeat(1, 1) : x; }  // x as [T, A, B, C]
  int64_t columns() const { return x.rank == 4 ? x.shape[1] * x.shape[2] * x.shape[3] : x.shape[1]; }
  float scale() const { return 1 / std::sqrt(static_cast<float>(block_size)); }
  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(x);
    GATEFUSE_FIELD(block_size, Field::required);
    GATEFUSE_FIELD(signs, Field::optional);
    GATEFUSE_FIELD(inverse);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
