#include "ops/linear.h"

namespace gatefuse {

void Linear::check(Checker& checker) const {
  checker.packed("weight", weight, {Checker::any, Checker::any});
  checker.require(weight.columns() > 0, "weight", "expected rows of at least one value, got ", weight);
  checker.floats("x", x, {Checker::any, weight.columns()});
  checker.optional_floats("bias", bias, {weight.shape[0]});
  checker.optional_scales("weight_scale", weight_scale, 1);
  int64_t rows = weight.shape[0];
  constexpr std::array weight_names{"weight2", "weight3", "weight4"};
  constexpr std::array bias_names{"bias2", "bias3", "bias4"};
  constexpr std::array scale_names{"weight_scale2", "weight_scale3", "weight_scale4"};
  for (size_t i = 0; i < fusion.others.size(); ++i) {
    const Projection& other = fusion.others[i];
    if (!other.weight) {
      checker.absent_without(weight_names[i], bias_names[i], other.bias);
      checker.absent_without(weight_names[i], scale_names[i], other.scale);
      if (i + 1 < fusion.others.size())
        checker.absent_without(weight_names[i], "a later one", fusion.others[i + 1].weight);
      continue;
    }
    checker.require(!fusion.residual, "residual", "expected it or further weights, got both");
    checker.packed(weight_names[i], other.weight, {Checker::any, weight.columns()});
    checker.optional_floats(bias_names[i], other.bias, {other.weight.shape[0]});
    checker.optional_scales(scale_names[i], other.scale, 1);
    rows += other.weight.shape[0];
  }
  checker.floats("out", out, {x.shape[0], rows});
  if (const auto& [down, up] = fusion.adapter; down) {
    checker.typed("adapter_down", down, Type::f16, {Checker::any, weight.columns()});
    checker.typed("adapter_up", up, Type::f16, {rows, down.shape[0]});
    checker.require(down.shape[0] > 0 && down.shape[0] % Adapter::rank_step == 0, "adapter_down",
                    "expected a rank that is a multiple of ", Adapter::rank_step, ", got ", down);
    const uintptr_t address_bits = reinterpret_cast<uintptr_t>(down.data) |
                                   reinterpret_cast<uintptr_t>(up.data) |
                                   (down.strides[0] - down.row_bytes()) | up.strides[0];
    checker.require(address_bits % 16 == 0, "adapter_down", "expected rows that are aligned to 16 bytes");
  }
  checker.optional_floats("norm_weight", fusion.norm_weight, {weight.columns()});
  checker.optional_floats("residual", fusion.residual, {x.shape[0], weight.shape[0]});
  checker.require(!fusion.norm_weight || !fusion.residual, "residual", "expected it or a norm, got both");
  checker.not_negative("eps", fusion.eps);
  checker.finite("residual_scale", fusion.scale);
  checker.writes(out, &fusion.residual);

  arithmetic.check(checker);
}

}  // namespace gatefuse
