// latent_attention, and what it shares with cached_attention on large heads.
#include "conformance/cases/paged_setting.h"

namespace gatefuse::conformance {
namespace {

Heads latent_heads(int64_t count, Type kv, int64_t latent = max_latent_size,
                   int64_t rotary = max_rotary_size) {
  return {.count = count,
          .kv_count = 1,
          .size = latent + rotary,
          .kv = kv,
          .q = Type::f32,
          .value_size = latent,
          .latent = true};
}

}  // namespace

void paged::add_large_heads(Cases& cases, const Heads& heads) {
  Heads few = heads;  // for the reference's sake
  few.count = 3 * heads.kv_count;
  const bool is_f16 = heads.kv == Type::f16;
  size_t index = 0;
  for (const Batch& batch : kernel_batches()) {
    const auto next_page = [&] { return turn(page_sizes, index++); };
    add(cases, {"large", batch, index == 0 ? heads : few, next_page()});
    add(cases, {"large", batch, few, 0});
    add(cases, {.label = "large-strays",
                .sequences = batch,
                .heads = few,
                .page_tokens = next_page(),
                .fault = Fault::pages});
    add(cases, {.label = "large-views",
                .sequences = batch,
                .heads = few,
                .layout = turn(strided_layouts, index / 2)});
    for (const auto& [kv, q] :
         {std::pair{heads.kv, Type::f16}, {is_f16 ? Type::bf16 : Type::f32, Type::bf16}}) {
      Heads typed = few;
      typed.kv = kv;
      typed.q = typed.out = q;
      add(cases, {"large-types", batch, typed, 64});
    }
  }
  for (const int32_t keys : {31, 129, 300, 4099}) add(cases, {"large-depth", {{1, keys}}, heads, 128});
  add(cases, {"large-depth", {{1, 3}, {2, 2500}, {1, 100}}, heads, 16, 0, false, wide_table});
  add(cases, {"large-prompt", {{40, 700}}, few, 128});
  synthetic::Random random(27);
  add(cases, {"large-sequences", decoding(70, 60, random), heads});
  add(cases,
      {.label = "large-outside", .sequences = Batch(10, {2, 64}), .heads = few, .fault = Fault::indices});
  add(cases, {"large-poisoned-neighbour", {{35, 70}, {35, 70, 0, false, true}, {1, 90}}, few});
  for (const auto& [label, property] :
       {std::pair{"large-threads", Property::threads}, {"large-replay", Property::replay}})
    add(cases, {.label = label, .sequences = {{1, 300}, {33, 40}}, .heads = few, .property = property});
  Heads invariant = few;
  invariant.options.batch_invariant = true;
  add(cases, {.label = "large-batches",
              .sequences = {{20, 1050, 1}, {1, 1050, 1}, {3, 1035, 1}, {1, 9}},
              .heads = invariant,
              .width = wide_table,
              .property = Property::batches});
  if (is_f16 || heads.latent)
    add(cases, {.label = "large-small", .sequences = {{1, 140}, {12, 20}}, .heads = few, .small = true});
}

void add_latent_attention_cases(Cases& cases) {
  for (const Type kv : {Type::f16, Type::q8_0}) {
    paged::add_large_heads(cases, latent_heads(20, kv));
    for (const int64_t count : {1, 16, 33, 128})
      paged::add(cases, {"heads", {{1, 333}, {1, 20}}, latent_heads(count, kv)});
    // More tiles than a GPU has multiprocessors.
    paged::add(cases, {"many-tiles", {{70, 75}}, latent_heads(128, kv), 128});
    const bool packed = kv == Type::q8_0;
    for (const paged::Batch& batch : paged::kernel_batches()) {
      for (const auto& [latent, rotary] :
           {std::pair{packed ? 32 : 8, packed ? 32 : 8}, {256, 64}, {packed ? 480 : 328, 32}})
        paged::add(cases, {"sizes", batch, latent_heads(2, kv, latent, rotary)});
    }
  }
  for (const float scale : {0.0F, -0.05F, 0.3F}) {
    Heads heads = latent_heads(4, Type::f16);
    heads.q = heads.out = Type::f16;
    heads.options.scale = scale;
    for (const int32_t queries : {1, 40}) paged::add(cases, {"scale", {{queries, 200}}, heads});
  }
}

}  // namespace gatefuse::conformance
