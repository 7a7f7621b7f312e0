#include <numbers>

#include "conformance/cases/attention_setting.h"

namespace gatefuse::conformance {
namespace {

enum class Packing {
  apart,
  panel,    // [Q | K | V]
  triples,  // [q k v] for each head
};

struct Dense {
  const char* label;
  int64_t queries;
  int64_t keys = queries;
  bool causal = false;
  Heads heads;
  int64_t batch = 1;
  float out_scale = 1;
  Packing packing = Packing::apart;
  Layout layout = Layout::dense;
  Property property = Property::none;
  bool small = false;
};

void build(Problem& problem, const Dense& dense) {
  const Heads& heads = dense.heads;
  auto& call = problem.start<Attention>();
  const auto gaussian = [&](Type type, int64_t tokens, int64_t count, int64_t size) {
    return synthetic::gaussian(type, {dense.batch, tokens, count, size}, problem.random);
  };
  const auto divide = [&](HostTensor panel, int axis, int64_t q_length, int64_t kv_length) {
    const size_t whole = problem.array({.content = std::move(panel), .per_token = true, .read = true});
    problem.view(call.q, whole, [=](const Tensor& all) { return all.slice(axis, 0, q_length); });
    problem.view(call.k, whole, [=](const Tensor& all) { return all.slice(axis, q_length, kv_length); });
    problem.view(call.v, whole,
                 [=](const Tensor& all) { return all.slice(axis, q_length + kv_length, kv_length); });
  };
  if (dense.packing == Packing::panel) {
    divide(gaussian(heads.kv, dense.keys, heads.count + 2 * heads.kv_count, heads.size), 2, heads.count,
           heads.kv_count);
  } else if (dense.packing == Packing::triples) {
    divide(gaussian(heads.kv, dense.keys, heads.count, 3 * heads.size), 3, heads.size, heads.size);
  } else {
    problem.input(call.q, gaussian(heads.q, dense.queries, heads.count, heads.size));
    problem.input(call.k, gaussian(heads.kv, dense.keys, heads.kv_count, heads.size));
    if (dense.layout == Layout::distant) problem.layout = Layout::distant;
    problem.input(call.v, gaussian(heads.kv, dense.keys, heads.kv_count, heads.values()));
  }
  shape_scores(heads, call.q, call.k, call.v);
  problem.output(call.out, heads.out, {dense.batch, dense.queries, heads.count, heads.values()});
  call.causal = dense.causal;
  call.out_scale = dense.out_scale;
  call.options = heads.options;
  problem.expect("out", call.out, reference::evaluate(call), heads.tolerance());
}

void add(Cases& cases, const Dense& dense) {
  add_named_case(cases,
                 join_text(Attention::name, "/", dense.label, "/", dense.heads.text(), ",B", dense.batch,
                           ",Q", dense.queries, ",K", dense.keys, dense.causal ? ",causal" : ""),
                 {.layout = dense.layout, .property = dense.property, .small = dense.small},
                 [dense](Problem& problem, const Setting&) { build(problem, dense); });
}

// Queries and keys that reach each kernel: one tile or split keys, for few queries, some and many.
constexpr std::array<std::pair<int64_t, int64_t>, 4> kernel_shapes{
    {{1, 70}, {3, 530}, {20, 300}, {140, 270}}};

void add_lengths(Cases& cases, bool causal) {
  size_t index = causal ? 1 : 0;
  for (const int64_t tokens :
       {1, 7, 16, 17, 31, 32, 63, 64, 65, 67, 80, 81, 127, 128, 129, 192, 193, 257, 400}) {
    for (const int64_t size : tuned_sizes)
      add(cases, {"tokens", tokens, tokens, causal, {2, 1, size, index++ % 2 == 0 ? Type::f16 : Type::bf16}});
  }
  add(cases, {"tokens", 1797, 1797, causal, {2, 2, 64}});
  for (const int64_t size : tuned_sizes) {
    for (const int64_t queries : {5, 40, 330})
      add(cases,
          {.label = "few-keys", .queries = queries, .keys = 3, .causal = causal, .heads = {2, 1, size}});
    for (const int64_t keys : {1024, 1025}) add(cases, {"long-keys", 33, keys, causal, {2, 1, size}});
    // More tiles than a GPU has multiprocessors.
    add(cases, {"many-tiles", 200, 210, causal, {6, 3, size - 56}, 25});
  }
  for (const int64_t queries : {0, 2, 50}) add(cases, {"no-keys", queries, 0, causal});
}

void add_types(Cases& cases) {
  size_t index = 0;
  for (const auto& [queries, keys] : kernel_shapes) {
    for (const Type kv : float_types) {
      for (const int64_t size : tuned_sizes) {
        add(cases, {.label = "kernels",
                    .queries = queries,
                    .keys = keys,
                    .causal = index++ % 2 == 0,
                    .heads = {2, 1, size, kv},
                    .small = kv == turn(float_types, size / 128 + queries) && queries > 1});
      }
      for (const Type q : float_types) {
        const Type out = turn(float_types, index++ / 2);
        add(cases, {"types", queries, keys, index % 2 == 0, {4, 2, 64, kv, q, out}, 2, 0.5F});
      }
      for (const Layout layout : strided_layouts) {
        add(cases, {.label = "views",
                    .queries = queries,
                    .keys = keys,
                    .heads = {4, 2, 40, kv},
                    .batch = 2,
                    .layout = layout,
                    .small = kv == Type::f16 && layout == Layout::odd && queries == 20});
      }
    }
    for (const Scores scores : hard_scores) {
      for (const int64_t size : {64, 128})
        add(cases, {"scores", queries, keys, size == 64, {.size = size, .scores = scores}});
    }
    for (const float scale : {0.0F, -0.2F, std::numbers::ln2_v<float>})
      add(cases, {"scale", queries, keys, true, {.options = {scale}}, 1, -3});
  }
}

void add_sizes(Cases& cases) {
  size_t index = 0;
  for (const auto& [queries, keys] : kernel_shapes) {
    for (const auto& [size, value_size] : unusual_sizes) {
      const Type kv = turn(float_types, index++);
      add(cases, {.label = "unusual-sizes",
                  .queries = queries,
                  .keys = keys,
                  .causal = index % 2 == 0,
                  .heads = {.count = 2, .kv_count = 1, .size = size, .kv = kv, .value_size = value_size},
                  .small = size == 36 && queries == 20});
    }
    for (const Type kv : float_types)
      add(cases, {"large", queries, keys, kv != Type::f32, {2, 1, large_size, kv}, 2, 0.5F});
    for (const Scores scores : hard_scores)
      add(cases, {"large", queries, keys, true, {.count = 2, .size = large_size, .scores = scores}});
    add(cases, {"large", queries, keys, true, {.count = 2, .size = large_size, .options = {-0.1F}}});
  }
  for (const int64_t queries : {2, 50}) add(cases, {"large", queries, 0, true, {2, 1, large_size}});
}

}  // namespace

void add_attention_cases(Cases& cases) {
  add_lengths(cases, false);
  add_lengths(cases, true);
  add_types(cases);
  add_sizes(cases);
  for (int64_t size = 8; size <= tuned_sizes.back(); size += 8) {
    for (const int64_t queries : {2, 70})
      add(cases, {"sizes", queries, 90, size % 16 == 0, {2, 1, size, turn(float_types, size / 8)}});
  }
  for (const Type type : float_types) {
    for (const int64_t tokens : {7, 150}) {
      add(cases, {"panel", tokens, tokens, true, {6, 2, 128, type}, 2, 1, Packing::panel});
      add(cases, {"triples", tokens, tokens, false, {3, 3, 64, type}, 2, 1, Packing::triples});
    }
  }
  for (const int64_t group : {1, 3, 12, 16, 17, 32, 33, 71})
    add(cases, {"groups", 1, 300, true, {2 * group, 2}});
  add(cases, {"long-sequence", 1, 70001, true, {4, 1, 16}});
  add(cases, {"many-batches", 1, 2, false, {1, 1, 8}, 70001});
  add(cases, {.label = "far-batches", .queries = 40, .batch = 2, .layout = Layout::distant});
  for (const auto& [label, property] : property_labels) {
    for (const auto& [queries, keys] : {std::pair{1, 1100}, std::pair{70, 90}}) {
      add(cases, {.label = label,
                  .queries = queries,
                  .keys = keys,
                  .causal = true,
                  .heads = {.size = 32, .options = {.batch_invariant = property == Property::batches}},
                  .batch = property == Property::batches ? 150 / queries + 1 : 3,
                  .property = property});
    }
  }
  synthetic::Random random(21);
  for (int i = 0; i < 40; ++i) {
    add(cases, {.label = "random",
                .queries = 1 + random.below(i % 2 == 0 ? 20 : 200),
                .keys = 1 + random.below(i % 2 == 0 ? 1500 : 300),
                .causal = random.below(2) == 0,
                .heads = random_heads(random),
                .batch = 1 + random.below(2),
                .layout = i % 3 == 0 ? turn(strided_layouts, i / 3) : Layout::dense});
  }
}

}  // namespace gatefuse::conformance
