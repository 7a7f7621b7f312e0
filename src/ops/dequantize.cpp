#include "ops/dequantize.h"

namespace gatefuse {

void Dequantize::check(Checker& checker) const {
  checker.packed("weight", weight, {});
  checker.floats("out", out, {});
  checker.same_shape("out", out, weight);
  checker.writes(out);
}

}  // namespace gatefuse
