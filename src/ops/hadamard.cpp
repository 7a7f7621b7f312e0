#include "ops/hadamard.h"

#include <bit>

namespace gatefuse {

void Hadamard::check(Checker& checker) const {
  checker.floats("x", x, {});
  checker.require(x.rank == 2 || (x.rank == 4 && x.columns() % smallest_hadamard_block == 0), "x",
                  "expected shape [T, N], or [T, A, B, C] with C a multiple of ", smallest_hadamard_block,
                  ", got ", x);
  checker.require(block_size >= smallest_hadamard_block && block_size <= largest_hadamard_block &&
                      std::has_single_bit(static_cast<unsigned>(block_size)),
                  "block_size", "expected a power of two from ", smallest_hadamard_block, " to ",
                  largest_hadamard_block, ", got ", block_size);
  checker.require(columns() % block_size == 0, "block_size", "expected a divisor of the ", columns(),
                  " columns, got ", block_size);
  checker.optional_floats("signs", signs, {columns()});
  checker.floats("out", out, {x.shape[0], columns()});
  checker.writes(out, &x);
}

}  // namespace gatefuse
