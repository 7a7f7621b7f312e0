#include "ops/attention.h"

#include <cmath>

namespace gatefuse {

double AttentionOptions::scale_for(int64_t size) const {
  return scale ? *scale : 1 / std::sqrt(static_cast<double>(size));
}

void AttentionOptions::check(const Checker& checker, const Tensor& q, const char* k_name,
                             const Tensor& k) const {
  const int64_t size = q.columns();
  checker.require(size > 0 && size <= max_head_size && size % head_size_step == 0, "q",
                  "expected a head size that is a multiple of ", head_size_step, " up to ", max_head_size,
                  ", got ", size);
  const int64_t heads = q.shape[q.rank - 2];
  const int64_t kv_heads = k.shape[2];
  checker.require(kv_heads > 0 && heads % kv_heads == 0, k_name, "expected a head count that divides the ",
                  heads, " heads of q, got ", kv_heads);
  if (scale) checker.finite("scale", *scale);
}

void Attention::check(Checker& checker) const {
  constexpr int64_t any = Checker::any;
  checker.floats("q", q, {any, any, any, any});
  checker.floats("k", k, {q.shape[0], any, any, q.columns()});
  options.check(checker, q, "k", k);
  checker.typed("v", v, k.type, {k.shape[0], k.shape[1], k.shape[2], k.shape[3]});
  checker.floats("out", out, {q.shape[0], q.shape[1], q.shape[2], q.shape[3]});
  checker.writes(out);
  checker.finite("out_scale", out_scale);
}

}  // namespace gatefuse
