// Dense matmuls of so many tokens that it pays to decode the weights once, into the workspace.
#pragma once

#include <span>

#include "backends/vulkan/launcher.h"
#include "ops/arithmetic.h"

namespace gatefuse::vulkan {

class WideKernel {
 public:
  struct Call {
    MatmulArguments arguments;
    Tensor first;
    Tensor second;
  };

  WideKernel(Launcher& launcher, Precision precision) : launcher_(launcher), precision_(precision) {}

  static bool serves(const Launcher& launcher, int64_t tokens, const Tensor& weight);

  // The calls, of which there is at least one, share their input. They run side by side, as far as their
  // weights fit the room together. A later launch() uses the same room if it can, so it must follow a
  // barrier.
  void launch(std::span<const Call> calls);

 private:
  Kernel kernel_of(std::string_view shader, const Call& piece) const;
  void decode(const Call& piece);
  void multiply(const Call& piece);

  Launcher& launcher_;
  Precision precision_;
  Wide room_ = 0;
  int64_t room_bytes_ = 0;
};

}  // namespace gatefuse::vulkan
