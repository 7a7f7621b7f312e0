// cached_attention through page tables, and over Q8_0.
#include "conformance/cases/paged_setting.h"

namespace gatefuse::conformance::paged {
namespace {

// Each batch meets each page size and each head size, and each feature once.
void add_features(Cases& cases, Type kv, const Batch& batch, size_t index) {
  const auto heads = [kv](int64_t count, int64_t size) { return Heads{count, 2, size, kv, Type::f32}; };
  const auto next_page = [&] { return turn(page_sizes, index++); };
  const int64_t odd_size = kv == Type::q8_0 ? 96 : 72;
  for (const int64_t size : {int64_t{32}, int64_t{64}, odd_size, int64_t{128}, int64_t{256}}) {
    for (const int64_t page_tokens : page_sizes) {
      Paged paged{"sizes", batch, heads(turn(std::array{2, 16, 8, 6}, index++), size), page_tokens};
      if (page_tokens == 64) paged.heads.q = paged.heads.out = Type::f16;
      if (page_tokens == 128) paged.width = wide_table;
      add(cases, paged);
    }
  }
  for (const int64_t window : {1, 16, 50, 128, 129})
    add(cases,
        {"window", batch, heads(8, turn(tuned_sizes, window)), next_page(), window, window % 2 == 0, 50});
  add(cases, {"no-table", batch, heads(8, turn(tuned_sizes, index)), 0, 100});
  add(cases, {"sinks", batch, heads(4, 64), next_page(), 0, true});
  add(cases, {"large-pages", batch, heads(8, 128), index % 2 == 0 ? 256 : 1024});
  add(cases, {.label = "strays",
              .sequences = batch,
              .heads = heads(8, 128),
              .page_tokens = next_page(),
              .fault = Fault::pages});
  add(cases, {.label = "fused-gate",
              .sequences = batch,
              .heads = heads(8, 256),
              .page_tokens = next_page(),
              .gated = true});
  for (const Layout layout : strided_layouts)
    add(cases, {.label = "views",
                .sequences = batch,
                .heads = heads(4, 128),
                .page_tokens = next_page(),
                .layout = layout});
  add(cases, {.label = "threads", .sequences = batch, .heads = heads(4, 64), .property = Property::threads});
  add(cases, {.label = "replay", .sequences = batch, .heads = heads(4, 64), .property = Property::replay});
}

void add_depths(Cases& cases, Type kv, synthetic::Random& random) {
  size_t index = 0;
  for (const int count : {1, 2, 7, 16, 33, 40}) {
    add(cases, {"decoding",
                decoding(count, 700, random),
                {8, 1, 128, kv, Type::f32},
                turn(page_sizes, index++),
                0,
                false,
                wide_table});
  }
  for (const int32_t keys : {128, 1024, 1025, 4099, 20000})
    add(cases, {"depth", {{1, keys}}, {8, 1, 128, kv, Type::f32}, turn(page_sizes, index++)});
  add(cases, {"depth", {{1, 5000}}, {8, 1, 256, kv, Type::f32}, 128, 0, true, wide_table});
  add(cases, {"depth", {{1, 3}, {2, 9000}, {1, 100}, {1, 2500}}, {2, 2, 64, kv, Type::f32}, 128});
  add(cases, {"depth", {{1, 100000}, {1, 3001}}, {8, 2, 64, kv, Type::f32}, 128, 2100, true, wide_table});
  add(cases, {"deep-prompt", {{40, 1500}}, {4, 2, 128, kv, Type::f32}, 128, 0, false, wide_table});
  add(cases, {"deep-prompt", {{300, 2100}, {1, 1200}}, {4, 1, 64, kv, Type::f32}, 16, 1030});
}

void add_neighbours(Cases& cases, Type kv) {
  const Heads heads{8, 2, 128, kv, Type::f32};
  for (const int32_t queries : {1, 45}) {
    for (const int64_t page_tokens : {16, 128}) {
      const Batch forks{{queries, 256, 1, true}, {queries, 300, 1, true}, {1, 70}, {1, 131, 1, true}};
      add(cases, {"shared-pages", forks, heads, page_tokens});
      add(cases, {"poisoned-neighbour",
                  {{queries, 70}, {queries, 70, 0, false, true}, {queries, 90}},
                  heads,
                  page_tokens});
      add(cases, {.label = "outside",
                  .sequences = Batch(10, {queries, 128}),
                  .heads = {4, 2, 64, kv, Type::f32},
                  .page_tokens = page_tokens,
                  .sinks = true,
                  .fault = Fault::indices});
    }
    add(cases, {.label = "far-pages",
                .sequences = {{queries, 50}},
                .heads = heads,
                .page_tokens = 64,
                .layout = Layout::distant});
  }
}

void add_invariance(Cases& cases, Type kv) {
  const Batch chunks{{70, 1050, 1}, {1, 1050, 1}, {23, 1003, 1}, {3, 1025, 1}, {1, 9}, {1, 1024, 1}};
  size_t index = 0;
  for (const int64_t size : tuned_sizes) {
    add(cases, {.label = "batches",
                .sequences = chunks,
                .heads = {.count = 4,
                          .kv_count = 1,
                          .size = size,
                          .kv = kv,
                          .q = Type::f32,
                          .options = {.batch_invariant = true}},
                .page_tokens = turn(page_sizes, index++),
                .window = size == 64 ? 700 : 0,
                .sinks = size == 64,
                .width = wide_table,
                .property = Property::batches});
  }
}

// Little work that still reaches each kernel, in few forms, since a software device compiles each for
// seconds.
void add_small(Cases& cases, Type kv) {
  const Batch mixed{{1, 33}, {20, 75}, {2, 140}};
  add(cases, {.label = "small",
              .sequences = {{1, 5}, {1, 1100}},
              .heads = {2, 1, 32, kv, Type::f32},
              .page_tokens = 128,
              .width = wide_table,
              .small = true});
  add(cases, {.label = "small",
              .sequences = mixed,
              .heads = {4, 2, 64, kv, Type::f32},
              .window = 37,
              .sinks = true,
              .small = true});
  add(cases, {.label = "small",
              .sequences = mixed,
              .heads = {4, 1, 64, kv, Type::f16},
              .fault = Fault::pages,
              .layout = kv == Type::q8_0 ? Layout::odd : Layout::dense,
              .small = true});
  add(cases, {.label = "small",
              .sequences = {{9, 70, 1}, {1, 65, 1}},
              .heads = {.count = 2,
                        .kv_count = 1,
                        .size = 32,
                        .kv = kv,
                        .q = Type::f32,
                        .options = {.batch_invariant = true}},
              .property = Property::batches,
              .small = true});
}

void add_other_sizes(Cases& cases, Type kv) {
  size_t index = 0;
  for (const Batch& batch : kernel_batches()) {
    for (const auto& [size, value_size] : unusual_sizes) {
      if (kv == Type::q8_0 && (size | value_size) % 32 != 0) continue;
      const Type q = turn(float_types, ++index);
      add(cases,
          {.label = "unusual-sizes",
           .sequences = batch,
           .heads = {.count = 2, .kv_count = 1, .size = size, .kv = kv, .q = q, .value_size = value_size},
           .page_tokens = turn(page_sizes, index / 2),
           .gated = q == Type::f32});
    }
    const Heads large{4, 2, large_size, kv, Type::f32};
    add(cases, {"large", batch, large, turn(page_sizes, index), 50, true});
    add(cases, {.label = "large-gate", .sequences = batch, .heads = large, .gated = true});
  }
  add(cases, {.label = "large-gate",
              .sequences = {{1, 1200}},
              .heads = {8, 1, large_size, kv, Type::f32},
              .gated = true});
  add_large_heads(cases, {16, 2, large_size, kv, Type::f32});
}

void add_random(Cases& cases, synthetic::Random& random) {
  for (int i = 0; i < 40; ++i) {
    Paged paged{"random", decoding(1 + random.below(6), 700, random), random_heads(random)};
    for (Sequence& sequence : paged.sequences) {
      if (random.below(3) == 0) sequence.queries = static_cast<int32_t>(random.below(i % 2 == 0 ? 9 : 100));
    }
    if (random.below(2) == 0) {
      paged.heads.kv = Type::q8_0;
      paged.heads.size = round_up<int64_t>(paged.heads.size, 32);
    }
    paged.page_tokens = smallest_page_tokens << random.below(5);
    paged.window = random.below(2) == 0 ? random.below(400) : 0;
    paged.sinks = random.below(2) == 0;
    paged.width = random.below(100);
    if (i % 3 == 0) paged.layout = turn(strided_layouts, i / 3);
    add(cases, paged);
  }
}

}  // namespace

void add_cached_attention(Cases& cases) {
  synthetic::Random random(26);
  size_t index = 0;
  for (const Type kv : {Type::f16, Type::q8_0}) {
    for (const Batch& batch : kernel_batches()) add_features(cases, kv, batch, index++);
    add_depths(cases, kv, random);
    add_neighbours(cases, kv);
    add_invariance(cases, kv);
    add_small(cases, kv);
    add_other_sizes(cases, kv);
  }
  for (const Batch& batch : kernel_batches()) {
    for (const Type kv : {Type::f32, Type::bf16})
      add(cases, {"types", batch, {8, 2, 128, kv}, turn(page_sizes, index++), 200});
  }
  add_random(cases, random);
}

}  // namespace gatefuse::conformance::paged
