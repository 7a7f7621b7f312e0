#include "conformance/cases/attention_setting.h"

#include <algorithm>

#include "base/half.h"

namespace gatefuse::conformance {
namespace {

// Replaces each value by change(value, column).
template <class Change>
void transform(const Tensor& view, Change change) {
  Matrix values = reference::load(view);
  for (int64_t row = 0; row < values.rows(); ++row) {
    int64_t column = 0;
    for (Number& number : values[row]) number.value = change(number.value, column++);
  }
  reference::store(values, view);
}

}  // namespace

std::string Heads::text() const {
  constexpr std::array score_names{"", ",peaked", ",range-huge", ",range-shifted", ",range-flat-top"};
  return join_text(q, "-", kv, "-", out, "/", count, ":", kv_count, "x", size,
                   value_size != 0 ? join_text(",values", value_size) : "",
                   score_names.at(static_cast<size_t>(scores)),
                   options.scale ? join_text(",scale", double{*options.scale}) : "",
                   options.batch_invariant ? ",invariant" : "");
}

// Beside BF16 queries and values, the weights may be rounded to BF16 too.
Tolerance Heads::tolerance() const {
  return {general_tolerance + (q == Type::bf16 && kv == Type::bf16 ? 0x1p-9 : 0)};
}

void fill_with(const Tensor& view, double value) {
  transform(view, [value](double, int64_t) { return value; });
}

void shape_scores(const Heads& heads, const Tensor& q, const Tensor& k, const Tensor& v) {
  if (heads.scores == Scores::peaked) transform(q, [](double value, int64_t) { return 16 * value; });
  if (heads.scores == Scores::flat_top) fill_with(v, half_max);
  if (heads.scores == Scores::huge) {
    // With few bits in each value the scores are exact in F32, so that ties stay ties.
    const auto enlarge = [](double value, int64_t) {
      return std::clamp(std::round(4 * value), -15.0, 15.0) * 4096;
    };
    for (const Tensor& view : {q, k, v}) transform(view, enlarge);
  }
  if (heads.scores == Scores::shifted) {
    transform(q, [](double value, int64_t column) { return column == 0 ? -64 : value; });
    transform(k, [](double value, int64_t column) { return column == 0 ? 48 : value; });
  }
}

Heads random_heads(synthetic::Random& random) {
  const int64_t kv_count = 1 + random.below(3);
  Heads heads{.count = kv_count * (1 + random.below(6)),
              .kv_count = kv_count,
              .size = 8 * (1 + random.below(tuned_sizes.back() / 8)),
              .kv = turn(float_types, random.below(3))};
  if (random.below(3) == 0) heads.q = turn(float_types, random.below(3));
  if (random.below(3) == 0) heads.out = turn(float_types, random.below(3));
  heads.options.batch_invariant = random.below(5) == 0;
  return heads;
}

}  // namespace gatefuse::conformance
