#include "conformance/cases/paged_setting.h"

#include <cstring>
#include <map>

namespace gatefuse::conformance::paged {
namespace {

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

HostTensor make_queries(const Paged& paged, Type type, int64_t size, Source source) {
  const HostTensor queries(type, {paged.tokens(), paged.heads.count, size});
  int64_t token = 0;
  for (size_t index = 0; index < paged.sequences.size(); ++index) {
    const Sequence& sequence = paged.sequences[index];
    for (int64_t position = sequence.keys - sequence.queries; position < sequence.keys; ++position)
      source.fill(queries.view().select(0, token++), paged.text_of(index), position, sequence.poisoned);
  }
  return queries;
}

HostTensor make_cache(const Paged& paged, const Pool& pool, int64_t size, Source source) {
  const HostTensor cache(paged.heads.kv, {pool.pages, pool.page_tokens, paged.heads.kv_count, size});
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

template <class Call>
void add_indices(Problem& problem, Call& call, const Paged& paged, const Pool& pool) {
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
template <class Call>
void expect_invariance(Problem& problem, const Call& call, const Paged& paged) {
  std::map<std::pair<int64_t, int64_t>, int64_t> first_tokens;
  std::vector<std::pair<int64_t, int64_t>> twins;
  const int64_t page_tokens = paged.page_tokens;
  int64_t token = 0;
  for (size_t index = 0; index < paged.sequences.size(); ++index) {
    const Sequence& sequence = paged.sequences[index];
    problem.subsets.push_back({token, sequence.queries, [=](Operation& operation) {
                                 auto& alone = std::get<Call>(operation);
                                 if constexpr (requires { alone.q_rotary; })
                                   alone.q_rotary = alone.q_rotary.slice(0, token, sequence.queries);
                                 alone.q = alone.q.slice(0, token, sequence.queries);
                                 alone.out = alone.out.slice(0, token, sequence.queries);
                                 alone.query_starts = alone.query_starts.slice(0, 0, 1);
                                 alone.key_lengths = alone.key_lengths.slice(0, index, 1);
                                 alone.slots = alone.slots.slice(0, index, 1);
                                 // Nor does the table's width matter.
                                 if (alone.page_table) {
                                   alone.page_table = alone.page_table.slice(
                                       1, 0, divide_up<int64_t>(sequence.keys, page_tokens));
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

void add_queries(Problem& problem, CachedAttention& call, const Paged& paged) {
  const Heads& heads = paged.heads;
  synthetic::Random& random = problem.random;
  problem.input(call.q, make_queries(paged, heads.q, heads.size, {random.bits()}));
  if (paged.gated) problem.input(call.gate, make_queries(paged, Type::f32, heads.values(), {random.bits()}));
  if (paged.sinks) problem.constant(call.sinks, synthetic::gaussian(heads.q, {heads.count}, random, 3, 2));
  call.window = paged.window;
}

void add_queries(Problem& problem, LatentAttention& call, const Paged& paged) {
  const Heads& heads = paged.heads;
  problem.input(call.q, make_queries(paged, heads.q, heads.values(), {problem.random.bits()}));
  problem.input(call.q_rotary,
                make_queries(paged, heads.out, heads.size - heads.values(), {problem.random.bits()}));
}

void add_caches(Problem& problem, CachedAttention& call, const Paged& paged, const Pool& pool) {
  problem.constant(call.k_cache, make_cache(paged, pool, paged.heads.size, {problem.random.bits()}));
  problem.constant(call.v_cache, make_cache(paged, pool, paged.heads.values(), {problem.random.bits()}));
}

void add_caches(Problem& problem, LatentAttention& call, const Paged& paged, const Pool& pool) {
  problem.constant(call.cache, make_cache(paged, pool, paged.heads.size, {problem.random.bits()}));
}

template <class Call>
void build(Problem& problem, const Paged& paged) {
  const Heads& heads = paged.heads;
  const Pool pool = paged.page_tokens != 0 ? scattered_pages(paged, problem.random) : whole_slots(paged);
  auto& call = problem.start<Call>();
  add_queries(problem, call, paged);
  problem.output(call.out, heads.out, {paged.tokens(), heads.count, heads.values()});
  add_indices(problem, call, paged, pool);
  if (paged.page_tokens != 0) problem.constant(call.page_table, pool.table);
  problem.layout = paged.layout;
  add_caches(problem, call, paged, pool);
  call.settled = paged.longest() % 2 == 0;
  call.options = heads.options;
  problem.expect("out", call.out, reference::evaluate(call), heads.tolerance());
  if (paged.property == Property::batches) expect_invariance(problem, call, paged);
}

}  // namespace

void add(Cases& cases, const Paged& paged) {
  add_named_case(
      cases,
      join_text(paged.heads.latent ? LatentAttention::name : CachedAttention::name, "/",
                cache_text(paged.page_tokens, paged.heads.kv), "/", paged.label, "/", paged.heads.text(),
                ",S", paged.sequences.size(), ",T", paged.tokens(), ",K", paged.longest(),
                paged.window != 0 ? join_text(",window", paged.window) : "", paged.sinks ? ",sinks" : ""),
      {.layout = paged.layout, .property = paged.property, .small = paged.small},
      [paged](Problem& problem, const Setting&) {
        (paged.heads.latent ? build<LatentAttention> : build<CachedAttention>)(problem, paged);
      });
}

Batch decoding(int64_t count, int most_keys, synthetic::Random& random) {
  Batch batch(count);
  for (Sequence& sequence : batch) sequence = {1, static_cast<int32_t>(1 + random.below(most_keys))};
  return batch;
}

std::vector<Batch> kernel_batches() {
  return {{{1, 1}, {1, 16}, {1, 129}, {1, 600}},
          {{1, 17}, {3, 130}, {2, 257}},
          {{150, 333}},
          {{1, 33}, {32, 32}, {0, 5}, {31, 300}, {70, 165}, {2, 1}, {1, 128}}};
}

}  // namespace gatefuse::conformance::paged
