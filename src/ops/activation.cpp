#include "ops/activation.h"

#include <cmath>
#include <utility>

namespace gatefuse {

void Activation::check(const Checker& checker) const {
  checker.require(
      kind >= ActivationKind::swiglu && kind <= ActivationKind::bilinear, "activation",
      "expected swiglu (0), situ (1), swiglu_clamped (2), geglu (3), glu (4) or bilinear (5), got ",
      static_cast<int32_t>(kind));
  for (const auto& [name, value] : {std::pair{"gate_cap", gate_cap}, std::pair{"up_cap", up_cap},
                                    std::pair{"limit", limit}, std::pair{"alpha", alpha}}) {
    checker.require(std::isfinite(value) && value > 0, name, "expected a positive number, got ", value);
  }
}

}  // namespace gatefuse
