#include "backends/vulkan/tiles.h"

#include <algorithm>
#include <bit>

#include "formats/formats.h"

namespace gatefuse::vulkan {
namespace {

uint32_t step_runs_for(uint32_t tokens) { return tokens <= 32 ? 4 : 2; }

Tile matrix_tile(const MatrixShape& shape, uint32_t tokens) {
  const uint32_t threads = 256;
  const uint32_t rows = threads / step_runs_for(tokens);
  const uint32_t subgroups = threads / shape.subgroup;
  const uint32_t row_subgroups = std::min(subgroups / (tokens >= 32 ? 2 : 1), rows / shape.n);
  const uint32_t token_subgroups = std::min(subgroups / row_subgroups, tokens / shape.m);
  Kernel kernel = make_kernel("tile_matrix", threads,
                              {tokens, shape.m, shape.n, shape.k, row_subgroups, token_subgroups});
  kernel.constants[14] = step_runs_for(tokens);
  kernel.subgroup = shape.subgroup;
  return {kernel, rows, matrix_speed};
}

// Of that kernel, or a little more. The others that it can share a sort with need less.
uint32_t matrix_shared_bytes(uint32_t tokens) {
  return (256 / step_runs_for(tokens) + tokens) * (step_runs_for(tokens) * 4 + 1) * 16 + 3072;
}

// Registers set the shape. Four strips share the tokens' loads best, but leave room only for 64 tokens, and
// only for a format of whose runs a thread holds few bytes.
Tile direct_tile(const Capabilities& capabilities, Type weight, uint32_t tokens) {
  const MatrixShape& shape = capabilities.direct;
  const uint32_t row_lanes = shape.subgroup / shape.n;
  const bool is_compact = pair_distance(weight) == 1 || type_info(weight).block_values == run_values;
  const uint32_t own_tokens = is_compact ? std::min(tokens, 64U) : tokens;
  const uint32_t threads = own_tokens > 64 && !capabilities.software ? 256 : 128;
  const uint32_t strips = capabilities.software ? 1 : is_compact && own_tokens == 64 ? 4 : 2;
  Kernel kernel =
      make_kernel("direct_matrix", threads, {own_tokens, shape.m, shape.n, shape.k, strips, row_lanes});
  kernel.constants[14] = own_tokens > 64 ? 4 : 8;  // stage_words
  kernel.constants[20] = own_tokens > 32 ? 4 : 8;  // fetch_lead
  kernel.constants[pair_distance_constant] = pair_distance(weight);
  kernel.subgroup = shape.subgroup;
  return {kernel, threads / row_lanes * strips, matrix_speed, tokens / own_tokens};
}

}  // namespace

// Floats would be read in too many small pieces.
bool is_direct(const Launcher& launcher, Type weight) {
  return launcher.capabilities.direct.m != 0 && launcher.capabilities.keeps_subnormals &&
         is_quantized(weight);
}

uint32_t matrix_form(const Launcher& launcher, Type weight) {
  const MatrixShape& direct = launcher.capabilities.direct;
  if (!is_direct(launcher, weight) || direct.subgroup == direct.n) return form_halves;
  return pair_distance(weight) == 2 ? form_crossed_halves : form_dealt_halves;
}

uint32_t tile_tokens_for(const Launcher& launcher, int64_t slots, int64_t experts) {
  const bool matrices = has_matrix_matmuls(launcher.set);
  // Loads scatter around their mean, and a second tile costs more than a wider one.
  const int64_t load = experts == 1 ? slots : divide_up(slots * 150, experts * 100);
  uint32_t tokens = std::bit_ceil(
      static_cast<uint32_t>(std::clamp<int64_t>(load, fewest_tile_tokens, matrices ? 128 : 32)));
  while (matrices && matrix_shared_bytes(tokens) > launcher.capabilities.shared_bytes) tokens /= 2;
  return tokens;
}

Tile tile_of(const Launcher& launcher, uint32_t form, Type weight, uint32_t tokens) {
  if (form == form_floats) return {make_kernel("tile_float", 64, {tokens}), 64, 1};
  if (form == form_bytes) return {make_kernel("tile_dot", 128, {tokens}), 64, 2};
  return is_direct(launcher, weight) ? direct_tile(launcher.capabilities, weight, tokens)
                                     : matrix_tile(launcher.capabilities.matrix, tokens);
}

void set_tile_end(Kernel& kernel, MatmulArguments arguments) {
  const bool has_half_results = static_cast<Type>(arguments.result.type) == Type::f16;
  if (has_half_results) arguments.result.type = static_cast<uint32_t>(Type::f32);
  kernel.constants[plain_constant] = has_plain_end(arguments);
  kernel.constants[21] = has_half_results && has_plain_end(arguments);
}

}  // namespace gatefuse::vulkan
