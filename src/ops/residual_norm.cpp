#include "ops/residual_norm.h"

namespace gatefuse {
namespace {

void check_fusion(Checker& checker, const ResidualNorm& call) {
  const ResidualNorm::Fusion& fusion = call.fusion;
  const int64_t hidden = call.x.columns();
  checker.require(call.y && !call.out && !call.bias && !call.layer_scale && !call.gate && !call.centered,
                  "y_weight", "expected it with x and y alone");
  checker.floats("y_weight", fusion.y_weight, {hidden});
  checker.finite("y_scale", fusion.y_scale);
  checker.optional_floats("x_scale", fusion.x_scale, {1});
  if (!fusion.other) return;
  checker.floats("other", fusion.other, {call.x.shape[0], hidden});
  checker.floats("other_weight", fusion.other_weight, {hidden});
  checker.floats("sum_weight", fusion.sum_weight, {hidden});
}

}  // namespace

void ResidualNorm::check(Checker& checker) const {
  checker.floats("x", x, {Checker::any, Checker::any});
  const int64_t tokens = x.shape[0];
  const int64_t hidden = x.columns();
  checker.optional_floats("y", y, {tokens, hidden});
  checker.optional_floats("out", out, {tokens, hidden});
  checker.require(y || out, "out", "expected a tensor, since there is no y, got nothing");
  if (y) checker.writes(x);
  checker.writes(out, y ? &y : &x);

  checker.optional_floats("weight", weight, {hidden});
  checker.optional_floats("bias", bias, {hidden});
  checker.optional_floats("layer_scale", layer_scale, {hidden});
  if (rows) checker.ids("rows", rows, {tokens});
  int64_t shared_rows = Checker::any;
  const auto check_table = [&](const char* table_name, const Tensor& table) {
    if (!table) return;
    checker.floats(table_name, table, {shared_rows, hidden});
    shared_rows = table.shape[0];
    checker.require(rows || shared_rows > 0, table_name, "expected at least one row, got ", table);
  };
  check_table("gate", gate);
  check_table("scale", scale);
  check_table("shift", shift);
  checker.not_negative("eps", eps);
  checker.finite("out_scale", out_scale);
  if (is_fused()) check_fusion(checker, *this);
}

}  // namespace gatefuse
