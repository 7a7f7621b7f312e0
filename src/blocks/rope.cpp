#include "blocks/rope.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <numbers>

#include "backends/reference/matrix.h"
#include "base/text.h"

namespace gatefuse::blocks {
namespace {

// Pairs that turn often within the original context keep their pace, and slow ones are stretched.
void apply_yarn(std::vector<double>& frequencies, const RopeKeys& keys, const RopeKeys::Yarn& yarn) {
  const auto pairs = static_cast<double>(frequencies.size());
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(yarn.original_context / (times * 2 * std::numbers::pi)) / std::log(keys.base);
  };
  double first = pair_that_turns(yarn.beta_fast);
  double last = pair_that_turns(yarn.beta_slow);
  first = std::max(yarn.whole_ramp ? std::floor(first) : first, 0.0);
  last = std::min(yarn.whole_ramp ? std::ceil(last) : last, 2 * pairs - 1);
  double pair = 0;
  for (double& frequency : frequencies) {
    const double stretched = std::clamp((pair++ - first) / std::max(last - first, 0.001), 0.0, 1.0);
    frequency *= 1 - stretched + stretched / keys.factor;
  }
}

}  // namespace

int head_size(const weights::Reader& reader, bool of_windows) {
  const int size = reader.head_size();
  return of_windows ? reader.integer("attention.key_length_swa", 1, max_head_size, size) : size;
}

RopeKeys read_rope_keys(const weights::Reader& reader, RopeStyle style) {
  // As in llama.cpp, yarn_attn_factor is not read: converters fill it from settings of two different
  // meanings.
  const char* base_key = style.of_windows ? "rope.freq_base_swa" : "rope.freq_base";
  RopeKeys keys{.base = reader.multiplier(base_key, 10000),
                .magnitude = reader.multiplier("rope.scaling.attn_factor")};
  if (keys.base <= 1) reader.refuse_key(base_key, join_text(": expected more than 1, got ", keys.base));

  const gguf::File& file = reader.file();
  const std::string key = reader.key("rope.scaling.type");
  const std::string_view scaling = file.text(key).value_or("linear");
  if (scaling == "none" || style.of_windows) return keys;
  if (scaling != "linear" && scaling != "yarn") {
    fail(Status::unsupported, file.label(), ": key ", in_quotes(key), ": expected none, linear or yarn, got ",
         in_quotes(scaling));
  }
  keys.factor = reader.multiplier("rope.scaling.factor", reader.multiplier("rope.scale_linear"));
  if (scaling == "linear") return keys;
  const int original = reader.integer("rope.scaling.original_context_length", 0, INT_MAX, 0);
  keys.yarn = {original != 0 ? original : reader.integer("context_length", 1, INT_MAX),
               reader.multiplier("rope.scaling.yarn_beta_fast", 32),
               reader.multiplier("rope.scaling.yarn_beta_slow"),
               reader.boolean("rope.scaling.yarn_truncate", style.whole_ramp)};
  if (style.magnifies) keys.magnitude *= 1 + 0.1 * std::log(std::max(keys.factor, 1.0));
  return keys;
}

Rope rope(Layer& whole, RopeStyle style) {
  weights::Reader& reader = whole.reader;
  const gguf::File& file = reader.file();
  const int size = style.head_size != 0 ? style.head_size : head_size(reader, style.of_windows);
  constexpr const char* windows_count = "rope.dimension_count_swa";
  const bool has_own_count = style.of_windows && reader.find(windows_count) != nullptr;
  const int pairs = reader.integer(has_own_count ? windows_count : "rope.dimension_count", 2, size,
                                   std::min(size, max_head_size)) /
                    2;
  const RopeKeys keys = read_rope_keys(reader, style);
  state::Rotation rotation{.magnitude = keys.magnitude};
  const Tensor stored =
      style.of_windows ? Tensor{} : reader.floats("rope_freqs.weight", {pairs}, weights::Need::optional);
  const reference::Matrix divisors = reference::load(file.has_data() ? stored : Tensor{});
  for (int pair = 0; pair < pairs; ++pair) {
    const double divisor = divisors.rows() != 0 ? divisors[0][pair].value : 1;
    if (!(divisor > 0))
      fail(Status::bad_file, file.label(), ": tensor 'rope_freqs.weight': expected positive values, got ",
           divisor);
    rotation.frequencies.push_back(std::pow(keys.base, -static_cast<double>(pair) / pairs) / divisor);
  }
  if (keys.yarn) {
    apply_yarn(rotation.frequencies, keys, *keys.yarn);
  } else {
    for (double& frequency : rotation.frequencies) frequency /= keys.factor;
  }
  return {whole.state.add(std::move(rotation)), style.interleaved};
}

}  // namespace gatefuse::blocks
