// Matmuls over the slots of one batch. A dense matmul is a routed one with one expert and no ids.
#pragma once

#include "backends/vulkan/activations.h"
#include "backends/vulkan/wide_kernel.h"
#include "ops/linear.h"

namespace gatefuse::vulkan {

// Weights [E, N, K] or [N, K]. With a second bank, the first is the gate.
struct Banks {
  Projection first;
  Projection second;
  Activation activation;
};

struct Product {
  Banks banks;
  Tensor out;
};

class Matmul {
 public:
  // `ids` is [T, k], or left out for dense work.
  Matmul(Launcher& launcher, bool tiles, const Arithmetic& arithmetic, int64_t tokens, const Tensor& ids = {},
         int64_t experts = 1, int64_t first_expert = 0);

  // The token kernel reads an expert once for each of its slots, and the tile kernel once for all.
  static bool needs_tiles(const Arithmetic& arithmetic, int64_t tokens, int64_t top_k, const Tensor& weight);

  // A shared expert is dense work, but keeps the routed experts' precision.
  void count_as_expert() { of_experts_ = true; }

  const char* kernel_name(Type weight) const;
  // The form in which the kernel for these weights takes activations.
  uint32_t form_for(Type weight) const;
  // Room for one row a slot, as [T, k, columns].
  Tensor take_slots(int64_t columns) const;
  void sort();
  // Whether multiply() can choose the experts from these logits itself. It then does, and stores the choice.
  bool takes_over(const RouteArguments& route, const Activations& input, const Banks& banks);
  // Makes the form of the input for these weights now, if the kernel needs one.
  void prepare(Activations& input, Type weight) const;

  // `out` is [T, k, N], or [T, N] for dense work. With one bank, that may add the residual of a combination.
  void multiply(Activations& input, const Banks& banks, const Tensor& out,
                const Combination& combination = {});
  bool is_wide(const Tensor& weight) const;
  // Those products of one input that are wide, side by side, after making the input's forms for all. Returns
  // whether there were any.
  bool multiply_wide(Activations& input, std::span<const Product> products, const Combination& combination);
  // Dense, on the tile kernel, with the results side by side in `out`. Matrices with too few tiles for a GPU
  // have their rows cut into parts, whose sums another launch adds up. Returns false if that would not pay.
  bool multiply_in_parts(Activations& input, std::span<const Projection> projections, const Tensor& out,
                         const Combination& combination);
  // `out` is [T, N].
  void multiply_and_combine(Activations& input, const Banks& banks, const Combination& combination,
                            const Tensor& out);
  // Dense, and in f32 throughout. The result is [T, parts, N], to be summed over its parts.
  Tensor multiply_precisely(Activations& input, const Tensor& weight);

 private:
  MatmulArguments arguments_for(const Activations::Operand& input, const Banks& banks,
                                const Tensor& out) const;
  void launch_tokens(const Activations& input, const Banks& banks, const Tensor& out,
                     const Combination& combination = {}, bool may_round = true);
  void launch_tiles(MatmulArguments arguments, const Banks& banks, uint32_t form);

  Launcher& launcher_;
  bool tiles_;
  Arithmetic arithmetic_;
  bool routed_;
  bool of_experts_;
  Slots slots_;
  SortArguments sorted_{};
  RouteArguments route_{};
  WideKernel wide_;
};

void launch_combine(Launcher& launcher, const Tensor& rows, const Slots& slots,
                    const Combination& combination, const Tensor& out);

}  // namespace gatefuse::vulkan
