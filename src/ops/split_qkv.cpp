#include "ops/split_qkv.h"

namespace gatefuse {

std::array<SplitQkv::Copy, 3> SplitQkv::copies() const {
  return {Copy{qkv.slice(1, 0, q.columns()), q}, Copy{qkv.slice(1, q.columns(), k.columns()), k},
          Copy{qkv.slice(1, q.columns() + k.columns(), v.columns()), v}};
}

void SplitQkv::check(Checker& checker) const {
  checker.floats("qkv", qkv, {Checker::any, Checker::any});
  const auto check_output = [&](const char* output_name, const Tensor& output) {
    checker.typed(output_name, output, qkv.type, {qkv.shape[0], Checker::any});
    checker.writes(output);
  };
  check_output("q", q);
  check_output("k", k);
  check_output("v", v);
  checker.require(qkv.columns() == q.columns() + k.columns() + v.columns(), "qkv", "expected ", q.columns(),
                  " + ", k.columns(), " + ", v.columns(), " columns, as q, k and v have, got ",
                  qkv.columns());
}

}  // namespace gatefuse
