// The settings that the operators with a matmul share.
#include <numeric>

#include "conformance/cases/setting.h"

namespace gatefuse::conformance {
namespace {

using formats::decodable_types;

// One token, a few an expert, some dozens, and more than the largest tile.
constexpr std::array<int64_t, 4> regimes{1, 5, 40, 150};

std::vector<Type> formats_where(bool (*holds)(Type)) {
  std::vector<Type> types;
  std::copy_if(decodable_types.begin(), decodable_types.end(), std::back_inserter(types), holds);
  return types;
}

bool has_wide_range(Type type) {
  return formats::visit(type, []<class Format>(Format) { return Format::wide_range; });
}

// Draws what a setting is not about: the types, the precision and the options. `add` leaves those alone.
class List {
 public:
  explicit List(size_t phase) : random(phase), count_(phase) {}

  void add(Setting setting) {
    // With many tokens, two experts that take them all give the largest tiles for the least work.
    if (setting.tokens >= regimes.back() && setting.experts == 4) setting.experts = 2;
    settings.push_back(std::move(setting));
  }

  Setting varied(Setting setting) {
    setting.arithmetic.precision = pick(precisions);
    setting.input = pick(float_types);
    setting.output = coin() ? setting.input : pick(float_types);
    setting.side = coin() ? Type::f32 : pick(float_types);
    setting.id_type = coin() ? Type::i32 : Type::i64;
    setting.bias = random.below(3) == 0;
    setting.merged = coin();
    setting.per_slot = coin();
    setting.in_place = coin();
    return setting;
  }

  void add_varied(Setting setting) { add(varied(std::move(setting))); }

  void add_both_precisions(Setting setting) {
    for (const Precision precision : precisions) {
      setting.arithmetic.precision = precision;
      add(setting);
    }
  }

  Type next_format() { return turn(decodable_types, count_++); }
  bool coin() { return random.below(2) == 0; }
  template <class Choices>
  typename Choices::value_type pick(const Choices& choices) {
    return turn(choices, random.below(std::ssize(choices)));
  }

  synthetic::Random random;
  std::vector<Setting> settings;

 private:
  size_t count_;
};

void add_formats(List& list, size_t phase) {
  for (size_t format = 0; format < decodable_types.size(); ++format) {
    for (size_t regime = 0; regime < regimes.size(); ++regime) {
      Setting setting = list.varied({.label = "formats",
                                     .tokens = regimes[regime],
                                     .columns = regime < 2 ? 512 : 256,
                                     .format = decodable_types[format]});
      setting.input = turn(float_types, regime + format + phase);
      setting.output = turn(float_types, regime + format / 3);
      setting.small = (format + phase) % regimes.size() == regime;
      list.add_both_precisions(setting);
    }
  }
}

void add_sizes(List& list) {
  list.add_varied({.label = "tokens", .tokens = 0, .small = true});
  for (const int64_t tokens : {1, 2, 3, 4, 5, 6, 7, 8, 9}) {
    list.add_varied(
        {.label = "tokens", .tokens = tokens, .experts = 12, .top_k = 8, .format = list.next_format()});
  }
  for (const int64_t tile : {8, 16, 32, 48, 64, 96, 128, 144, 256}) {
    for (const int64_t tokens : {tile, tile + 1}) {
      list.add_varied({.label = "tile-tokens", .tokens = tokens, .experts = 2, .format = list.next_format()});
    }
  }
  for (const int64_t rows : {1, 15, 16, 17, 63, 64, 65, 191, 192, 193, 255, 257, 513}) {
    for (const int64_t tokens :
         {list.coin() ? regimes[0] : regimes[1], list.coin() ? regimes[2] : regimes[3]}) {
      list.add_varied({.label = "rows",
                       .tokens = tokens,
                       .rows = rows,
                       .format = list.next_format(),
                       .small = rows == 17});
    }
  }
  const auto narrow = formats_where([](Type type) { return type_info(type).block_values == 32; });
  for (const int64_t columns : {32, 64, 96, 288, 1408, 2880}) {
    for (const int64_t tokens : {1, 9, 70}) {
      list.add_varied({.label = "columns",
                       .tokens = tokens,
                       .rows = 96,
                       .columns = columns,
                       .format = list.pick(narrow),
                       .small = columns == 288});
    }
  }
  for (const int64_t columns : {1, 7, 33, 63, 65, 255, 257, 1001}) {
    for (const int64_t tokens : {list.coin() ? regimes[0] : regimes[1], regimes[2]}) {
      list.add_varied({.label = "columns",
                       .tokens = tokens,
                       .rows = 67,
                       .columns = columns,
                       .format = list.pick(float_types),
                       .small = columns == 33});
    }
  }
  for (const int64_t tokens : {1, 4, 20}) {
    list.add_varied({.label = "long",
                     .tokens = tokens,
                     .rows = 32,
                     .columns = 14336,
                     .experts = 2,
                     .format = list.next_format()});
    list.add_varied({.label = "long", .tokens = tokens, .columns = 1280, .format = list.next_format()});
  }
  list.add_varied(
      {.label = "long", .tokens = 150, .rows = 32, .columns = 4096, .format = list.next_format()});
}

void add_layouts(List& list, size_t phase) {
  for (size_t layout = 0; layout < strided_layouts.size(); ++layout) {
    for (size_t format = 0; format < decodable_types.size(); ++format) {
      const int64_t tokens = turn(regimes, layout + format + phase);
      list.add_varied({.label = "layouts",
                       .tokens = tokens,
                       .rows = tokens < regimes.back() ? 256 : 96,
                       .format = decodable_types[format],
                       .layout = strided_layouts[layout],
                       .small = (format + 2 * layout + phase) % decodable_types.size() == 0});
    }
  }
}

void add_ranges(List& list) {
  const auto wide = formats_where(has_wide_range);
  const auto half_scaled = formats_where([](Type type) { return !has_wide_range(type); });
  for (const int64_t tokens : {1, 6, 70}) {
    const auto add = [&](Setting setting, Type format) {
      setting.tokens = tokens;
      setting.experts = 2;
      setting.format = setting.up_format = setting.down_format = format;
      list.add_both_precisions(setting);
    };
    const Type unbounded = list.coin() ? Type::f32 : Type::bf16;
    add({.label = "range-large-x", .input = Type::f16, .input_deviation = 1e4F}, list.next_format());
    add({.label = "range-huge-x", .input = unbounded, .input_deviation = 1e12F}, list.next_format());
    add({.label = "range-subnormal-x", .input = Type::f16, .input_deviation = 1e-6F}, list.next_format());
    add({.label = "range-tiny-x", .input = unbounded, .input_deviation = 1e-12F}, list.next_format());
    add({.label = "range-uneven-x", .input = list.pick(float_types), .uneven_tokens = true},
        list.next_format());
    add({.label = "range-large-weights",
         .input = Type::f16,
         .input_deviation = 1e4F,
         .weight_deviation = 6e3F},
        list.next_format());
    add({.label = "range-tiny-weights", .weight_deviation = 1e-10F}, turn(wide, list.settings.size() / 14));
    // Blocks of 256 have multipliers too, which make their scales far smaller than their values.
    const Type format = list.pick(half_scaled);
    add({.label = "range-subnormal-scales",
         .weight_deviation = type_info(format).block_values > 32 ? 1e-4F : 1e-5F},
        format);
  }
}

void add_properties(List& list) {
  for (const Type format : decodable_types) {
    list.add_varied({.label = "batches",
                     .tokens = 610,
                     .rows = 64,
                     .columns = 512,
                     .experts = 3,
                     .format = format,
                     .arithmetic = {.batch_invariant = true},
                     .property = Property::batches});
  }
  list.add_both_precisions({.label = "batches",
                            .tokens = 610,
                            .experts = 9,
                            .down_format = Type::q6_k,
                            .arithmetic = {.batch_invariant = true},
                            .property = Property::batches});
  list.add_varied({.label = "batches",
                   .tokens = 70,
                   .rows = 32,
                   .arithmetic = {.batch_invariant = true},
                   .property = Property::batches,
                   .small = true});
  for (const int64_t tokens : regimes) {
    list.add_varied({.label = "threads",
                     .tokens = tokens,
                     .format = list.next_format(),
                     .property = Property::threads,
                     .small = tokens == regimes[1]});
    list.add_varied({.label = "isolation",
                     .tokens = tokens + 1,
                     .format = list.next_format(),
                     .property = Property::isolation,
                     .small = tokens == regimes[1]});
  }
  list.add_varied({.label = "replay", .tokens = 5, .property = Property::replay, .small = true});
  list.add_varied({.label = "replay",
                   .tokens = 4096,
                   .rows = 32,
                   .columns = 64,
                   .experts = 8,
                   .format = Type::q8_0,
                   .property = Property::replay});
}

void add_random(List& list) {
  for (int index = 0; index < 24; ++index) {
    synthetic::Random& random = list.random;
    const Type format = list.next_format();
    const int64_t block = type_info(format).block_values;
    const int64_t experts = 1 + random.below(12);
    Setting setting{.label = join_text("random-", index), .experts = experts, .format = format};
    setting.tokens = 1 + random.below(list.pick(std::array{4, 20, 120}));
    setting.rows = list.coin() ? 1 + random.below(300) : 32 * (1 + random.below(10));
    setting.columns = block * (1 + random.below(768 / block));
    setting.top_k = static_cast<int>(1 + random.below(std::min<int64_t>(experts, 5)));
    setting.down_format = list.pick(decodable_types);
    setting.arithmetic.batch_invariant = random.below(4) == 0;
    setting.layout = list.coin() ? Layout::dense : list.pick(strided_layouts);
    setting.activation.kind = static_cast<ActivationKind>(random.below(4));
    list.add_varied(setting);
  }
}

}  // namespace

std::vector<Setting> matmul_settings(size_t phase) {
  List list(phase);
  add_formats(list, phase);
  add_sizes(list);
  add_layouts(list, phase);
  add_ranges(list);
  add_properties(list);
  add_random(list);
  return list.settings;
}

std::vector<Setting> bank_settings(size_t phase) {
  List list(phase + 100);
  for (const int64_t tokens : {1, 9, 65}) {
    list.add_varied({.label = "ids-repeated", .tokens = tokens, .ids = Ids::repeated, .small = tokens == 9});
    for (const Type id_type : {Type::i32, Type::i64}) {
      Setting outside = list.varied({.label = "ids-outside",
                                     .tokens = tokens,
                                     .top_k = 4,
                                     .ids = Ids::outside,
                                     .format = list.next_format(),
                                     .small = tokens == 9});
      outside.id_type = id_type;
      outside.bias = true;
      list.add(outside);
    }
    Setting distant{.label = "bank-4GiB", .tokens = tokens, .experts = 2, .layout = Layout::distant};
    distant.merged = tokens != 9;  // which puts the distance in gate and up, and otherwise in down
    list.add(distant);
  }
  for (const int64_t tokens : {1, 8192}) {
    list.add_varied(
        {.label = "ids-none", .tokens = tokens, .rows = 32, .ids = Ids::none, .small = tokens == 1});
  }
  for (const int64_t tokens : {9, 17, 33, 49, 65, 97, 129, 145, 257}) {
    list.add_varied({.label = "ids-last",
                     .tokens = tokens,
                     .rows = 64,
                     .experts = 33,
                     .top_k = 1,
                     .ids = Ids::last,
                     .format = list.next_format(),
                     .small = tokens == 65});
  }
  const int64_t steps = std::accumulate(staircase_steps.begin(), staircase_steps.end(), int64_t{0});
  list.add_both_precisions({.label = "ids-staircase",
                            .tokens = divide_up(steps, 2),
                            .experts = std::ssize(staircase_steps),
                            .ids = Ids::staircase,
                            .format = list.next_format()});
  for (const int64_t tokens : {8, 64, 300}) {
    list.add_varied({.label = "ids-skewed",
                     .tokens = tokens,
                     .rows = 64,
                     .experts = 128,
                     .top_k = 8,
                     .ids = Ids::skewed});
  }
  for (const int64_t tokens : {1, 3, 40}) {
    list.add_varied({.label = "most-slots",
                     .tokens = tokens,
                     .rows = 32,
                     .columns = 64,
                     .experts = 70,
                     .top_k = max_top_k,
                     .format = Type::q8_0});
    list.add_varied({.label = "most-experts",
                     .tokens = tokens,
                     .rows = 32,
                     .columns = 32,
                     .experts = max_experts,
                     .top_k = 10,
                     .format = Type::q5_0});
  }
  list.add_varied({.label = "many-slots",
                   .tokens = 8192,
                   .rows = 32,
                   .columns = 32,
                   .experts = 16,
                   .top_k = 8,
                   .format = Type::q8_0});
  // Enough tiles that each block of a persistent kernel takes several.
  list.add({.label = "many-tiles", .tokens = 400, .experts = 1100, .top_k = 8});
  list.add_varied({.label = "many-tiles",
                   .tokens = 3000,
                   .rows = 64,
                   .columns = 64,
                   .experts = 600,
                   .top_k = 8,
                   .format = Type::q5_0});
  list.add_varied({.label = "many-tiles",
                   .tokens = 5000,
                   .rows = 32,
                   .columns = 64,
                   .experts = 280,
                   .top_k = 8,
                   .format = Type::mxfp4});
  return list.settings;
}

std::vector<Setting> gated_settings(size_t phase) {
  List list(phase + 200);
  for (const int64_t tokens : {1, 6, 70}) {
    for (const ActivationKind kind :
         {ActivationKind::situ, ActivationKind::swiglu_clamped, ActivationKind::geglu}) {
      list.add_varied({.label = "activation",
                       .tokens = tokens,
                       .format = list.next_format(),
                       .activation = {kind},
                       .input_deviation = 3,
                       .small = tokens == 6});
      // Exact, so that a parameter that is ignored shows.
      list.add({.label = "activation-parameters",
                .tokens = tokens,
                .arithmetic = {Precision::exact},
                .activation = {kind, 1.5F, 2, 1.25F, 0.75F}});
    }
    for (int mix = 0; mix < 2; ++mix) {
      list.add_varied({.label = "mixed-formats",
                       .tokens = tokens,
                       .format = list.next_format(),
                       .up_format = list.next_format(),
                       .down_format = list.next_format(),
                       .small = tokens == 6});
    }
    list.add_both_precisions({.label = "range-product-300",
                              .tokens = tokens,
                              .input = Type::f16,
                              .bias = true,
                              .down_deviation = 1e-3F,
                              .bias_mean = 300,
                              .small = tokens == 6});
  }
  return list.settings;
}

}  // namespace gatefuse::conformance
