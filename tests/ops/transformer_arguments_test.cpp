// Bad arguments of the transformer operators.
#include <cmath>

#include "argument_fixture.h"

namespace gatefuse {
namespace {

TEST_F(Arguments, ResidualNorm) {
  using Call = ResidualNorm;
  const Call valid{.x = output(Type::f32, {3, 8}),
                   .y = input(Type::f16, {3, 8}),
                   .out = output(Type::f16, {3, 8}),
                   .weight = input(Type::f32, {8}),
                   .rows = input(Type::i32, {3}),
                   .gate = input(Type::f32, {2, 8}),
                   .shift = input(Type::f32, {2, 8})};
  expect_refused(valid, "y: expected shape [3, 8], got F16 [2, 8]", [](Call& call) { call.y.shape[0] = 2; });
  expect_refused(valid, "x: expected F32, F16 or BF16", [](Call& call) { call.x.type = Type::i32; });
  expect_refused(valid, "out: expected a tensor, since there is no y",
                 [](Call& call) { call.y = call.out = {}; });
  expect_refused(valid, "weight: expected shape [8]", [](Call& call) { call.weight.shape[0] = 4; });
  expect_refused(valid, "bias: expected shape [8]", [](Call& call) { call.bias = call.gate; });
  expect_refused(valid, "shift: expected shape [2, 8]", [](Call& call) { call.shift.shape[0] = 1; });
  expect_refused(valid, "rows: expected I32 or I64", [](Call& call) { call.rows.type = Type::f32; });
  expect_refused(valid, "gate: expected at least one row", [](Call& call) {
    call.rows = {};
    call.gate.shape[0] = 0;
  });
  expect_refused(valid, "eps: expected a number that is not negative", [](Call& call) { call.eps = -1; });
  expect_refused(valid, "out_scale: expected a finite", [](Call& call) { call.out_scale = NAN; });
  expect_refused(valid, "x: expected memory of its own, got a view that overlaps out",
                 [](Call& call) { call.out = call.x; });
}

TEST_F(Arguments, QkNormRope) {
  using Call = QkNormRope;
  const Tensor panel = output(Type::f16, {3, 8, 16});
  const Call valid{panel.slice(1, 0, 4), panel.slice(1, 4, 2), panel.slice(1, 6, 2), input(Type::f32, {3, 8}),
                   input(Type::f32, {3, 8})};
  expect_refused(valid, "cos: expected at most 8 pairs for heads of size 16, got 9",
                 [](Call& call) { call.cos.shape[1] = call.sin.shape[1] = 9; });
  expect_refused(valid, "cos: expected shape [3, any]", [](Call& call) { call.cos.shape[0] = 2; });
  expect_refused(valid, "cos: expected F32, got F16", [](Call& call) { call.cos.type = Type::f16; });
  expect_refused(valid, "sin: expected a tensor, got nothing", [](Call& call) { call.sin = {}; });
  expect_refused(valid, "sin: expected shape [3, 8]", [](Call& call) { call.sin.shape[1] = 4; });
  expect_refused(valid, "q: expected shape [T, heads, size] or",
                 [](Call& call) { call.q = call.q.select(1, 0); });
  expect_refused(valid, "q: expected heads of size 1024 at most", [](Call& call) { call.q.shape[2] = 1025; });
  expect_refused(valid, "k: expected shape [3, any, 16]", [](Call& call) { call.k.shape[2] = 8; });
  expect_refused(valid, "k_bias: expected shape [2, 16]", [&](Call& call) {
    call.k_bias = input(Type::f32, {4, 16});
  });
  expect_refused(valid, "q_weight: expected shape [16]",
                 [&](Call& call) { call.q_weight = input(Type::f32, {64}); });
  expect_refused(valid, "v_weight: expected shape [16]",
                 [&](Call& call) { call.v_weight = input(Type::f32, {8}); });
  expect_refused(valid, "positions: expected shape [3]",
                 [&](Call& call) { call.positions = input(Type::i32, {4}); });
  expect_refused(valid, "v: expected a tensor, got nothing", [&](Call& call) {
    call.v = {};
    call.v_bias = input(Type::f32, {2, 16});
  });
  expect_refused(valid, "q: expected memory of its own, got a view that overlaps k",
                 [&](Call& call) { call.k = panel.slice(1, 3, 2); });
}

TEST_F(Arguments, GatedActivation) {
  using Call = GatedActivation;
  const Tensor panel = output(Type::f32, {3, 16});
  const Call valid{
      .gate = panel.slice(1, 8, 8), .up = panel.slice(1, 0, 8), .out = output(Type::f16, {3, 8})};
  expect_refused(valid, "up: expected shape [3, 8]", [](Call& call) { call.up.shape[1] = 7; });
  expect_refused(valid, "up_bias: expected shape [8]", [](Call& call) { call.up_bias = call.up; });
  expect_refused(valid, "activation: expected swiglu",
                 [](Call& call) { call.activation.kind = static_cast<ActivationKind>(6); });
  expect_refused(valid, "out: expected memory of its own",
                 [&](Call& call) { call.out = panel.slice(1, 4, 8); });
}

TEST_F(Arguments, Hadamard) {
  using Call = Hadamard;
  const Call valid{.x = input(Type::f32, {3, 96}), .out = output(Type::f16, {3, 96}), .block_size = 32};
  for (const int size : {0, 8, 48, 8192})
    expect_refused(valid, "block_size: expected a power of two", [=](Call& call) { call.block_size = size; });
  expect_refused(valid, "block_size: expected a divisor of the 96", [](Call& call) { call.block_size = 64; });
  expect_refused(valid, "signs: expected shape [96]", [](Call& call) { call.signs = call.x; });
  expect_refused(valid, "x: expected shape [T, N], or", [&](Call& call) {
    call.x = input(Type::f32, {3, 3, 4, 8});
  });
}

TEST_F(Arguments, SplitQkv) {
  using Call = SplitQkv;
  const Call valid{input(Type::f16, {3, 16}), output(Type::f16, {3, 8}), output(Type::f16, {3, 4}),
                   output(Type::f16, {3, 4})};
  expect_refused(valid, "qkv: expected 8 + 4 + 3 columns, as q, k and v have, got 16",
                 [](Call& call) { call.v.shape[1] = 3; });
  expect_refused(valid, "k: expected F16, got BF16", [](Call& call) { call.k.type = Type::bf16; });
  expect_refused(valid, "q: expected shape [3, any]", [](Call& call) { call.q.shape[0] = 2; });
  expect_refused(valid, "k: expected memory of its own, got a view that overlaps v",
                 [](Call& call) { call.v = call.k; });
}

TEST_F(Arguments, KvAppend) {
  using Call = KvAppend;
  const Call valid{output(Type::f16, {2, 5, 2, 8}), output(Type::f16, {2, 5, 2, 8}),
                   input(Type::f32, {3, 2, 8}),     input(Type::f32, {3, 2, 8}),
                   input(Type::i32, {3}),           input(Type::i32, {3})};
  expect_refused(valid, "v_cache: expected shape [2, 5, 2, any]",
                 [](Call& call) { call.v_cache.shape[1] = 4; });
  expect_refused(valid, "k_cache: expected rows that are a multiple of Q8_0's block size 32, got 8",
                 [](Call& call) { call.k_cache.type = Type::q8_0; });
  expect_refused(valid, "k: expected shape [any, 2, 8]", [](Call& call) { call.k.shape[1] = 1; });
  expect_refused(valid, "slots: expected shape [3]", [](Call& call) { call.slots.shape[0] = 1; });
  expect_refused(valid, "positions: expected I32 or I64",
                 [](Call& call) { call.positions.type = Type::f32; });
  expect_refused(valid, "k_cache: expected memory of its own",
                 [](Call& call) { call.v_cache = call.k_cache; });
}

TEST_F(Arguments, Attention) {
  using Call = Attention;
  const Tensor panel = output(Type::f16, {2, 3, 10, 16});
  const Call valid{panel.slice(2, 0, 6), panel.slice(2, 6, 2), panel.slice(2, 8, 2),
                   output(Type::f32, {2, 3, 6, 16})};
  expect_refused(valid, "k: expected a head count that divides the 6 heads of q, got 4",
                 [](Call& call) { call.k.shape[2] = call.v.shape[2] = 4; });
  expect_refused(valid, "k: expected a head count that divides the 6 heads of q, got 0",
                 [](Call& call) { call.k.shape[2] = call.v.shape[2] = 0; });
  for (const int64_t size : {0, 13, 514}) {
    expect_refused(valid, join_text("v: expected a head size that is a multiple of 2 up to 512, got ", size),
                   [size](Call& call) { call.v.shape[3] = size; });
    expect_refused(valid, join_text("q: expected a head size that is a multiple of 2 up to 512, got ", size),
                   [size](Call& call) {
                     for (Tensor* heads : {&call.q, &call.k, &call.v, &call.out}) heads->shape[3] = size;
                   });
  }
  expect_refused(valid, "q: expected shape [any, any, any, any]",
                 [](Call& call) { call.q = call.q.select(0, 0); });
  expect_refused(valid, "k: expected shape [2, any, any, 16]", [](Call& call) { call.k.shape[0] = 1; });
  expect_refused(valid, "k: expected shape [2, any, any, 16]", [](Call& call) { call.k.shape[3] = 8; });
  expect_refused(valid, "k: expected F32, F16 or BF16, got Q8_0",
                 [](Call& call) { call.k.type = Type::q8_0; });
  expect_refused(valid, "v: expected shape [2, 3, 2, any]", [](Call& call) { call.v.shape[1] = 2; });
  expect_refused(valid, "out: expected shape [2, 3, 6, 10]", [](Call& call) { call.v.shape[3] = 10; });
  expect_refused(valid, "v: expected F16, got BF16", [](Call& call) { call.v.type = Type::bf16; });
  expect_refused(valid, "out: expected shape [2, 3, 6, 16]", [](Call& call) { call.out.shape[2] = 2; });
  expect_refused(valid, "out: expected memory of its own, got a view that overlaps q",
                 [](Call& call) { call.out = call.q; });
  expect_refused(valid, "out: expected rows that are apart", [](Call& call) { call.out.strides[2] = 0; });
  expect_refused(valid, "scale: expected a finite", [](Call& call) { call.options.scale = NAN; });
  expect_refused(valid, "out_scale: expected a finite", [](Call& call) { call.out_scale = INFINITY; });
  expect_error(valid, {}, "attention: workspace: expected at least");
}

TEST_F(Arguments, CachedAttention) {
  using Call = CachedAttention;
  const Call valid{.q = input(Type::f32, {3, 4, 8}),
                   .k_cache = output(Type::f16, {2, 5, 2, 8}),
                   .v_cache = output(Type::f16, {2, 5, 2, 8}),
                   .query_starts = input(Type::i32, {2}),
                   .key_lengths = input(Type::i32, {2}),
                   .slots = input(Type::i32, {2}),
                   .sinks = input(Type::f32, {4}),
                   .out = output(Type::f16, {3, 4, 8})};
  expect_refused(valid, "q: expected shape [any, any, any]",
                 [](Call& call) { call.q = call.q.repeat(0, 1); });
  expect_refused(valid, "k_cache: expected a head count that divides the 4 heads of q, got 3",
                 [](Call& call) { call.k_cache.shape[2] = 3; });
  expect_refused(valid, "k_cache: expected shape [any, any, any, 8]",
                 [](Call& call) { call.k_cache.shape[3] = 16; });
  expect_refused(valid, "v_cache: expected shape [2, 5, 2, any]",
                 [](Call& call) { call.v_cache.shape[0] = 1; });
  expect_refused(valid, "v_cache: expected F16, got F32", [](Call& call) { call.v_cache.type = Type::f32; });
  expect_refused(valid, "query_starts: expected I32, got I64",
                 [](Call& call) { call.query_starts.type = Type::i64; });
  expect_refused(valid, "key_lengths: expected shape [2]", [](Call& call) { call.key_lengths.shape[0] = 1; });
  expect_refused(valid, "slots: expected a tensor, got nothing", [](Call& call) { call.slots = {}; });
  expect_refused(valid, "sinks: expected shape [4]", [](Call& call) { call.sinks.shape[0] = 2; });
  expect_refused(valid, "window: expected a count of keys, or 0 for all, got -1",
                 [](Call& call) { call.window = -1; });
  expect_refused(valid, "scale: expected a finite", [](Call& call) { call.options.scale = INFINITY; });
  expect_refused(valid, "out: expected shape [3, 4, 8]", [](Call& call) { call.out.shape[0] = 2; });
  expect_refused(valid, "out: expected memory of its own, got a view that overlaps v_cache",
                 [](Call& call) { call.out.data = call.v_cache.data; });
}

}  // namespace
}  // namespace gatefuse
