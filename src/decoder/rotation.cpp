#include "decoder/rotation.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <numbers>

#include "backends/reference/matrix.h"
#include "base/text.h"

namespace gatefuse::decoder {
namespace {

// Pairs that turn often within the original context keep their pace, and slow ones are stretched.
void apply_yarn(Rotation& rotation, const model::LayerReader& reader, double base, double factor,
                bool whole_ramp) {
  const int trained = reader.integer("context_length", 1, INT_MAX);
  const int stated = reader.integer("rope.scaling.original_context_length", 0, INT_MAX, 0);
  const int original = stated != 0 ? stated : trained;
  const auto pairs = static_cast<double>(rotation.frequencies.size());
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(original / (times * 2 * std::numbers::pi)) / std::log(base);
  };
  double first = pair_that_turns(reader.multiplier("rope.scaling.yarn_beta_fast", 32));
  double last = pair_that_turns(reader.multiplier("rope.scaling.yarn_beta_slow"));
  first = std::max(whole_ramp ? std::floor(first) : first, 0.0);
  last = std::min(whole_ramp ? std::ceil(last) : last, 2 * pairs - 1);
  double pair = 0;
  for (double& frequency : rotation.frequencies) {
    const double stretched = std::clamp((pair++ - first) / std::max(last - first, 0.001), 0.0, 1.0);
    frequency *= 1 - stretched + stretched / factor;
  }
  rotation.magnitude *= 1 + 0.1 * std::log(std::max(factor, 1.0));
}

}  // namespace

int head_size(const model::LayerReader& reader) {
  const int heads = reader.integer("attention.head_count", 1, INT16_MAX);
  return reader.integer("attention.key_length", 1, max_head_size,
                        reader.integer("embedding_length", 1, INT_MAX) / heads);
}

Rotation read_rotation(const gguf::File& file, model::LayerReader& reader, std::string_view architecture,
                       RotationStyle style) {
  const int size = head_size(reader);
  const int pairs = reader.integer("rope.dimension_count", 2, size, std::min(size, max_head_size)) / 2;
  const double base = reader.multiplier("rope.freq_base", 10000);
  if (base <= 1) reader.refuse_key("rope.freq_base", join_text(": expected more than 1, got ", base));
  Rotation rotation{.magnitude = reader.multiplier("rope.scaling.attn_factor"),
                    .interleaved = style.interleaved};
  const Tensor stored = reader.floats("rope_freqs.weight", {pairs}, model::Need::optional);
  const reference::Matrix divisors = reference::load(file.has_data() ? stored : Tensor{});
  for (int pair = 0; pair < pairs; ++pair) {
    const double divisor = divisors.rows() != 0 ? divisors[0][pair].value : 1;
    if (!(divisor > 0))
      fail(Status::bad_file, file.label(), ": tensor 'rope_freqs.weight': expected positive values, got ",
           divisor);
    rotation.frequencies.push_back(std::pow(base, -static_cast<double>(pair) / pairs) / divisor);
  }

  const std::string key = join_text(architecture, ".rope.scaling.type");
  const std::string_view scaling = file.text(key).value_or("linear");
  const double factor = reader.multiplier("rope.scaling.factor", reader.multiplier("rope.scale_linear"));
  if (scaling == "yarn") {
    apply_yarn(rotation, reader, base, factor, style.whole_ramp);
  } else if (scaling == "linear") {
    for (double& frequency : rotation.frequencies) frequency /= factor;
  } else if (scaling != "none") {
    fail(Status::unsupported, file.label(), ": key ", in_quotes(key), ": expected none, linear or yarn, got ",
         in_quotes(scaling));
  }
  return rotation;
}

std::vector<float> rotation_table(const Rotation& rotation, int64_t positions) {
  const size_t pairs = rotation.frequencies.size();
  std::vector<float> table(positions * 2 * pairs);
  for (int64_t position = 0; position < positions; ++position) {
    for (size_t pair = 0; pair < pairs; ++pair) {
      const double angle = static_cast<double>(position) * rotation.frequencies[pair];
      table[position * 2 * pairs + pair] = static_cast<float>(rotation.magnitude * std::cos(angle));
      table[(position * 2 + 1) * pairs + pair] = static_cast<float>(rotation.magnitude * std::sin(angle));
    }
  }
  return table;
}

}  // namespace gatefuse::decoder
