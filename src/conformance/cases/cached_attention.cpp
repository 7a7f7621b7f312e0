#include <algorithm>
#include <cmath>

#include "conformance/cases/attention_setting.h"
#include "conformance/cases/paged_setting.h"

namespace gatefuse::conformance {
namespace {

constexpr int32_t own_slot = INT32_MIN + 1;  // a slot that no other sequence has

struct Sequence {
  int32_t queries;
  int32_t keys;
  int32_t slot = own_slot;
  bool poisoned = false;  // all its queries, keys and values are NaN
};

struct Cached {
  const char* label;
  std::vector<Sequence> sequences;
  Heads heads;
  int64_t window = 0;
  bool sinks = false;
  int64_t capacity = 0;         // 0 leaves some room after the longest sequence
  std::vector<int32_t> starts;  // in place of the true ones
  Layout layout = Layout::dense;
  Property property = Property::none;
  bool small = false;
  bool gated = false;

  int64_t tokens() const {
    int64_t sum = 0;
    for (const Sequence& sequence : sequences) sum += sequence.queries;
    return sum;
  }
  int64_t longest() const {
    int64_t keys = 0;
    for (const Sequence& sequence : sequences) keys = std::max<int64_t>(keys, sequence.keys);
    return keys;
  }
};

// The last queries of one sequence, on their own.
void add_subset(Problem& problem, int64_t sequence, int64_t end, int64_t queries) {
  problem.subsets.push_back({end - queries, queries, [=](Operation& operation) {
                               auto& call = std::get<CachedAttention>(operation);
                               call.q = call.q.slice(0, end - queries, queries);
                               call.out = call.out.slice(0, end - queries, queries);
                               call.query_starts = call.query_starts.slice(0, 0, 1);
                               call.key_lengths = call.key_lengths.slice(0, sequence, 1);
                               call.slots = call.slots.slice(0, sequence, 1);
                             }});
}

void build(Problem& problem, const Cached& cached) {
  const Heads& heads = cached.heads;
  const int64_t count = std::ssize(cached.sequences);
  const int64_t capacity = cached.capacity != 0 ? cached.capacity : cached.longest() + 9;
  const int64_t slots = 1 + std::ranges::count(cached.sequences, own_slot, &Sequence::slot);
  auto& call = problem.start<CachedAttention>();
  problem.input(call.q,
                synthetic::gaussian(heads.q, {cached.tokens(), heads.count, heads.size}, problem.random));
  problem.output(call.out, heads.out, {cached.tokens(), heads.count, heads.size});
  if (cached.gated)
    problem.input(call.gate,
                  synthetic::gaussian(Type::f32, {cached.tokens(), heads.count, heads.size}, problem.random));
  for (Tensor* array : {&call.query_starts, &call.key_lengths, &call.slots})
    problem.input(*array, HostTensor(Type::i32, {count}));
  if (cached.sinks)
    problem.constant(call.sinks, synthetic::gaussian(heads.q, {heads.count}, problem.random, 3, 2));
  if (cached.layout == Layout::distant) problem.layout = Layout::distant;
  for (Tensor* cache : {&call.k_cache, &call.v_cache}) {
    problem.constant(
        *cache, synthetic::gaussian(heads.kv, {slots, capacity, heads.kv_count, heads.size}, problem.random));
  }
  shape_scores(heads, call.q, call.k_cache, call.v_cache);

  std::vector<int64_t> used(slots);
  auto free_slots = static_cast<int32_t>(slots);
  int32_t start = 0;
  for (int64_t index = 0; index < count; ++index) {
    const Sequence& sequence = cached.sequences[index];
    const int32_t slot = sequence.slot == own_slot ? --free_slots : sequence.slot;
    static_cast<int32_t*>(call.query_starts.data)[index] =
        cached.starts.empty() ? start : cached.starts[index];
    static_cast<int32_t*>(call.key_lengths.data)[index] = sequence.keys;
    static_cast<int32_t*>(call.slots.data)[index] = slot;
    if (sequence.poisoned) {
      fill_with(call.q.slice(0, start, sequence.queries), NAN);
    } else if (slot >= 0 && slot < slots && sequence.keys <= capacity) {
      used[slot] = std::max<int64_t>(used[slot], sequence.keys);
    }
    start += sequence.queries;
    if (cached.property != Property::batches || index > 5) continue;
    add_subset(problem, index, start, sequence.queries);
    if (sequence.queries > 1) add_subset(problem, index, start, 1);
  }
  // Whatever no sequence owns is NaN.
  for (int64_t slot = 0; slot < slots; ++slot) {
    for (const Tensor& cache : {call.k_cache, call.v_cache})
      fill_with(cache.select(0, slot).slice(0, used[slot], capacity - used[slot]), NAN);
  }
  call.window = cached.window;
  call.settled = cached.longest() % 2 == 0;
  call.options = heads.options;
  problem.expect("out", call.out, reference::evaluate(call), heads.tolerance());
}

void add(Cases& cases, const Cached& cached) {
  add_named_case(
      cases,
      join_text(CachedAttention::name, "/", cached.label, "/", cached.heads.text(), ",S",
                cached.sequences.size(), ",T", cached.tokens(), ",K", cached.longest(),
                cached.window != 0 ? join_text(",window", cached.window) : "", cached.sinks ? ",sinks" : ""),
      {.layout = cached.layout, .property = cached.property, .small = cached.small},
      [cached](Problem& problem, const Setting&) { build(problem, cached); });
}

std::vector<Sequence> decoding(int count, int most_keys, synthetic::Random& random) {
  std::vector<Sequence> sequences(count);
  for (Sequence& sequence : sequences) sequence = {1, static_cast<int32_t>(1 + random.below(most_keys))};
  return sequences;
}

// Batches that reach each kernel: decoding a few tokens or more, a few queries, a prompt, and all of them
// together.
std::vector<std::vector<Sequence>> kernel_batches() {
  return {{{1, 1}, {1, 33}, {1, 65}, {1, 600}},
          {{1, 17}, {1, 2}, {2, 130}, {1, 300}},
          {{20, 280}},
          {{150, 333}},
          {{1, 33}, {32, 32}, {0, 5}, {31, 300}, {140, 165}, {2, 1}, {40, 7}}};
}

void add_features(Cases& cases, const std::vector<Sequence>& batch) {
  size_t index = 0;
  for (const int64_t size : tuned_sizes) {
    for (const Type kv : float_types) {
      add(cases, {.label = "nan-beyond",
                  .sequences = batch,
                  .heads = {4, 1, size, kv, index++ % 2 == 0 ? Type::f32 : kv},
                  .small = size == 128 && kv == Type::f16});
    }
  }
  for (const int64_t window : {1, 2, 64, 128, 129, 100000})
    add(cases, {"window", batch, {.size = turn(tuned_sizes, index++)}, window, window % 2 == 0});
  for (const Type type : float_types) add(cases, {"sinks", batch, {.kv = type}, 0, true});
  for (const Scores scores : hard_scores) add(cases, {"scores", batch, {.scores = scores}, 0, true});
  for (const Layout layout : strided_layouts)
    add(cases, {.label = "views", .sequences = batch, .layout = layout});
  for (const Property property : {Property::threads, Property::replay}) {
    add(cases, {.label = property == Property::threads ? "threads" : "replay",
                .sequences = batch,
                .property = property});
  }
}

void add_gates(Cases& cases) {
  std::vector<std::vector<Sequence>> batches = kernel_batches();
  batches.insert(batches.end(), {{{1, 5}}, {{1, 3000}}, {{1, 3}, {1, 3000}, {2, 70}}});
  size_t index = 0;
  for (const std::vector<Sequence>& batch : batches) {
    for (const int64_t size : {72, 128, 256}) {
      add(cases, {.label = "fused-gate",
                  .sequences = batch,
                  .heads = {8, 2, size, Type::f16, Type::f32, Type::f32},
                  .layout = size == 72 ? turn(strided_layouts, index++) : Layout::dense,
                  .small = size == 256,
                  .gated = true});
    }
  }
}

void add_bad_indices(Cases& cases) {
  for (const int32_t queries : {1, 45}) {
    for (const bool invariant : {false, true}) {
      const Heads heads{.options = {.batch_invariant = invariant}};
      std::vector<Sequence> batch{{queries, 700}};
      for (const int32_t slot : {-1, INT32_MIN, 7, INT32_MAX}) batch.push_back({queries, 50, slot});
      for (const int32_t keys : {0, -1, INT32_MIN, 701, INT32_MAX}) batch.push_back({queries, keys});
      add(cases, {.label = "outside",
                  .sequences = batch,
                  .heads = heads,
                  .sinks = true,
                  .capacity = 700,
                  .small = queries == 1});
      const std::vector<Sequence> five(5, {queries, 60});
      add(cases, {.label = "late-starts",
                  .sequences = five,
                  .heads = heads,
                  .starts = {queries, 2 * queries, 1, -7, INT32_MAX}});
      add(cases, {.label = "early-starts",
                  .sequences = five,
                  .heads = heads,
                  .starts = {INT32_MIN, 3 * queries, 2 * queries, 5 * queries + 1, 0}});
      add(cases,
          {"poisoned-neighbour", {{queries, 70}, {queries, 70, own_slot, true}, {queries, 90}}, heads});
      add(cases, {"shared-slot", {{queries, 70, 0}, {queries, 300, 0}}, heads});
    }
  }
}

// Alone, a sequence is split across the GPU. In the larger batch it is not.
void add_invariance(Cases& cases, synthetic::Random& random) {
  for (const int64_t size : tuned_sizes) {
    Cached cached{.label = "batches",
                  .sequences = {{1, 1600}, {70, 1050}, {1, 512}, {3, 514}, {1, 9}},
                  .heads = {8, 4, size - 48, size == 128 ? Type::bf16 : Type::f16},
                  .window = size == 64 ? 700 : 0,
                  .sinks = size == 64,
                  .property = Property::batches};
    cached.heads.out = Type::f32;
    cached.heads.options.batch_invariant = true;
    if (size == 64) add(cases, cached);
    cached.sequences.resize(200, {1, 1, 0});
    cached.sequences[100] = decoding(1, 1000, random).front();
    add(cases, cached);
  }
}

}  // namespace

void add_cached_attention_cases(Cases& cases) {
  synthetic::Random random(22);
  for (const std::vector<Sequence>& batch : kernel_batches()) add_features(cases, batch);
  add_gates(cases);
  paged::add_cached_attention(cases);
  add_bad_indices(cases);
  add_invariance(cases, random);
  for (const int count : {0, 31, 32, 63, 64, 300}) {
    add(cases, {.label = "sequences",
                .sequences = decoding(count, 520, random),
                .heads = {.size = 16},
                .small = count == 64});
  }
  for (const int32_t keys : {128, 129, 192, 193, 1024, 1025, 8191, 20000})
    add(cases, {.label = "depth", .sequences = {{1, keys}}, .heads = {8, 1, 128}, .capacity = keys});
  for (const int64_t size : {64, 128}) {
    add(cases, {"few-queries", {{3, 200}, {1, 70}}, {24, 2, size}, size, true});
    add(cases, {"few-queries", {{0, 9}, {4, 3}}, {6, 2, size, Type::f16, Type::bf16, Type::f32}});
  }
  add(cases, {"uneven", {{1, 3}, {2, 9000}, {1, 100}, {1, 2500}}, {24, 2, 32}});
  add(cases, {"deep-prompt", {{40, 1500}}, {4, 2, 128}});
  add(cases, {"deep-prompt", {{400, 1100}, {1, 1200}}, {16, 4, 16}, 1030});
  add(cases, {.label = "segments",
              .sequences = {{3, 1100}},
              .heads = {.count = 300, .kv_count = 300, .size = 8, .options = {.batch_invariant = true}},
              .small = true});
  add(cases, {.label = "far-slots", .sequences = {{40, 50}}, .layout = Layout::distant});
  for (int i = 0; i < 40; ++i) {
    std::vector<Sequence> batch = decoding(static_cast<int>(1 + random.below(6)), 700, random);
    for (Sequence& sequence : batch) {
      if (random.below(3) == 0) sequence.queries = static_cast<int32_t>(random.below(i % 2 == 0 ? 9 : 100));
    }
    add(cases, {.label = "random",
                .sequences = batch,
                .heads = random_heads(random),
                .window = random.below(2) * random.below(400),
                .sinks = random.below(2) == 0,
                .layout = i % 3 == 0 ? turn(strided_layouts, i / 3) : Layout::dense});
  }
}

}  // namespace gatefuse::conformance
