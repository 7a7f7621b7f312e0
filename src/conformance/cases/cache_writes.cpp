// kv_append and the fused qk_norm_rope, through page tables and into Q8_0.
#include <cstring>

#include "base/half.h"
#include "conformance/cases/pages.h"
#include "conformance/cases/rows.h"

namespace gatefuse::conformance {
namespace {

using formats::Q8_0;

constexpr int64_t slot_count = 3;

struct Write {
  Setting setting;           // its columns are a head's size, and its output is the type of the keys' cache
  int64_t page_tokens = 16;  // 0 for no table
  int64_t heads = 2;
  Type value_type = setting.output;
  bool has_specials = false;  // NaN, infinity and blocks of zeros
  int64_t value_size =
      0;  // if not 0, the values are an array of their own, and the fused form normalizes them

  int64_t values() const { return value_size != 0 ? value_size : setting.columns; }

  int64_t capacity() const {
    return page_tokens == 0 ? setting.tokens + 3 : round_up(setting.tokens + 2 * page_tokens, page_tokens);
  }
  int64_t pages() const { return page_tokens == 0 ? slot_count : slot_count * capacity() / page_tokens + 1; }
};

// Whether a block is the rounding of its values. A value within F32's error of a tie may go either way.
bool is_rounding_of(const std::byte* block, std::span<const float> values) {
  constexpr double slack = 0x1p-20;
  uint16_t scale = 0;
  std::memcpy(&scale, block, sizeof(scale));
  double step = 0;
  for (const float value : values) {
    if (std::isnan(value)) return std::isnan(half_to_float(scale));
    step = std::max(step, std::abs(value) / 127.0);
  }
  if (std::isinf(step)) return !std::isfinite(half_to_float(scale));
  const auto rounded = [step](double factor) { return float_to_half(static_cast<float>(step * factor)); };
  if (scale != rounded(1 - slack) && scale != rounded(1 + slack)) return false;
  const auto* code = reinterpret_cast<const int8_t*>(block + sizeof(scale));
  return scale == 0 || std::ranges::all_of(values, [&](float value) {
           return std::abs(*code++ - value / step) <= 0.5 + 127 * slack;
         });
}

// `append` has the cache as it was before the call, and its rows, in the places of the keys.
Verdict judge_cache(const char* name, const Tensor& got, KvAppend append) {
  const Tensor before = append.k_cache;
  const auto append_to = [&](const HostTensor& cache) {
    append.k_cache = append.v_cache = cache.view();
    append.v = append.k;
    reference::perform(append);
    return cache;
  };
  const HostTensor expected = append_to(HostTensor::copy_of(before));
  const HostTensor unrounded = append_to(HostTensor(Type::f32, before.shape));
  const int64_t step = got.type == Type::q8_0 ? Q8_0::block_bytes : got.row_bytes();
  for (int64_t index = 0; index * step < got.bytes(); ++index) {
    const std::byte* part = got.at() + index * step;
    const std::byte* wanted = expected.data() + index * step;
    if (std::memcmp(part, wanted, step) == 0) continue;
    const bool is_written = std::memcmp(wanted, before.at() + index * step, step) != 0;
    if (is_written && got.type == Type::q8_0 &&
        is_rounding_of(part, {unrounded.data<float>() + index * Q8_0::block_values, Q8_0::block_values})) {
      continue;
    }
    return failure(join_text(
        name, ": row ", index * step / got.row_bytes(), " of ", got,
        is_written ? " is not the rounding of its token" : " belongs to no token, and has changed"));
  }
  return {};
}

HostTensor make_heads(Problem& problem, const Write& write, int64_t heads, int64_t size) {
  const Setting& setting = write.setting;
  const HostTensor rows = make_rows(problem, setting, setting.input, {setting.tokens, heads, size});
  if (!write.has_specials) return rows;
  Matrix values = reference::load(rows.view());
  for (int64_t row = 0; row < values.rows(); ++row) {
    if (row % 4 == 0) std::ranges::fill(values[row].first(Q8_0::block_values), Number{});
    Number& one = values[row][problem.random.below(values.columns())];
    if (row % 4 == 1) one.value = NAN;
    if (row % 8 == 2) one.value = -INFINITY;
  }
  reference::store(values, rows.view());
  return rows;
}

// The first half of the tokens are a prompt that starts inside a page, and the others lie anywhere else. With
// Ids::outside, some slots, positions and pages are not there.
template <class Call>
void add_places(Problem& problem, Call& call, const Write& write) {
  const Setting& setting = write.setting;
  synthetic::Random& random = problem.random;
  const int64_t capacity = write.capacity();
  const auto spoiled = [&](int64_t index, int64_t count) {
    return setting.ids == Ids::outside && random.below(5) == 0 ? outside_of(count, random) : index;
  };
  const std::vector<int32_t> places = shuffled(capacity, slot_count * capacity, random);
  for (const auto& [ids, count, step] :
       {std::tuple{&call.slots, slot_count, capacity}, {&call.positions, capacity, 1}}) {
    Matrix values(1, setting.tokens);
    for (int64_t token = 0; token < setting.tokens; ++token) {
      const int64_t place = token < setting.tokens / 2 ? token + 3 : places[token];
      values[0][token].value = static_cast<double>(spoiled(place / step % count, count));
    }
    problem.input(*ids, HostTensor(setting.id_type, {setting.tokens}));
    reference::store(values, *ids);
  }
  if (write.page_tokens == 0) return;
  const HostTensor table(Type::i32, {slot_count, capacity / write.page_tokens});
  // Page 0 belongs to no slot, so that a write that falls back on it shows.
  std::ranges::transform(shuffled(1, write.pages(), random), table.data<int32_t>(),
                         [&](int32_t page) { return static_cast<int32_t>(spoiled(page, write.pages())); });
  if (setting.ids == Ids::outside) *table.data<int32_t>() = static_cast<int32_t>(write.pages());
  problem.constant(call.page_table, table);
}

// The caches must hold k and v as the call leaves them.
template <class Call>
void add_caches(Problem& problem, Call& call, const Write& write) {
  const auto add = [&](const char* name, Tensor& cache, Type type, const Tensor& rows) {
    const HostTensor content(
        type, {write.pages(), write.page_tokens != 0 ? write.page_tokens : write.capacity(), write.heads,
               rows.columns()});
    std::generate_n(content.data<uint16_t>(), content.bytes() / 2,
                    [&] { return static_cast<uint16_t>(problem.random.bits()); });
    problem.view(cache, problem.array({.content = content, .written = true}));
    problem.expect([&problem, &call, &cache, &rows, name](const Outputs& outputs) {
      return judge_cache(name, problem.result(outputs, cache),
                         {.k_cache = cache,
                          .k = std::is_same_v<Call, KvAppend> ? rows : problem.result(outputs, rows),
                          .slots = call.slots,
                          .positions = call.positions,
                          .page_table = call.page_table});
    });
  };
  add("k_cache", call.k_cache, write.setting.output, call.k);
  add("v_cache", call.v_cache, write.value_type, call.v);
}

void build_append(Problem& problem, const Write& write) {
  auto& call = problem.start<KvAppend>();
  problem.input(call.k, make_heads(problem, write, write.heads, write.setting.columns));
  problem.input(call.v, make_heads(problem, write, write.heads, write.values()));
  add_places(problem, call, write);
  add_caches(problem, call, write);
}

void build_rotation(Problem& problem, const Write& write) {
  const Setting& setting = write.setting;
  auto& call = problem.start<QkNormRope>();
  const HostTensor panel = make_heads(problem, write, 5 * write.heads, setting.columns);
  if (write.value_size == 0) {
    problem.input_parts(panel, 1,
                        {{&call.q, 3 * write.heads}, {&call.k, write.heads}, {&call.v, write.heads}});
  } else {
    problem.input_parts(panel, 1, {{&call.q, 4 * write.heads}, {&call.k, write.heads}});
    problem.input(call.v, make_heads(problem, write, write.heads, write.value_size));
    problem.in_place(call.v, call.v);
    problem.constant(call.v_weight,
                     synthetic::gaussian(Type::f32, {write.value_size}, problem.random, 0.2F, 1));
  }
  problem.in_place(call.q, call.q);
  add_places(problem, call, write);
  const int64_t pairs = setting.columns > 128 && setting.columns != 512 ? 32 : setting.columns / 2;
  for (Tensor* table : {&call.cos, &call.sin})
    problem.constant(*table, synthetic::gaussian(Type::f32, {write.capacity(), pairs}, problem.random, 0.7F));
  problem.constant(call.k_weight, synthetic::gaussian(Type::f32, {setting.columns}, problem.random, 0.2F, 1));
  if (setting.bias)
    problem.constant(call.v_bias,
                     synthetic::gaussian(Type::f32, {write.heads, write.values()}, problem.random));
  call.interleaved = setting.bias || write.heads == 3;
  const auto [q, k, v] = reference::evaluate(call);
  expect_rows(problem, "q", call.q, q, setting.input);
  expect_rows(problem, "k", call.k, k, setting.input);
  expect_rows(problem, "v", call.v, v, setting.input);
  add_caches(problem, call, write);
}

void add(Cases& cases, const Write& write) {
  const std::string mode =
      join_text(cache_text(write.page_tokens, write.setting.output), ",heads", write.heads,
                write.value_size != 0 ? join_text(",values", write.value_size) : "");
  add_row_case(cases, KvAppend::name, write.setting, mode,
               [write](Problem& problem, const Setting&) { build_append(problem, write); });
  add_row_case(cases, QkNormRope::name, write.setting, "fused," + mode,
               [write](Problem& problem, const Setting&) { build_rotation(problem, write); });
}

void add_features(Cases& cases, Type cache) {
  const auto setting = [cache](const char* label, int64_t tokens, int64_t size) {
    return Setting{.label = label, .tokens = tokens, .columns = size, .output = cache};
  };
  size_t index = 0;
  for (const int64_t size :
       {32, 64, cache == Type::q8_0 ? 96 : 22, 128, 256, 320, 512, largest_rotary_head}) {
    for (const int64_t tokens : {1, 40}) {
      const int64_t page_tokens = size > 256 ? 16 : turn(page_sizes, ++index);
      add(cases, {setting("sizes", tokens, size), page_tokens, size == 128 ? 4 : size == 64 ? 3 : 1});
    }
  }
  for (const auto& [size, value_size] :
       {std::pair{64, 512}, {512, 512}, {128, 128}, {192, 128}, {32, cache == Type::q8_0 ? 96 : 10}}) {
    for (const int64_t tokens : {1, 40}) {
      Setting own = setting("value-sizes", tokens, size);
      own.input = turn(float_types, ++index);
      own.bias = index % 4 == 0;
      own.small = size == 64 && tokens == 1;
      add(cases, {.setting = own, .value_size = value_size});
    }
  }
  add(cases, {setting("prompt", 700, 128), 128});
  for (const int64_t size : {64, 128, 256}) {
    Setting halves = setting("halves", 40, size);
    halves.input = Type::f16;
    halves.small = size == 64;
    add(cases, {halves, 16, size == 64 ? 3 : 2});
  }
  for (const int64_t page_tokens : {0, 16, 128}) {
    for (const Type input : float_types) {
      Setting outside = setting("outside", 45, 64);
      outside.ids = Ids::outside;
      outside.input = input;
      outside.id_type = input == Type::f16 ? Type::i64 : Type::i32;
      outside.bias = input == Type::bf16;
      outside.small = page_tokens == 16 && input != Type::f16;
      add(cases, {outside, page_tokens});
    }
  }
  for (const Layout layout : strided_layouts) {
    Setting strided = setting("layouts", 9, 96);
    strided.layout = layout;
    strided.small = layout == Layout::odd;
    add(cases, {strided});
  }
  for (const auto& [label, property] :
       {std::pair{"threads", Property::threads}, {"replay", Property::replay}}) {
    Setting repeated = setting(label, 70, 64);
    repeated.property = property;
    add(cases, {repeated});
  }
  add(cases, {setting("mixed-types", 9, 64), 16, 2, cache == Type::q8_0 ? Type::f16 : Type::q8_0});
}

}  // namespace

void add_cache_writes(Cases& cases) {
  for (const Type cache : {Type::f16, Type::q8_0}) add_features(cases, cache);
  for (const Type type : float_types) {
    Setting setting{.label = "specials", .tokens = 24, .columns = 64, .input = type, .output = Type::q8_0};
    setting.small = type == Type::f32;
    add(cases, {.setting = setting, .has_specials = true});
    add(cases, {{.label = "cache-types", .tokens = 9, .columns = 128, .output = type}});
  }
  // The small values have scales that are subnormal in F16.
  for (const auto& [label, deviation] : {std::pair{"range-large", 9000.0F}, {"range-small", 3e-4F}})
    add(cases,
        {{.label = label, .tokens = 9, .columns = 128, .output = Type::q8_0, .input_deviation = deviation}});
}

}  // namespace gatefuse::conformance
