// split_qkv and kv_append, which are judged bit for bit.
#include <numeric>

#include "conformance/cases/pages.h"
#include "conformance/cases/rows.h"

namespace gatefuse::conformance {
namespace {

// Every pattern, signalling NaNs and subnormals included.
HostTensor random_bits(Problem& problem, Type type, std::initializer_list<int64_t> shape) {
  HostTensor values(type, shape);
  std::generate_n(values.data<uint16_t>(), values.bytes() / 2,
                  [&] { return static_cast<uint16_t>(problem.random.bits()); });
  return values;
}

using Widths = std::array<int64_t, 3>;

void build_split(Problem& problem, const Setting& setting, const Widths& widths) {
  auto& call = problem.start<SplitQkv>();
  const HostTensor panel =
      random_bits(problem, setting.input, {setting.tokens, widths[0] + widths[1] + widths[2]});
  problem.view(call.qkv,
               add_main_array(problem, setting, {.content = panel, .per_token = true, .read = true}));
  const std::array outputs{std::pair{"q", &call.q}, std::pair{"k", &call.k}, std::pair{"v", &call.v}};
  int64_t first = 0;
  for (size_t i = 0; i < outputs.size(); first += widths.at(i++)) {
    const auto& [name, output] = outputs.at(i);
    problem.output(*output, setting.input, {setting.tokens, widths.at(i)});
    expect_bits(problem, name, *output, HostTensor::copy_of(panel.view().slice(1, first, widths.at(i))));
  }
}

void add_split(Cases& cases, const Setting& setting, const Widths& widths) {
  add_row_case(cases, SplitQkv::name, setting, join_text(widths[0], "+", widths[1], "+", widths[2]),
               [widths](Problem& problem, const Setting& same) { build_split(problem, same, widths); });
}

// Distinct places in a random order. With Ids::outside, some leave the cache on either axis.
void add_places(Problem& problem, KvAppend& call, const Setting& setting, int64_t slot_count,
                int64_t capacity) {
  std::vector<int64_t> places(slot_count * capacity);
  std::iota(places.begin(), places.end(), 0);
  for (int64_t i = std::ssize(places) - 1; i > 0; --i)
    std::swap(places[i], places[problem.random.below(i + 1)]);
  const auto add = [&](Tensor& argument, int64_t count, int64_t step) {
    const HostTensor indices = make_indices(problem, setting, count, {setting.tokens});
    Matrix values = reference::load(indices.view());
    for (int64_t token = 0; token < setting.tokens; ++token) {
      double& value = values[0][token].value;
      if (value >= 0 && value < static_cast<double>(count))
        value = static_cast<double>(places[token] / step % count);  // NOLINT(bugprone-integer-division)
    }
    reference::store(values, indices.view());
    problem.input(argument, indices);
  };
  add(call.slots, slot_count, capacity);
  add(call.positions, capacity, 1);
}

// The setting's columns are a head's size. With `fused`, k and v are views into [q k v] triples.
void build_append(Problem& problem, const Setting& setting, int64_t heads, bool fused) {
  auto& call = problem.start<KvAppend>();
  constexpr int64_t slot_count = 2;
  const int64_t capacity = setting.tokens / slot_count + 3;
  const int64_t size = setting.columns;
  const auto make = [&](int64_t columns) {
    return setting.input == setting.output
               ? random_bits(problem, setting.input, {setting.tokens, heads, columns})
               : make_rows(problem, setting, setting.input, {setting.tokens, heads, columns});
  };
  if (fused) {
    const size_t panel = problem.array({.content = make(3 * size), .per_token = true, .read = true});
    problem.view(call.k, panel, [size](const Tensor& whole) { return whole.slice(2, size, size); });
    problem.view(call.v, panel, [size](const Tensor& whole) { return whole.slice(2, 2 * size, size); });
  } else {
    problem.input(call.k, make(size));
    problem.input(call.v, make(size));
  }
  add_places(problem, call, setting, slot_count, capacity);
  const auto cache = [&] {
    return Array{.content = random_bits(problem, setting.output, {slot_count, capacity, heads, size}),
                 .written = true};
  };
  problem.view(call.k_cache, add_main_array(problem, setting, cache()));
  problem.view(call.v_cache, problem.array(cache()));

  const HostTensor keys = HostTensor::copy_of(call.k_cache);
  const HostTensor values = HostTensor::copy_of(call.v_cache);
  reference::perform(KvAppend{keys.view(), values.view(), call.k, call.v, call.slots, call.positions});
  expect_bits(problem, "k_cache", call.k_cache, keys);
  expect_bits(problem, "v_cache", call.v_cache, values);
}

void add_append(Cases& cases, const Setting& setting, int64_t heads, bool fused) {
  add_row_case(cases, KvAppend::name, setting, join_text("heads", heads, fused ? ",triples" : ""),
               [=](Problem& problem, const Setting& same) { build_append(problem, same, heads, fused); });
}

// The copies have no tables, and one type of them is enough.
bool repeats_another(const Setting& setting) { return setting.label == "types" && setting.side != Type::f32; }

}  // namespace

void add_split_qkv_cases(Cases& cases) {
  for (const Setting& setting : row_settings()) {
    if (repeats_another(setting) || setting.ids == Ids::outside || !setting.has_plain_range()) continue;
    add_split(cases, setting, {setting.columns, setting.columns / 8 * 4, setting.columns / 16 * 8});
  }
  for (const Widths& widths :
       {Widths{2048, 2048, 4096}, {0, 8, 8}, {8, 0, 8}, {8, 8, 0}, {1, 1, 1}, {7, 64, 9}}) {
    add_split(cases, {.label = "widths", .tokens = 3, .input = Type::bf16, .small = true}, widths);
  }
  synthetic::Random random(24);
  for (int index = 0; index < 24; ++index) {
    const Setting setting = random_row_setting(random, index);
    add_split(cases, setting, {setting.columns, random.below(300), random.below(300)});
  }
}

void add_kv_append_cases(Cases& cases) {
  for (Setting setting : row_settings()) {
    // A cache has no token axis to compare batches on. The large batch still serves as a case.
    if (setting.property == Property::batches || setting.property == Property::isolation)
      setting.property = Property::none;
    if (repeats_another(setting)) continue;
    for (const bool fused : {false, true}) add_append(cases, setting, setting.columns > 1000 ? 1 : 2, fused);
  }
  add_cache_writes(cases);
  synthetic::Random random(25);
  for (int index = 0; index < 32; ++index) {
    Setting setting = random_row_setting(random, index);
    setting.columns = setting.columns % 256 + 8;
    const int64_t heads = 1 + random.below(8);
    add_append(cases, setting, heads, random.below(2) == 0);
  }
}

}  // namespace gatefuse::conformance
