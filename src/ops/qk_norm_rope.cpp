#include "ops/qk_norm_rope.h"

namespace gatefuse {
namespace {

constexpr int64_t any = Checker::any;

void check_heads(Checker& checker, const char* name, const Tensor& heads, const Tensor& q, int64_t size) {
  if (q.rank == 4) {
    checker.floats(name, heads, {q.shape[0], q.shape[1], any, size});
  } else {
    checker.floats(name, heads, {q.shape[0], any, size});
  }
  checker.require(heads.columns() <= largest_rotary_head, name, "expected heads of size ",
                  largest_rotary_head, " at most, got ", heads.columns());
}

void check_table(Checker& checker, const char* name, const Tensor& table, int64_t rows, int64_t pairs) {
  if (table.rank == 3) {
    checker.typed(name, table, Type::f32, {rows, pairs, 1});
  } else {
    checker.typed(name, table, Type::f32, {rows, pairs});
  }
}

void check_rotation(Checker& checker, const QkNormRope& call) {
  const Tensor& q = call.q;
  const int64_t tokens = q.shape[q.rank - 3];
  if (call.positions.rank == 2 && q.rank == 4) {
    checker.ids("positions", call.positions, {q.shape[0], tokens});
  } else if (call.positions) {
    checker.ids("positions", call.positions, {tokens});
  }
  if (!call.cos && !call.sin && !call.positions) return;
  check_table(checker, "cos", call.cos, call.positions ? any : tokens, any);
  checker.require(2 * call.cos.shape[1] <= q.columns(), "cos", "expected at most ", q.columns() / 2,
                  " pairs for heads of size ", q.columns(), ", got ", call.cos.shape[1]);
  check_table(checker, "sin", call.sin, call.cos.shape[0], call.cos.shape[1]);
}

Tensor batched(const Tensor& heads) { return heads.rank == 4 ? heads : heads.repeat(0, 1); }

}  // namespace

std::array<QkNormRope::Part, 3> QkNormRope::parts() const {
  return {Part{batched(q), q_bias, norm ? q_weight : Tensor{}, norm, pairs(), q_scale},
          Part{batched(k), k_bias, norm ? k_weight : Tensor{}, norm, pairs()},
          Part{changes_v() ? batched(v) : batched(k).slice(2, 0, 0), v_bias, v_weight,
               static_cast<bool>(v_weight)}};
}

void QkNormRope::check(Checker& checker) const {
  checker.floats("q", q, {});
  checker.require(q.rank >= 3, "q", "expected shape [T, heads, size] or [B, T, heads, size], got ", q);
  const int64_t size = q.columns();
  checker.require(size <= largest_rotary_head, "q", "expected heads of size ", largest_rotary_head,
                  " at most, got ", size);
  check_heads(checker, "k", k, q, size);
  if (v || changes_v()) check_heads(checker, "v", v, q, any);
  checker.writes(q);
  checker.writes(k);
  if (changes_v()) checker.writes(v);
  check_rotation(checker, *this);

  if (is_fused()) {
    checker.require(q.rank == 3, "q", "expected shape [T, heads, size] with caches, got ", q);
    if (!v) checker.absent_without("v", "k_cache", k_cache);
    if (!positions) checker.absent_without("positions", "k_cache", k_cache);
    checker.require(v.shape[1] == k.shape[1], "v", "expected the ", k.shape[1], " heads of k, got ", v);
    check_cache(checker, "k_cache", k_cache, {any, any, k.shape[1], size});
    check_cache(checker, "v_cache", v_cache, {k_cache.shape[0], k_cache.shape[1], v.shape[1], v.columns()});
    checker.ids("slots", slots, {q.shape[0]});
    check_page_table(checker, page_table, k_cache);
    checker.writes(k_cache);
    checker.writes(v_cache);
  } else {
    checker.absent_without("k_cache", "v_cache", v_cache);
    checker.absent_without("k_cache", "slots", slots);
    checker.absent_without("k_cache", "page_table", page_table);
  }

  const int head_axis = q.rank - 2;
  checker.optional_floats("q_weight", q_weight, {size});
  checker.optional_floats("k_weight", k_weight, {size});
  checker.optional_floats("q_bias", q_bias, {q.shape[head_axis], size});
  checker.optional_floats("k_bias", k_bias, {k.shape[head_axis], size});
  if (v_bias) checker.floats("v_bias", v_bias, {v.shape[head_axis], v.columns()});
  if (v_weight) checker.floats("v_weight", v_weight, {v.columns()});
  checker.not_negative("eps", eps);
  checker.finite("q_scale", q_scale);
  checker.finite("bias_scale", bias_scale);
}

}  // namespace gatefuse
