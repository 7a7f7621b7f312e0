// Queues dense matmuls of a few dozen tokens on the narrow kernel, with the launches around it.
//
// Whether it serves depends on addresses. So while a launcher only plans, these functions take the room for
// any call of up to that many tokens, and the caller also plans the other kernels.
#pragma once

#include <span>

#include "backends/cuda/matmul/banks.h"
#include "backends/cuda/moe/stages.h"

namespace gatefuse::cuda {

inline constexpr int most_narrow_tokens = 64;

struct NarrowProduct {
  Banks banks;
  Tensor out;
};

struct NarrowCall {
  NormedInput input;
  int tokens = 0;
  bool early = false;  // the weights do not come from a kernel that may still run
  Combination combination;
};

// Of one matrix. In a plan, whether that may hold for this many tokens or fewer.
bool suits_narrow(const Launcher& launcher, const Arithmetic& arithmetic, int64_t tokens,
                  const Tensor& matrix);

// Whether one launch of the stream kernel is quicker than this kernel's three.
bool is_too_light_for_narrow(int64_t tokens, const Tensor& matrix);

// Up to four projections of one input.
void queue_narrow_projections(Launcher& launcher, const NarrowCall& call,
                              std::span<const NarrowProduct> products);
void queue_narrow_layer(Launcher& launcher, const NarrowCall& call, const Banks& gate_up,
                        const NarrowProduct& down);

}  // namespace gatefuse::cuda
