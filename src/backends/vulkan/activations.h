// The input of a matmul, [T, K] or [T, k, K], and the copies of it that kernels have asked for.
#pragma once

#include "backends/vulkan/launcher.h"

namespace gatefuse::vulkan {

class Activations {
 public:
  explicit Activations(const Tensor& source, const Tensor& norm_weight = {}, float eps = 0)
      : source_(source), norm_weight_(norm_weight), eps_(eps) {}

  struct Operand {
    Tensor rows;
    Tensor factors;
  };

  // Makes the form unless it is there. With `floats_too`, the same pass also makes form_floats.
  Operand in_form(Launcher& launcher, uint32_t form, bool floats_too = false);
  bool is_plain() const;  // see MatmulArguments::plain_input
  // Sets what the token kernel needs to read the source itself.
  void describe(const Launcher& launcher, MatmulArguments& arguments) const;

 private:
  Tensor take(Launcher& launcher, Type type, int64_t columns) const;

  Tensor source_;
  Tensor norm_weight_;
  float eps_;
  std::array<Operand, 5> forms_;
  size_t launches_after_last_form_ = SIZE_MAX;
};

}  // namespace gatefuse::vulkan
