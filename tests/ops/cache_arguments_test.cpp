// Page tables and Q8_0 caches as arguments.
#include "argument_fixture.h"

namespace gatefuse {
namespace {

class CacheArguments : public Arguments {
 protected:
  KvAppend append() {
    return {.k_cache = output(Type::q8_0, {3, 32, 2, 64}),
            .v_cache = output(Type::q8_0, {3, 32, 2, 64}),
            .k = input(Type::f32, {3, 2, 64}),
            .v = input(Type::f32, {3, 2, 64}),
            .slots = input(Type::i32, {3}),
            .positions = input(Type::i32, {3}),
            .page_table = input(Type::i32, {2, 4})};
  }

  CachedAttention attention() {
    return {.q = input(Type::f32, {3, 4, 64}),
            .k_cache = input(Type::q8_0, {3, 32, 2, 64}),
            .v_cache = input(Type::q8_0, {3, 32, 2, 64}),
            .query_starts = input(Type::i32, {2}),
            .key_lengths = input(Type::i32, {2}),
            .slots = input(Type::i32, {2}),
            .out = output(Type::f32, {3, 4, 64}),
            .page_table = input(Type::i32, {2, 4})};
  }

  template <class Call>
  void expect_checks_of_the_cache(const Call& valid) {
    expect_refused(valid, "page_table: expected I32, got I64",
                   [](Call& call) { call.page_table.type = Type::i64; });
    expect_refused(valid, "page_table: expected shape [any, any]",
                   [](Call& call) { call.page_table = call.page_table.select(0, 0); });
    expect_refused(valid, "page_table: expected room for fewer than 2^30 tokens",
                   [](Call& call) { call.page_table.shape[1] = 1 << 25; });
    for (const int64_t page_tokens : {0, 8, 24}) {
      expect_refused(valid, "k_cache: expected pages whose tokens are a power of two from 16 on",
                     [=](Call& call) { call.k_cache.shape[1] = call.v_cache.shape[1] = page_tokens; });
    }
    expect_refused(valid, "k_cache: expected at least one page",
                   [](Call& call) { call.k_cache.shape[0] = call.v_cache.shape[0] = 0; });
    expect_refused(valid, "k_cache: expected F32, F16 or BF16, got Q4_0",
                   [](Call& call) { call.k_cache.type = Type::q4_0; });
    expect_refused(valid, "v_cache: expected data aligned to 2 bytes",
                   [](Call& call) { call.v_cache.data = call.v_cache.at() + 1; });
  }
};

TEST_F(CacheArguments, KvAppend) {
  expect_checks_of_the_cache(append());
  expect_refused(append(), "k: expected F32, F16 or BF16, got Q8_0",
                 [](KvAppend& call) { call.k.type = Type::q8_0; });
  expect_refused(append(), "k_cache: expected memory of its own, got a view that overlaps page_table",
                 [](KvAppend& call) { call.page_table.data = call.k_cache.data; });
}

TEST_F(CacheArguments, CachedAttention) {
  expect_checks_of_the_cache(attention());
  expect_refused(attention(), "v_cache: expected Q8_0, got F16",
                 [](CachedAttention& call) { call.v_cache.type = Type::f16; });
  expect_refused(attention(), "k_cache: expected rows that are a multiple of Q8_0's block size 32, got 48",
                 [](CachedAttention& call) { call.q.shape[2] = call.k_cache.shape[3] = 48; });
}

TEST_F(CacheArguments, LatentAttention) {
  using Call = LatentAttention;
  const Call valid{.q = input(Type::f32, {3, 4, 64}),
                   .q_rotary = input(Type::f16, {3, 4, 32}),
                   .cache = input(Type::q8_0, {3, 32, 1, 96}),
                   .query_starts = input(Type::i32, {2}),
                   .key_lengths = input(Type::i32, {2}),
                   .slots = input(Type::i32, {2}),
                   .page_table = input(Type::i32, {2, 4}),
                   .out = output(Type::f32, {3, 4, 64})};
  expect_refused(valid, "q: expected a head size that is a multiple of 8 up to 512, got 520",
                 [](Call& call) { call.q.shape[2] = 520; });
  expect_refused(valid, "q_rotary: expected a head size that is a multiple of 8 up to 64, got 72",
                 [](Call& call) { call.q_rotary.shape[2] = 72; });
  expect_refused(valid, "q_rotary: expected shape [3, 4, any]",
                 [](Call& call) { call.q_rotary.shape[1] = 1; });
  expect_refused(valid, "cache: expected shape [any, any, 1, 96]",
                 [](Call& call) { call.cache.shape[2] = 2; });
  expect_refused(valid, "q: expected a latent size that is a multiple of Q8_0's block size 32, got 48",
                 [](Call& call) { call.q.shape[2] = call.q_rotary.shape[2] = 48; });
  expect_refused(valid, "cache: expected pages whose tokens are a power of two",
                 [](Call& call) { call.cache.shape[1] = 24; });
  expect_refused(valid, "slots: expected shape [2]", [](Call& call) { call.slots.shape[0] = 1; });
  expect_refused(valid, "out: expected shape [3, 4, 64]", [](Call& call) { call.out.shape[2] = 96; });
  expect_refused(valid, "out: expected memory of its own, got a view that overlaps q",
                 [](Call& call) { call.out = call.q; });
}

TEST_F(CacheArguments, TheWorkspaceDependsOnNeitherTheTableNorThePool) {
  const CachedAttention small = attention();
  CachedAttention large = small;
  large.page_table.shape = {256, 2048};
  large.k_cache.shape[0] = large.v_cache.shape[0] = 100000;
  EXPECT_EQ(workspace_bytes(large), workspace_bytes(small));
}

}  // namespace
}  // namespace gatefuse
