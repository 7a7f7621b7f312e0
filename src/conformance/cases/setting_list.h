// Builds a list of settings, with seeded choices.
#pragma once

#include "conformance/cases/setting.h"

namespace gatefuse::conformance {

// One token, a few an expert, some dozens, and more than the largest tile.
inline constexpr std::array<int64_t, 4> regimes{1, 5, 40, 150};

// The `varied` methods draw what a setting is not about: its types, its precision and its options.
class SettingList {
 public:
  explicit SettingList(size_t phase) : random(phase), count_(phase) {}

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
    setting.scaled = settings.size() % 3 == 1;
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

  Type next_format() { return turn(formats::decodable_types, count_++); }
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

}  // namespace gatefuse::conformance
