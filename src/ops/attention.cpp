#include "ops/attention.h"

#include <cmath>

namespace gatefuse {

double AttentionOptions::scale_for(int64_t size) const {
  return scale ? *scale : 1 / std::sqrt(static_cast<double>(size));
}

void AttentionOptions::check(const Checker& checker) const {
  if (scale) checker.finite("scale", *scale);
}

void check_head_size(const Checker& checker, const char* name, const Tensor& heads, int step, int most) {
  const int64_t size = heads.columns();
  checker.require(size > 0 && size <= most && size % step == 0, name,
                  "expected a head size that is a multiple of ", step, " up to ", most, ", got ", size);
}

void check_head_groups(const Checker& checker, const Tensor& q, const char* k_name, const Tensor& k) {
  const int64_t heads = q.shape[q.rank - 2];
  const int64_t kv_heads = k.shape[2];
  checker.require(kv_heads > 0 && heads % kv_heads == 0, k_name, "expected a head count that divides the ",
                  heads, " heads of q, got ", kv_heads);
}

void Attention::check(Checker& checker) const {
  constexpr int64_t any = Checker::any;
  checker.floats("q", q, {any, any, any, any});
  checker.floats("k", k, {q.shape[0], any, any, q.columns()});
  check_head_size(checker, "q", q);
  check_head_groups(checker, q, "k", k);
  options.check(checker);
  checker.typed("v", v, k.type, {k.shape[0], k.shape[1], k.shape[2], any});
  check_head_size(checker, "v", v);
  checker.floats("out", out, {q.shape[0], q.shape[1], q.shape[2], v.columns()});
  checker.writes(out);
  checker.finite("out_scale", out_scale);
}

}  // namespace gatefuse
