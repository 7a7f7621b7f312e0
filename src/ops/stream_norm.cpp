#include "ops/stream_norm.h"

namespace gatefuse {

void StreamNorm::check(Checker& checker) const {
  checker.typed("x", x, Type::f32, {Checker::any, Checker::any, Checker::any});
  const int64_t tokens = x.shape[0];
  const int64_t streams = x.shape[1];
  const int64_t hidden = x.columns();
  checker.floats("weight", weight, {streams, hidden});
  checker.optional_floats("y", y, {tokens, hidden});
  checker.optional_floats("gate", gate, {tokens, streams});
  if (query || key) {
    checker.floats("query", query, {tokens, streams, hidden});
    checker.floats("key", key, {tokens, streams, hidden});
    checker.require(!gate, "gate", "expected it or a query and a key, got both");
  }
  checker.floats("out", out, {tokens, streams, hidden});
  checker.writes(out, y ? &query : &x);
  if (y) {
    checker.writes(x);
  } else {
    checker.absent_without("y", "gate", gate);
    checker.absent_without("y", "query", query);
    checker.require(!overwrite, "y", "expected a tensor to overwrite x with, got nothing");
  }
  checker.finite("y_scale", y_scale);
  checker.not_negative("eps", eps);
  checker.finite("out_scale", out_scale);
}

}  // namespace gatefuse
