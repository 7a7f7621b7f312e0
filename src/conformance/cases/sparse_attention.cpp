// The cases of select_blocks and sparse_attention, which share their queries and caches.
#include <cstring>

#include "conformance/cases/pages.h"
#include "conformance/cases/rows.h"

namespace gatefuse::conformance {
namespace {

constexpr int64_t slot_count = 3;

struct Mode {
  int64_t heads = 4;  // of the indexer, and of each group
  int64_t kv_heads = 2;
  int64_t size = 64;
  Type cache = Type::f16;
  int64_t page_tokens = 16;
  int32_t block_tokens = 4;
  int32_t top_k = 9;
  int32_t longest = 150;
  int64_t run = 21;      // neighbouring tokens of one sequence
  int64_t width = 0;     // of the page table, if it is wider than the sequences need
  bool outside = false;  // some slots, positions, pages and listed blocks do not exist
  bool ties = false;     // between many blocks
  bool gated = true;
  AttentionOptions options;
};

HostTensor array_of(const std::vector<int32_t>& entries, std::initializer_list<int64_t> shape) {
  return HostTensor::copy_of(Tensor::dense(entries.data(), Type::i32, shape));
}

// Every other run ends at the longest length.
void add_queries(Problem& problem, const Setting& setting, const Mode& mode, BlockedQueries& queries) {
  synthetic::Random& random = problem.random;
  queries.block_tokens = mode.block_tokens;
  std::vector<int32_t> slots;
  std::vector<int32_t> positions;
  for (int64_t token = 0, first = 0; token < setting.tokens; ++token) {
    const int64_t run = token / mode.run;
    const int64_t latest = mode.longest - std::min(mode.run, setting.tokens - run * mode.run);
    if (token % mode.run == 0) first = run % 2 == 0 ? latest : run % 4 == 1 ? 0 : random.below(latest + 1);
    const int64_t fault = mode.outside ? random.below(8) : -1;
    slots.push_back(fault == 0 ? outside_of(slot_count, random) : run % slot_count);
    positions.push_back(fault == 1 ? outside_of(1 << 20, random) : first + token % mode.run);
  }
  problem.input(queries.slots, array_of(slots, {setting.tokens}));
  problem.input(queries.positions, array_of(positions, {setting.tokens}));
  if (mode.page_tokens == 0) return;
  const int64_t used = divide_up(int64_t{mode.longest}, mode.page_tokens);
  const int64_t width = std::max(used, mode.width);
  const std::vector<int32_t> pages = shuffled(0, slot_count * used, random);
  std::vector<int32_t> table(slot_count * width, -1);
  for (int64_t page = 0; page < std::ssize(pages); ++page) {
    const bool is_lost = mode.outside && random.below(5) == 0;
    table[page / used * width + page % used] = is_lost ? outside_of(std::ssize(pages), random) : pages[page];
  }
  problem.constant(queries.page_table, array_of(table, {slot_count, width}));
}

// A cache of NaN, in which only the rows that a query may read get values.
class SparseCache {
 public:
  SparseCache(const Mode& mode, const BlockedQueries& queries, int64_t heads)
      : queries_(queries),
        content_(mode.cache,
                 {mode.page_tokens == 0 ? slot_count
                                        : slot_count * divide_up(int64_t{mode.longest}, mode.page_tokens),
                  mode.page_tokens == 0 ? mode.longest : mode.page_tokens, heads, mode.size}),
        is_filled_(view().shape[0] * view().shape[1]) {
    std::memset(content_.data(), 0xFF, content_.bytes());
  }

  const HostTensor& content() const { return content_; }
  const Tensor& view() const { return content_.view(); }

  // draw(column) gives each value.
  template <class Draw>
  void fill(int64_t token, int64_t position, const Draw& draw) {
    const auto [pages, page_tokens, heads, size] = view().shape;
    int64_t page = queries_.list(view()).slots[token];
    if (queries_.page_table)
      page = reinterpret_cast<const int32_t*>(queries_.page_table.at(page))[position / page_tokens];
    if (page < 0 || page >= pages) page = 0;
    if (is_filled_[page * page_tokens + position % page_tokens]) return;
    is_filled_[page * page_tokens + position % page_tokens] = true;
    store_drawn(view().select(0, page).select(0, position % page_tokens), draw);
  }

  template <class Draw>
  static void store_drawn(const Tensor& rows, const Draw& draw) {
    Matrix values(rows.rows(), rows.columns());
    for (int64_t row = 0; row < values.rows(); ++row) {
      for (int64_t column = 0; column < values.columns(); ++column) values[row][column].value = draw(column);
    }
    reference::store(values, rows);
  }

 private:
  const BlockedQueries& queries_;
  HostTensor content_;
  std::vector<bool> is_filled_;
};

// With whole numbers every device gets the same scores, and so the same lists.
void build_selection(Problem& problem, const Setting& setting, const Mode& mode) {
  auto& call = problem.start<SelectBlocks>();
  call.top_k = mode.top_k;
  add_queries(problem, setting, mode, call.queries);
  const auto whole_number = [&](int64_t most) {
    return static_cast<double>(mode.ties ? problem.random.below(3) - 1
                                         : problem.random.below(2 * most + 1) - most);
  };
  // A first value of 127 gives a block of Q8_0 the scale 1.
  const HostTensor q(setting.input, {setting.tokens, mode.heads, mode.size});
  SparseCache::store_drawn(q.view(),
                           [&](int64_t column) { return column % 32 == 0 ? 0 : whole_number(1000); });
  problem.input(call.q, q);
  SparseCache keys(mode, call.queries, 1);
  const QueryList queries = call.queries.list(keys.view());
  for (int64_t token = 0; token < setting.tokens; ++token) {
    for (int64_t block = 1; block <= queries.whole_blocks(token); ++block) {
      keys.fill(token, block * mode.block_tokens - 1,
                [&](int64_t column) { return column % 32 == 0 ? 127 : whole_number(60); });
    }
  }
  problem.constant(call.k_cache, keys.content());
  problem.output(call.blocks, Type::i32, {setting.tokens, mode.top_k + 1});
  problem.expect("blocks", call.blocks, reference::evaluate(call), {});
}

void build_attention(Problem& problem, const Setting& setting, const Mode& mode) {
  auto& call = problem.start<SparseAttention>();
  synthetic::Random& random = problem.random;
  call.options = mode.options;
  add_queries(problem, setting, mode, call.queries);
  SparseCache keys(mode, call.queries, mode.kv_heads);
  SparseCache values(mode, call.queries, mode.kv_heads);
  const QueryList queries = call.queries.list(keys.view());
  const int width = mode.top_k + 1;
  std::vector<int32_t> lists;
  for (int64_t token = 0; token < setting.tokens; ++token) {
    // The entries that do not count name a real block, and the first is the token's own.
    const int begun = divide_up(queries.length(token), mode.block_tokens);
    std::vector<int32_t> list = shuffled(0, begun, random);
    list.resize(width);
    list[0] = begun - 1;
    for (int32_t& block : list) {
      if (mode.outside && random.below(3) == 0) block = outside_of(begun, random);
    }
    for (int index = 0; index < queries.listed_keys(token, width); ++index) {
      const int position = queries.listed_position(list.data(), index, queries.length(token));
      if (position < 0) continue;
      keys.fill(token, position, [&](int64_t) { return random.gaussian(); });
      values.fill(token, position, [&](int64_t) { return setting.input_deviation * random.gaussian(); });
    }
    lists.insert(lists.end(), list.begin(), list.end());
  }
  problem.input(call.blocks, array_of(lists, {setting.tokens, width}));
  problem.constant(call.k_cache, keys.content());
  problem.constant(call.v_cache, values.content());
  const std::initializer_list<int64_t> shape{setting.tokens, mode.heads * mode.kv_heads, mode.size};
  problem.input(call.q, synthetic::gaussian(setting.input, shape, random));
  if (mode.gated) problem.input(call.gate, synthetic::gaussian(setting.side, shape, random));
  problem.output(call.out, setting.output, shape);
  problem.expect("out", call.out, reference::evaluate(call), {general_tolerance});
}

void add_one(Cases& cases, const char* operation, const Setting& setting, const Mode& mode,
             void (*build)(Problem&, const Setting&, const Mode&)) {
  add_named_case(cases,
                 join_text(operation, "/", setting.label, "/", cache_text(mode.page_tokens, mode.cache), "/",
                           setting.input, "/T", setting.tokens, ",", mode.heads, "x", mode.size, ",",
                           mode.top_k, "x", mode.block_tokens, "of", mode.longest),
                 setting, [=](Problem& problem, const Setting& same) { build(problem, same, mode); });
}

void add_selection(Cases& cases, const Setting& setting, const Mode& mode) {
  add_one(cases, SelectBlocks::name, setting, mode, build_selection);
}

void add_attention(Cases& cases, const Setting& setting, const Mode& mode) {
  add_one(cases, SparseAttention::name, setting, mode, build_attention);
}

void add_both(Cases& cases, const Setting& setting, const Mode& mode) {
  add_selection(cases, setting, mode);
  add_attention(cases, setting, mode);
}

}  // namespace

void add_sparse_attention_cases(Cases& cases) {
  for (const Type cache : {Type::f16, Type::q8_0}) {
    add_both(cases, {.label = "prompts", .tokens = 50, .small = true}, {.cache = cache});
    add_both(cases, {.label = "decoding", .tokens = 5, .small = true},
             {.cache = cache, .page_tokens = 0, .top_k = 70, .longest = 700, .run = 1});
    add_both(cases, {.label = "outside", .tokens = 50, .small = cache == Type::f16},
             {.cache = cache, .outside = true});
    const Mode real{.size = 128, .cache = cache, .page_tokens = 128, .top_k = 512, .longest = 5003};
    add_selection(cases, {.label = "qwen4exp", .tokens = 3}, real);
    Mode attention = real;
    attention.heads = 12;
    attention.size = 256;
    add_attention(cases, {.label = "qwen4exp"}, attention);
    for (const Layout layout : strided_layouts)
      add_both(cases, {.label = "layouts", .tokens = 5, .layout = layout}, {.cache = cache});
  }
  add_both(cases, {.label = "no-tokens", .tokens = 0}, {});
  for (const auto& [label, property] : property_labels) {
    add_both(cases, {.label = label, .tokens = 70, .property = property},
             {.kv_heads = 1, .size = 32, .top_k = 70, .longest = 400, .options = {.batch_invariant = true}});
  }
  add_selection(cases, {.label = "ties", .tokens = 30, .small = true},
                {.heads = 1, .size = 16, .longest = 900, .ties = true});
  add_selection(cases, {.label = "long", .tokens = 2},
                {.heads = 2, .size = 16, .top_k = 700, .longest = 70000, .ties = true});
  add_selection(cases, {.label = "turns", .tokens = 40},
                {.page_tokens = 128, .block_tokens = 1, .width = 1 << 13});
  add_selection(cases, {.label = "largest", .tokens = 18}, {.size = 256});
  add_selection(cases, {.label = "largest", .tokens = 18}, {.heads = 64, .size = 16});
  add_attention(cases, {.label = "largest", .tokens = 2, .small = true},
                {.heads = 64, .kv_heads = 1, .size = 256});
  add_attention(cases, {.label = "many", .tokens = 600}, {.heads = 1, .size = 16, .top_k = 20});
  add_attention(cases, {.label = "peaked", .tokens = 9}, {.top_k = 60, .longest = 400, .options = {0.4F}});
  add_attention(cases, {.label = "negative-scale", .tokens = 9}, {.options = {-0.1F}});
  add_attention(cases, {.label = "range-large", .tokens = 9, .input_deviation = 9000}, {});

  synthetic::Random random(37);
  for (int index = 0; index < 12; ++index) {
    const int64_t size = index % 3 == 0 ? 32 * (1 + random.below(8)) : 16 * (1 + random.below(16));
    const Setting setting{.label = join_text("random-", index),
                          .tokens = 1 + random.below(30),
                          .input = turn(float_types, index / 2),
                          .output = turn(float_types, index / 4),
                          .side = turn(float_types, index)};
    Mode mode{.heads = 1 + random.below(most_index_values / size),
              .kv_heads = 1 + random.below(2),
              .size = size,
              .cache = index % 3 == 0 ? Type::q8_0 : Type::f16,
              .page_tokens = index % 4 == 0 ? 0 : turn(page_sizes, index),
              .block_tokens = turn(std::array{1, 2, 3, 7, 20}, index),
              .top_k = static_cast<int32_t>(1 + random.below(12)),
              .longest = 300,
              .run = 1 + random.below(20),
              .gated = index % 2 == 0};
    add_selection(cases, setting, mode);
    mode.heads = 1 + random.below(20);
    add_attention(cases, setting, mode);
  }
}

}  // namespace gatefuse::conformance
