#include "backends/vulkan/vector_kernel.h"

#include <algorithm>
#include <bit>

#include "formats/formats.h"

namespace gatefuse::vulkan {
namespace {

constexpr uint32_t thread_rows = 2;
constexpr size_t middle_code_constant = 20;

// The constants of vector_dot.comp.
struct Shape {
  uint32_t piece_runs;
  uint32_t unit_tokens;
  bool has_third_plane;
  uint32_t width = 0;
  uint32_t teams = 0;

  uint32_t shared_bytes() const {
    const uint32_t input_bytes = piece_runs * 2 * (width + 1) * (has_third_plane ? 68 : 48);
    return unit_tokens * (input_bytes + (teams * thread_rows + 1) * (width + 8) * 4) + 1024;
  }
};

uint32_t code_offset(Type type) {
  return formats::visit(type, []<class Format>(Format) -> uint32_t {
    if constexpr (Format::quantized) return Format::largest_code < 128 ? 0 : 128;
    return 0;
  });
}

// The widest teams that fit, since each further step through a row waits for memory again.
Shape shape_for(const Capabilities& capabilities, const MatmulArguments& arguments, Type type,
                uint32_t choices, bool has_third_plane) {
  constexpr uint32_t least_teams = 4;  // for a quad of gate rows and one of up rows
  constexpr uint32_t least_width = 16;
  const bool is_dense = arguments.slots.ids.data == 0;
  Shape shape{.piece_runs = pair_distance(type) != 0 ? 2U : 1U,
              .unit_tokens = is_dense ? std::min(std::bit_ceil(arguments.slots.tokens), 4U) : 1,
              .has_third_plane = has_third_plane};
  const uint32_t pieces = std::max(arguments.first.columns / (run_values * shape.piece_runs) * choices, 1U);
  for (uint32_t widest = 128;; widest /= 2) {
    shape.width = round_up(divide_up(pieces, divide_up(pieces, widest)), least_width);
    shape.teams =
        std::max(std::bit_floor(std::min(capabilities.most_threads, 384U) / shape.width), least_teams);
    const auto fits = [&] { return shape.shared_bytes() <= capabilities.shared_bytes; };
    while (widest == least_width && !fits()) shape.unit_tokens /= 2;
    if (fits() && shape.width * shape.teams <= capabilities.most_threads) return shape;
  }
}

}  // namespace

uint32_t middle_code(Type type) {
  return formats::visit(type, []<class Format>(Format) -> uint32_t {
    if constexpr (Format::quantized)
      return Format::has_minimum ? (Format::largest_code + 1) / 2 : Format::zero;
    return 0;
  });
}

bool has_vector_kernel(const Launcher& launcher, Type weight) {
  return launcher.set != KernelSet::baseline && launcher.capabilities.has_dots &&
         launcher.capabilities.has_subgroup_arithmetic && is_quantized(weight);
}

void launch_vector(Launcher& launcher, MatmulArguments arguments, const Tensor& first, const Tensor& second,
                   bool plain, bool keeps_all_bits) {
  constexpr int64_t filling_groups = 256;
  constexpr int64_t most_turns = 8;
  const Slots& slots = arguments.slots;
  const bool combined = arguments.combination.weights.data != 0;
  const uint32_t choices = combined ? slots.top_k : 1;
  const Shape shape = shape_for(launcher.capabilities, arguments, first.type, choices, keeps_all_bits);
  const int64_t units = int64_t{divide_up(slots.tokens, shape.unit_tokens)} * slots.top_k / choices;
  Kernel kernel = make_kernel(
      "vector_dot", shape.width * shape.teams,
      {shape.width, shape.unit_tokens, code_offset(first.type), combined, units == 1, keeps_all_bits});
  kernel.constants[middle_code_constant] = middle_code(first.type);
  kernel.constants[pair_distance_constant] = pair_distance(first.type);
  set_format(kernel, first, second);
  kernel.constants[plain_constant] = plain;
  if (arguments.route.logits.data != 0) {
    kernel.subgroup = launcher.capabilities.matrix.subgroup;
    kernel.constants[plain_scores_constant] = has_plain_scores(arguments.route);
    kernel.constants[14] = divide_up(arguments.route.logits.columns, kernel.subgroup);
  }
  const uint32_t outputs = shape.teams * thread_rows / (second ? 2 : 1);
  const int64_t row_blocks = divide_up(arguments.result.columns, outputs);
  // Where there are workgroups to spare, several blocks of rows share the rounding of x.
  const bool keeps_x = arguments.first.columns * choices <= shape.width * shape.piece_runs * run_values;
  arguments.turns = keeps_x ? std::clamp<int64_t>(units * row_blocks / filling_groups, 1, most_turns) : 1;
  launcher.launch(kernel, arguments, units * divide_up<int64_t>(row_blocks, arguments.turns),
                  8.0 * outputs * arguments.turns * shape.unit_tokens * choices * arguments.first.columns);
}

bool launch_thin(Launcher& launcher, MatmulArguments arguments, const Tensor& weight) {
  constexpr int64_t most_rows = 1024;
  if (!launcher.capabilities.has_subgroup_arithmetic || weight.type != Type::f32 ||
      weight.rows() > most_rows || alignment_of(weight) != 16 || arguments.plain_input == 0 ||
      !is_plain({}, {arguments.result}))
    return false;
  const uint32_t tokens = arguments.slots.tokens;
  const bool is_large = tokens * weight.rows() > most_rows;
  const uint32_t group_tokens = is_large ? 4 : 1;
  const uint32_t group_rows = is_large && weight.rows() > 1 ? 4 : 1;
  arguments.row_blocks = divide_up(arguments.result.columns, group_rows);
  launcher.launch(make_kernel("thin", launcher.threads_for(256, 256), {group_rows, group_tokens}), arguments,
                  int64_t{divide_up(tokens, group_tokens)} * arguments.row_blocks,
                  value_work * (group_rows + group_tokens) * arguments.first.columns);
  return true;
}

}  // namespace gatefuse::vulkan
