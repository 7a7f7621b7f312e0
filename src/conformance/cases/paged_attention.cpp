// cached_attention through page tables, and over Q8_0. Every row of the cache that no query sees is NaN, and
// every entry of the table that no query needs is garbage.
#include <cstring>
#include <map>

#include "conformance/cases/attention_setting.h"
#include "conformance/cases/pages.h"

namespace gatefuse::conformance {
namespace {

struct Sequence {
  int32_t queries;
  int32_t keys;
  // Sequences with the same text have the same queries, keys and values at each position. 0 is one's own.
  int text = 0;
  bool shares = false;    // its pages, with the others of its text that do
  bool poisoned = false;  // all its queries, keys and values are NaN
};
using Batch = std::vector<Sequence>;

enum class Fault {
  none,
  pages,    // some keys that are seen lie outside the pool, and page 0 holds numbers
  indices,  // every second sequence has a slot or a length outside the table
};

struct Paged {
  const char* label;
  Batch sequences;
  Heads heads;
  int64_t page_tokens = 16;  // 0 for no table
  int64_t window = 0;
  bool sinks = false;
  int64_t width = 0;  // of the table; 0 for no more than the longest sequence needs
  Fault fault = Fault::none;
  Layout layout = Layout::dense;
  Property property = Property::none;
  bool gated = false;
  bool small = false;

  int64_t tokens() const {
    int64_t sum = 0;
    for (const Sequence& sequence : sequences) sum += sequence.queries;
    return sum;
  }
  int64_t longest() const { return std::ranges::max(sequences, {}, &Sequence::keys).keys; }
  int64_t text_of(size_t index) const {
    return sequences[index].text != 0 ? -sequences[index].text : static_cast<int64_t>(index);
  }
  int64_t first_seen(const Sequence& sequence) const {
    if (sequence.queries == 0) return sequence.keys;
    return window == 0 ? 0 : std::max<int64_t>(sequence.keys - sequence.queries + 1 - window, 0);
  }
};

// Where the keys that are seen lie. Sequence i has slot S - i, so slot 0 is not in use.
struct Pool {
  int64_t page_tokens = 0;
  int64_t pages = 0;
  HostTensor table;

  int32_t& entry(size_t sequence, int64_t position) const {
    const Tensor& view = table.view();
    return reinterpret_cast<int32_t*>(view.at(view.shape[0] - 1 - sequence))[position / page_tokens];
  }
};

// A cache without a table, as one page per slot.
Pool whole_slots(const Paged& paged) {
  const int64_t slots = std::ssize(paged.sequences) + 1;
  const Pool pool{paged.longest() + 3, slots, HostTensor(Type::i32, {slots, 1})};
  std::iota(pool.table.data<int32_t>(), pool.table.data<int32_t>() + slots, 0);
  return pool;
}

Pool scattered_pages(const Paged& paged, synthetic::Random& random) {
  const int64_t slots = std::ssize(paged.sequences) + 1;
  const int64_t width = std::max(paged.width, divide_up(paged.longest(), paged.page_tokens));
  Pool pool{paged.page_tokens, 0, HostTensor(Type::i32, {slots, width})};
  std::map<std::pair<int64_t, int64_t>, std::vector<int32_t*>> users;  // by owner and position
  for (size_t index = 0; index < paged.sequences.size(); ++index) {
    const Sequence& sequence = paged.sequences[index];
    const int64_t owner = sequence.shares ? paged.text_of(index) : static_cast<int64_t>(index);
    for (int64_t key = paged.first_seen(sequence); key < sequence.keys;
         key = round_up(key + 1, pool.page_tokens))
      users[{owner, key / pool.page_tokens}].push_back(&pool.entry(index, key));
  }
  pool.pages = std::ssize(users) + 1;
  std::generate_n(pool.table.data<int32_t>(), slots * width,
                  [&] { return random.below(4) == 0 ? 0 : outside_of(pool.pages, random); });
  std::vector<int32_t> free_pages = shuffled(1, pool.pages, random);
  for (const auto& [place, entries] : users) {
    const bool strays = paged.fault == Fault::pages && free_pages.size() % 3 == 1;
    for (int32_t* entry : entries) *entry = strays ? outside_of(pool.pages, random) : free_pages.back();
    free_pages.pop_back();
  }
  return pool;
}

// The queries, the gates, the keys or the values of all texts.
struct Source {
  uint64_t seed;

  void fill(const Tensor& heads, int64_t text, int64_t position, bool poisoned) const {
    synthetic::Random random(seed + (static_cast<uint64_t>(text) << 32) + position);
    Matrix values(heads.rows(), heads.columns());
    for (int64_t head = 0; head < values.rows(); ++head) {
      for (Number& number : values[head]) number.value = poisoned ? NAN : random.gaussian();
    }
    reference::store(values, heads);
  }
};

HostTensor make_queries(const Paged& paged, Type type, Source source) {
  const HostTensor queries(type, {paged.tokens(), paged.heads.count, paged.heads.size});
  int64_t token = 0;
  for (size_t index = 0; index < paged.sequences.size(); ++index) {
    const Sequence& sequence = paged.sequences[index];
    for (int64_t position = sequence.keys - sequence.queries; position < sequence.keys; ++position)
      source.fill(queries.view().select(0, token++), paged.text_of(index), position, sequence.poisoned);
  }
  return queries;
}

HostTensor make_cache(const Paged& paged, const Pool& pool, Source source) {
  const HostTensor cache(paged.heads.kv,
                         {pool.pages, pool.page_tokens, paged.heads.kv_count, paged.heads.size});
  std::memset(cache.data(), 0xFF, cache.bytes());  // NaN in every type
  for (size_t index = 0; index < paged.sequences.size(); ++index) {
    const Sequence& sequence = paged.sequences[index];
    for (int64_t key = paged.first_seen(sequence); key < sequence.keys; ++key) {
      const int64_t page = pool.entry(index, key);
      const Tensor tokens = cache.view().select(0, page >= 0 && page < pool.pages ? page : 0);
      source.fill(tokens.select(0, key % pool.page_tokens), paged.text_of(index), key, sequence.poisoned);
    }
  }
  return cache;
}

void add_indices(Problem& problem, CachedAttention& call, const Paged& paged, const Pool& pool) {
  const int64_t count = std::ssize(paged.sequences);
  const auto add = [&](Tensor& array) {
    problem.input(array, HostTensor(Type::i32, {count}));
    return static_cast<int32_t*>(array.data);
  };
  int32_t* const starts = add(call.query_starts);
  int32_t* const lengths = add(call.key_lengths);
  int32_t* const slots = add(call.slots);
  const int64_t capacity = pool.table.view().columns() * pool.page_tokens;
  for (int64_t index = 0; index < count; ++index) {
    starts[index] = index == 0 ? 0 : starts[index - 1] + paged.sequences[index - 1].queries;
    lengths[index] = paged.sequences[index].keys;
    slots[index] = static_cast<int32_t>(count - index);
    if (paged.fault != Fault::indices) continue;
    // The first of each kind lies just outside.
    if (index % 4 == 1) slots[index] = index == 1 ? count + 1 : outside_of(count + 1, problem.random);
    if (index % 4 == 3) lengths[index] = index == 3 ? capacity + 1 : outside_of(capacity + 1, problem.random);
  }
}

// A position of a text gets the same bits in any pages and in any chunk, and in a call of its own.
void expect_invariance(Problem& problem, const CachedAttention& call, const Paged& paged) {
  std::map<std::pair<int64_t, int64_t>, int64_t> first_tokens;
  std::vector<std::pair<int64_t, int64_t>> twins;
  int64_t token = 0;
  for (size_t index = 0; index < paged.sequences.size(); ++index) {
    const Sequence& sequence = paged.sequences[index];
    problem.subsets.push_back({token, sequence.queries, [=](Operation& operation) {
                                 auto& alone = std::get<CachedAttention>(operation);
                                 alone.q = alone.q.slice(0, token, sequence.queries);
                                 alone.out = alone.out.slice(0, token, sequence.queries);
                                 alone.query_starts = alone.query_starts.slice(0, 0, 1);
                                 alone.key_lengths = alone.key_lengths.slice(0, index, 1);
                                 alone.slots = alone.slots.slice(0, index, 1);
                                 // Nor does the table's width matter.
                                 if (alone.page_table) {
                                   alone.page_table = alone.page_table.slice(
                                       1, 0, divide_up<int64_t>(sequence.keys, alone.k_cache.shape[1]));
                                 }
                               }});
    for (int64_t position = sequence.keys - sequence.queries; position < sequence.keys; ++position, ++token) {
      const auto [first, is_new] = first_tokens.try_emplace({paged.text_of(index), position}, token);
      if (!is_new) twins.emplace_back(first->second, token);
    }
  }
  problem.expect([&problem, &call, twins](const Outputs& outputs) {
    const Tensor out = problem.result(outputs, call.out);
    for (const auto& [first, second] : twins) {
      if (std::memcmp(out.at(first), out.at(second), out.strides[0]) == 0) continue;
      return failure(join_text("out: tokens ", first, " and ", second, " see the same, and have other bits"));
    }
    return Verdict{};
  });
}

void build(Problem& problem, const Paged& paged) {
  const Heads& heads = paged.heads;
  synthetic::Random& random = problem.random;
  const Pool pool = paged.page_tokens != 0 ? scattered_pages(paged, random) : whole_slots(paged);
  auto& call = problem.start<CachedAttention>();
  problem.input(call.q, make_queries(paged, heads.q, {random.bits()}));
  problem.output(call.out, heads.out, {paged.tokens(), heads.count, heads.size});
  if (paged.gated) problem.input(call.gate, make_queries(paged, Type::f32, {random.bits()}));
  if (paged.sinks) problem.constant(call.sinks, synthetic::gaussian(heads.q, {heads.count}, random, 3, 2));
  add_indices(problem, call, paged, pool);
  if (paged.page_tokens != 0) problem.constant(call.page_table, pool.table);
  problem.layout = paged.layout;
  problem.constant(call.k_cache, make_cache(paged, pool, {random.bits()}));
  problem.constant(call.v_cache, make_cache(paged, pool, {random.bits()}));
  call.window = paged.window;
  call.settled = paged.longest() % 2 == 0;
  call.options = heads.options;
  problem.expect("out", call.out, reference::evaluate(call), heads.tolerance());
  if (paged.property == Property::batches) expect_invariance(problem, call, paged);
}

void add(Cases& cases, const Paged& paged) {
  add_named_case(
      cases,
      join_text(CachedAttention::name, "/", cache_text(paged.page_tokens, paged.heads.kv), "/", paged.label,
                "/", paged.heads.text(), ",S", paged.sequences.size(), ",T", paged.tokens(), ",K",
                paged.longest(), paged.window != 0 ? join_text(",window", paged.window) : "",
                paged.sinks ? ",sinks" : ""),
      {.layout = paged.layout, .property = paged.property, .small = paged.small},
      [paged](Problem& problem, const Setting&) { build(problem, paged); });
}

Batch decoding(int64_t count, int most_keys, synthetic::Random& random) {
  Batch batch(count);
  for (Sequence& sequence : batch) sequence = {1, static_cast<int32_t>(1 + random.below(most_keys))};
  return batch;
}

// Decoding, a few queries, a prompt that starts and ends inside pages, and all of them together.
std::vector<Batch> kernel_batches() {
  return {{{1, 1}, {1, 16}, {1, 129}, {1, 600}},
          {{1, 17}, {3, 130}, {2, 257}},
          {{150, 333}},
          {{1, 33}, {32, 32}, {0, 5}, {31, 300}, {70, 165}, {2, 1}, {1, 128}}};
}

constexpr int64_t wide_table = 2048;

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

void add_paged_attention(Cases& cases) {
  synthetic::Random random(26);
  size_t index = 0;
  for (const Type kv : {Type::f16, Type::q8_0}) {
    for (const Batch& batch : kernel_batches()) add_features(cases, kv, batch, index++);
    add_depths(cases, kv, random);
    add_neighbours(cases, kv);
    add_invariance(cases, kv);
    add_small(cases, kv);
  }
  for (const Batch& batch : kernel_batches()) {
    for (const Type kv : {Type::f32, Type::bf16})
      add(cases, {"types", batch, {8, 2, 128, kv}, turn(page_sizes, index++), 200});
  }
  add_random(cases, random);
}

}  // namespace gatefuse::conformance
