// How a matmul may round and order its sums.
#pragma once

#include "ops/checker.h"

namespace gatefuse {

enum class Precision : int32_t {
  fast = 0,   // activations may be rounded to 8 bits
  exact = 1,  // activations keep at least 11 significant bits
};

constexpr auto names_of(Precision /*any*/) { return std::array{"fast", "exact"}; }

struct Arithmetic {
  Precision precision = Precision::fast;
  bool batch_invariant = false;  // a token's bits do not depend on the rest of the batch

  void check(const Checker& checker) const {
    checker.require(precision == Precision::fast || precision == Precision::exact, "precision",
                    "expected fast (0) or exact (1), got ", static_cast<int32_t>(precision));
  }

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(precision);
    GATEFUSE_FIELD(batch_invariant);
  }
};

}  // namespace gatefuse
