// All that an MoE layer needs apart from its activations.
#pragma once

#include <vector>

#include "device/device.h"

namespace gatefuse::weights {

struct MoeBlock {
  MoeWeights weights;
  Tensor norm_weight;
  float eps = 1e-6F;
  float residual_scale = 1;

  size_t bytes() const;

  MoeLayer layer(const Tensor& x, const Tensor& out, Arithmetic arithmetic = {}) const {
    return {x, weights, out, arithmetic};
  }
  // The layer with its norm and residual.
  MoeLayer block(const Tensor& x, const Tensor& out, Arithmetic arithmetic = {}) const {
    return {x, weights, out, arithmetic, norm_weight, eps, residual_scale};
  }
};

struct Transfer {
  std::byte* to;
  const std::byte* from;
  size_t bytes;
};

// Points the views at memory from `allocate`, and gives the copies that fill it. Views that interleave, as
// the halves of a merged bank do, share one.
std::vector<Transfer> relocate(MoeBlock& block, const std::function<std::byte*(size_t bytes)>& allocate);

// A block whose views are addresses on one device. It must not outlive that device.
struct PlacedBlock : MoeBlock {
  std::vector<Handle> memory;  // none on a device that works in host memory
};

// Takes host views. A device that works in host memory uses them where they are, so they must stay alive.
// Any other gets one upload of each, and of a merged bank.
PlacedBlock place(const MoeBlock& block, Device& device);

}  // namespace gatefuse::weights
