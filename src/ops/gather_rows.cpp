#include "ops/gather_rows.h"

namespace gatefuse {

void GatherRows::check(Checker& checker) const {
  checker.packed("weight", weight, {Checker::any, Checker::any});
  checker.ids("ids", ids, {Checker::any});
  checker.floats("out", out, {ids.shape[0], weight.shape[1]});
  checker.writes(out);
}

}  // namespace gatefuse
