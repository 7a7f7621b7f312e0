#include "conformance/cases/setting.h"

#include <algorithm>
#include <numeric>

#include "synthetic/weights.h"

namespace gatefuse::conformance {
namespace {

std::string name_of(const char* operation, Uses uses, const Setting& setting) {
  constexpr std::array activations{"", ",situ", ",swiglu_clamped", ",geglu", ",glu", ",bilinear"};
  const bool gated = uses >= Uses::gate_up;
  std::string name = join_text(operation, "/", setting.label, "/", setting.format);
  if (gated && setting.up_format != setting.format) name += join_text("+", setting.up_format);
  if (uses == Uses::experts) name += join_text(":", fitting_format(setting.down_format, setting.rows));
  name += join_text(setting.arithmetic.precision == Precision::fast ? "/fast/" : "/exact/", setting.input,
                    "-", setting.output, "/T", setting.tokens, ",N", setting.rows, ",K", setting.columns);
  if (uses != Uses::matrix) name += join_text(",E", setting.experts, ",k", setting.top_k);
  if (uses != Uses::matrix && setting.id_type != Type::i32) name += join_text(",", setting.id_type);
  if (setting.arithmetic.batch_invariant) name += ",invariant";
  if (setting.bias) name += join_text(",bias-", setting.side);
  if (setting.scaled) name += ",scaled";
  if (gated) name += activations.at(static_cast<size_t>(setting.activation.kind));
  if (gated && setting.merged && setting.up_format == setting.format) name += ",merged";
  if (uses != Uses::matrix && uses != Uses::experts && setting.per_slot) name += ",per-slot";
  if (uses == Uses::experts && setting.in_place && setting.input == setting.output) name += ",in-place";
  return name;
}

// Only one array of a case is spread over gigabytes.
Layout nearby(Layout layout) { return layout == Layout::distant ? Layout::dense : layout; }

// A run of blocks in each row becomes zeros of either sign, under a scale that says nothing about the row.
// The block after it keeps one value, which must still count.
void add_zero_blocks(const HostTensor& weights, synthetic::Random& random) {
  constexpr std::array<uint8_t, 8> exponents{0, 127, 140, 150, 170, 220, 250, 255};
  const int block_bytes = type_info(Type::mxfp4).block_bytes;
  const int64_t blocks = weights.view().row_bytes() / block_bytes;
  for (int64_t row = 0; row < weights.view().rows(); ++row) {
    auto* bytes = reinterpret_cast<uint8_t*>(weights.view().row(row));
    const uint8_t exponent = exponents.at(random.below(exponents.size()));
    const int64_t first = random.below(blocks);
    const int64_t last = std::min(first + (row % 2 == 0 ? 1 : random.below(17)), blocks - 1);
    for (int64_t block = first; block <= last; ++block) {
      uint8_t* start = bytes + block * block_bytes;
      for (int i = 1; i < block_bytes; ++i) start[i] &= 0x88;
      start[0] = block < last ? exponent : start[0] + 3;
    }
    bytes[last * block_bytes + 1 + random.below(block_bytes - 1)] |= random.below(2) == 0 ? 0x07 : 0x70;
  }
}

HostTensor make_weights(Problem& problem, const Setting& setting, Type format,
                        std::initializer_list<int64_t> shape, float deviation) {
  const auto columns = static_cast<float>(*std::prev(shape.end()));
  HostTensor weights =
      synthetic::weights(format, shape, problem.random, deviation != 0 ? deviation : 1 / std::sqrt(columns));
  if (setting.zero_blocks && format == Type::mxfp4) add_zero_blocks(weights, problem.random);
  return weights;
}

int64_t draw_id(synthetic::Random& random, const Setting& setting) {
  const int64_t experts = setting.experts;
  // The last two are valid in their low 32 bits.
  const std::array<int64_t, 7> invalid{-1, -1, experts, INT32_MAX, INT32_MIN, int64_t{1} << 32, INT64_MIN};
  switch (setting.ids) {
    case Ids::skewed:
      return static_cast<int64_t>(std::pow(random.uniform(), 4) * static_cast<double>(experts));
    case Ids::last:
      return experts - 1;
    case Ids::repeated:
      return 0;
    case Ids::none:
      return -1;
    case Ids::outside:
      if (random.below(2) == 0) return invalid.at(random.below(setting.id_type == Type::i64 ? 7 : 5));
      [[fallthrough]];
    default:
      return random.below(experts);
  }
}

std::vector<int64_t> draw_ids(synthetic::Random& random, const Setting& setting) {
  std::vector<int64_t> ids;
  if (setting.ids == Ids::staircase) {
    for (size_t expert = 0; expert < staircase_steps.size(); ++expert) {
      ids.insert(ids.end(), staircase_steps[expert], static_cast<int64_t>(expert));
    }
    ids.resize(setting.tokens * setting.top_k, -1);
    for (int64_t i = std::ssize(ids) - 1; i > 0; --i) std::swap(ids[i], ids[random.below(i + 1)]);
  }
  while (std::ssize(ids) < setting.tokens * setting.top_k) {
    const int64_t id = draw_id(random, setting);
    const auto token_start = ids.end() - std::ssize(ids) % setting.top_k;
    if (setting.ids != Ids::uniform || std::find(token_start, ids.end(), id) == ids.end()) ids.push_back(id);
  }
  return ids;
}

}  // namespace

void add_named_case(Cases& cases, const std::string& name, const Setting& setting, Builder build) {
  constexpr std::array layouts{"", ",padded", ",shifted", ",odd", ",reversed", ",distant"};
  const auto build_setting = [setting, build = std::move(build)](Problem& problem) {
    problem.layout = nearby(setting.layout);
    build(problem, setting);
  };
  cases.push_back({name + layouts.at(static_cast<size_t>(setting.layout)), build_setting, setting.property,
                   setting.small, setting.layout == Layout::distant});
}

void add_case(Cases& cases, const char* operation, Uses uses, const Setting& setting, Builder build,
              const std::string& suffix) {
  add_named_case(cases, name_of(operation, uses, setting) + suffix, setting, std::move(build));
}

void add_cases(Cases& cases, const char* operation, Uses uses,
               std::initializer_list<std::vector<Setting>> lists, void (*build)(Problem&, const Setting&)) {
  for (const std::vector<Setting>& list : lists) {
    for (const Setting& setting : list) add_case(cases, operation, uses, setting, build);
  }
}

Type fitting_format(Type format, int64_t columns) {
  if (columns % type_info(format).block_values == 0) return format;
  return columns % 32 == 0 ? Type::q5_0 : Type::f16;
}

void add_activations(Problem& problem, Tensor& x, const Setting& setting, bool per_slot) {
  const HostTensor values = per_slot
                                ? HostTensor(setting.input, {setting.tokens, setting.top_k, setting.columns})
                                : HostTensor(setting.input, {setting.tokens, setting.columns});
  constexpr std::array sizes{1e-3F, 1e3F, 0.0F, 1.0F, 30.0F};
  for (int64_t token = 0; token < setting.tokens; ++token) {
    synthetic::fill_gaussian(values.view().select(0, token), problem.random,
                             setting.input_deviation * (setting.uneven_tokens ? turn(sizes, token) : 1));
  }
  problem.input(x, values);
}

void add_weights(Problem& problem, Tensor& weight, const Setting& setting, Type format,
                 std::initializer_list<int64_t> shape, float deviation) {
  problem.layout = setting.layout;
  problem.constant(weight, make_weights(problem, setting, format, shape, deviation));
  problem.layout = nearby(setting.layout);
}

void add_bias(Problem& problem, Tensor& bias, const Setting& setting, std::initializer_list<int64_t> shape) {
  if (!setting.bias) return;
  problem.constant(bias, synthetic::gaussian(setting.side, shape, problem.random, 0.5F, setting.bias_mean));
}

void add_scales(Problem& problem, Tensor& scales, const Setting& setting, int64_t matrices) {
  if (setting.scaled)
    problem.constant(scales, synthetic::gaussian(Type::f32, {matrices}, problem.random, 0.1F, 0.6F));
}

HostTensor make_ids(Problem& problem, const Setting& setting) {
  const std::vector<int64_t> values = draw_ids(problem.random, setting);
  HostTensor tensor(setting.id_type, {setting.tokens, setting.top_k});
  if (setting.id_type == Type::i64) {
    std::copy(values.begin(), values.end(), tensor.data<int64_t>());
  } else {
    std::copy(values.begin(), values.end(), tensor.data<int32_t>());
  }
  return tensor;
}

void add_gate_up(Problem& problem, GateUp& gate_up, const Setting& setting) {
  const int64_t experts = setting.experts;
  const int64_t rows = setting.rows;
  if (setting.merged && setting.up_format == setting.format) {
    // Files hold the gate first, but the halves may come in either order.
    const bool gate_first = problem.random.below(4) != 0;
    problem.layout = setting.layout;
    problem.halves(gate_first ? gate_up.gate : gate_up.up, gate_first ? gate_up.up : gate_up.gate,
                   make_weights(problem, setting, setting.format, {experts, 2 * rows, setting.columns},
                                setting.weight_deviation),
                   1);
    problem.layout = nearby(setting.layout);
  } else {
    const auto shape = {experts, rows, setting.columns};
    problem.constant(gate_up.gate,
                     make_weights(problem, setting, setting.format, shape, setting.weight_deviation));
    problem.constant(gate_up.up,
                     make_weights(problem, setting, setting.up_format, shape, setting.weight_deviation));
  }
  add_bias(problem, gate_up.gate_bias, setting, {experts, rows});
  add_bias(problem, gate_up.up_bias, setting, {experts, rows});
  add_scales(problem, gate_up.gate_scale, setting, experts);
  add_scales(problem, gate_up.up_scale, setting, experts);
  gate_up.activation = setting.activation;
}

void add_experts(Problem& problem, Experts& experts, const Setting& setting) {
  add_gate_up(problem, experts.gate_up, setting);
  Setting down = setting;
  if (setting.merged) down.layout = nearby(setting.layout);
  add_weights(problem, experts.down, down, fitting_format(setting.down_format, setting.rows),
              {setting.experts, setting.columns, setting.rows}, setting.down_deviation);
  add_bias(problem, experts.down_bias, setting, {setting.experts, setting.columns});
  add_scales(problem, experts.down_scale, setting, setting.experts);
}

void add_hidden_output(Problem& problem, Tensor& out, const Tensor& x, const Setting& setting) {
  if (setting.in_place && setting.input == setting.output) {
    problem.in_place(out, x);
  } else {
    problem.output(out, setting.output, {setting.tokens, setting.columns});
  }
}

}  // namespace gatefuse::conformance
