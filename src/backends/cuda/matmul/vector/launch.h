// Where the vector kernel serves, and its launch.
#pragma once

#include <optional>
#include <span>

#include "backends/cuda/launcher.h"
#include "backends/cuda/matmul/banks.h"
#include "backends/cuda/matmul/vector/arguments.h"

namespace gatefuse::cuda {

// A bank [E, N, K] is routed, and then it is the last of its launch and gated or combined.
struct VectorProduct {
  Banks banks;
  View x;
  Tensor out;
};

// Its bits differ from the tile kernel's.
inline bool takes_vector(const Arithmetic& arithmetic, const Tensor& x) {
  return x.shape[0] == 1 && !arithmetic.batch_invariant;
}

// Each block stages the whole input, which for longer rows takes the room of its ring. The stream kernel is
// then quicker, unless a model's vector launches lie around a dense matrix.
inline constexpr int64_t longest_vector_row = 8192;

// Whether it can serve depends on addresses.
bool suits_vector(const Gpu& gpu, std::span<const VectorProduct> products, const VectorCall& call);

// What a block finds on its multiprocessor when it starts: a block of this kernel that holds so many bytes of
// shared memory, or else some other kernel's.
using HeldBytes = std::optional<int>;
// Returns what its own blocks hold.
int launch_vector_matmul(Launcher& launcher, std::span<const VectorProduct> products, const VectorCall& call,
                         HeldBytes before = {});
// The least that a launch without `before` holds.
int leading_vector_bytes(const Gpu& gpu);

}  // namespace gatefuse::cuda
