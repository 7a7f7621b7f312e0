// The settings that the operators with a matmul share.
#include "conformance/cases/setting_list.h"

namespace gatefuse::conformance {
namespace {

using formats::decodable_types;

std::vector<Type> formats_where(bool (*holds)(Type)) {
  std::vector<Type> types;
  std::copy_if(decodable_types.begin(), decodable_types.end(), std::back_inserter(types), holds);
  return types;
}

bool has_wide_range(Type type) {
  return formats::visit(type, []<class Format>(Format) { return Format::wide_range; });
}

void add_formats(SettingList& list, size_t phase) {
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

void add_sizes(SettingList& list) {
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
  const auto floats = formats_where([](Type type) { return !is_quantized(type); });
  for (const int64_t columns : {1, 7, 33, 63, 65, 255, 257, 1001}) {
    for (const int64_t tokens : {list.coin() ? regimes[0] : regimes[1], regimes[2]}) {
      list.add_varied({.label = "columns",
                       .tokens = tokens,
                       .rows = 67,
                       .columns = columns,
                       .format = list.pick(floats),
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
  // Rows that kernels cut into uneven parts, and rows whose bytes are a round number.
  for (const Type format : formats_where(is_quantized)) {
    const int64_t tokens = list.coin() ? 2 : 7;
    const int64_t block = type_info(format).block_values;
    list.add_varied(
        {.label = "long", .tokens = tokens, .rows = 64, .columns = 4096 + block, .format = format});
    list.add_varied({.label = "long", .tokens = 8 - tokens, .rows = 32, .columns = 2048, .format = format});
  }
  list.add_varied(
      {.label = "long", .tokens = 150, .rows = 32, .columns = 4096, .format = list.next_format()});
}

void add_layouts(SettingList& list, size_t phase) {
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

void add_ranges(SettingList& list) {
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
    for (const Type format : decodable_types) {
      // Blocks of 256 have multipliers too, which make their scales far smaller than their values.
      const float subnormal = type_info(format).block_values > 32 ? 1e-4F : 1e-5F;
      if (has_wide_range(format)) {
        add({.label = "range-tiny-weights", .weight_deviation = 1e-10F}, format);
      } else if (list.coin()) {
        add({.label = "range-subnormal-scales", .weight_deviation = subnormal}, format);
      }
    }
  }
}

void add_properties(SettingList& list) {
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

void add_random(SettingList& list) {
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

void add_zero_blocks(SettingList& list) {
  for (const int64_t tokens : {1, 5, 20, 70, 600}) {
    list.add_both_precisions({.label = "zero-blocks",
                              .tokens = tokens,
                              .rows = tokens == 1 ? 2080 : 160,
                              .columns = 800,
                              .experts = 2,
                              .format = Type::mxfp4,
                              .zero_blocks = true,
                              .small = tokens == 5});
  }
}

}  // namespace

std::vector<Setting> matmul_settings(size_t phase) {
  SettingList list(phase);
  add_formats(list, phase);
  add_sizes(list);
  add_layouts(list, phase);
  add_ranges(list);
  add_properties(list);
  add_random(list);
  add_zero_blocks(list);
  return list.settings;
}

}  // namespace gatefuse::conformance
