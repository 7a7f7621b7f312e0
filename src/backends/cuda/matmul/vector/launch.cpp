#include "backends/cuda/matmul/vector/launch.h"

#include <algorithm>

namespace gatefuse::cuda {

namespace {

constexpr int strip_rows = 2 * warp_pairs;
constexpr int most_parcel_bytes = 28 * 1024;
constexpr int most_extra_bytes = 11 * 1024;  // that a block may take from the next launch

bool is_floats(const View& view) { return view.type == Type::f32 && view.vectors; }

int slots_of(const Banks& banks, const VectorCall& call) {
  return banks.first.rank == 3 ? call.slots.top_k : 1;
}

// All but the staging and the shares of the blocks.
VectorMatrix matrix_of(const VectorProduct& product, const VectorCall& call) {
  const Banks& banks = product.banks;
  const Epilogue epilogue = epilogue_of(banks, {});
  const bool has_floats = is_float(banks.first.type);
  return {.weights = weights_of(banks, warp_pairs, 1),
          .format = banks.first.type,
          .has_floats = has_floats,
          .is_routed = banks.first.rank == 3,
          .slots = slots_of(banks, call),
          .slot_panels = Divisor::of(divide_up(banks.rows(), has_floats ? 1 : warp_pairs)),
          .span_bytes = kernels_of(banks.first.type).span_bytes,
          .x = product.x,
          .biases = {epilogue.biases[0], epilogue.biases[1]},
          .scales = epilogue.scales,
          .out = view_of(product.out)};
}

// Shares the panels out, and returns the most strips that a block has sums for.
int share_out(VectorArguments& arguments, int blocks) {
  int strips = 0;
  for (VectorMatrix& matrix : std::span(arguments.matrices, arguments.matrix_count)) {
    const int panels = static_cast<int>(matrix.slot_panels.divisor) * (arguments.combines ? 1 : matrix.slots);
    matrix.block_panels = panels / blocks;
    matrix.larger_blocks = panels % blocks;
    const int own = divide_up(divide_up(panels, blocks), matrix.has_floats ? strip_rows
                                                         : arguments.gated ? 1
                                                                           : 2);
    strips = arguments.combines ? own : strips + own;
  }
  return strips;
}

// Cuts the rows into equal parcels of at most that size, and returns the largest.
int cut_parcels(VectorArguments& arguments, int most_bytes) {
  int largest = 0;
  for (VectorMatrix& matrix : std::span(arguments.matrices, arguments.matrix_count)) {
    if (matrix.has_floats) continue;
    const int spans = matrix.weights.spans;
    matrix.parcel_spans =
        divide_up(spans, divide_up(spans, std::max(most_bytes / (strip_rows * matrix.span_bytes), 1)));
    matrix.row_parcels = divide_up(spans, matrix.parcel_spans);
    matrix.staging = staging_of(matrix.weights, kernels_of(matrix.format), matrix.parcel_spans);
    largest = std::max(largest, 2 * matrix.staging.panel_bytes);
  }
  return largest;
}

// Of a block that has the most.
int count_parcels(const VectorArguments& arguments) {
  int parcels = 0;
  for (const VectorMatrix& matrix : std::span(arguments.matrices, arguments.matrix_count)) {
    const int strips =
        divide_up(matrix.block_panels + (matrix.larger_blocks != 0 ? 1 : 0), arguments.gated ? 1 : 2);
    parcels += strips * (arguments.combines ? matrix.slots : 1) * matrix.row_parcels;
  }
  return parcels;
}

// Each warp of a team looks at all of its parcels, which takes a third as long as multiplying a span.
int choose_teams(const VectorArguments& arguments) {
  const int parcels = count_parcels(arguments);
  if (parcels > arguments.stages) return 1;
  const int spans = std::ranges::max(arguments.matrices, {}, &VectorMatrix::parcel_spans).parcel_spans;
  return std::ranges::min({1, 2, 3, 4, 6, 12}, {}, [&](int teams) {
    const int own = divide_up(parcels, teams);
    return own + 3 * divide_up(own * spans, VectorBlock::multipliers / teams);
  });
}

// The next kernel's ring is all that keeps the memory busy between the two, so it should not fill long
// before. What follows the projections of a layer's input has less to load, and can start later still.
int choose_lead(const VectorArguments& arguments, HeldBytes before, int parcel_bytes) {
  if (!arguments.early || arguments.slots.ids.columns != 0 || arguments.teams != 1) return 0;
  const bool projects_input = !before && arguments.combination.residual.columns == 0;
  const int lead = (projects_input ? 100 : 200) * 1024 / parcel_bytes;
  return lead < count_parcels(arguments) ? lead : 0;
}

}  // namespace

// Two blocks of one launch on a multiprocessor would take twice as long. Beside a block of this kernel there
// is room for only one. After other kernels, a block asks for over half.
int leading_vector_bytes(const Gpu& gpu) { return gpu.multiprocessor_bytes() / 2 + 1024; }

bool suits_vector(const Gpu& gpu, std::span<const VectorProduct> products, const VectorCall& call) {
  if (!gpu.warpgroups || gpu.preference != Preference::none) return false;
  int64_t input_spans = 0;
  bool has_codes = false;
  for (const auto& [banks, x, out] : products) {
    const int64_t slots = slots_of(banks, call);
    if (banks.experts() == 0 || banks.rows() == 0 || slots * banks.rows() > INT32_MAX / 4 || !is_floats(x) ||
        (banks.up && banks.up.type != banks.first.type))
      return false;
    if (!is_quantized(banks.first.type)) {
      if (!is_float(banks.first.type) || banks.first_scale || banks.up || call.combines ||
          banks.rows() > 2 * gpu.multiprocessors || !view_of(banks.first).vectors)
        return false;
    } else {
      if (!weights_of(banks, warp_pairs, 1).whole_pieces) return false;
      has_codes = true;
    }
    const int64_t spans = divide_up(banks.first.columns(), span_values);
    input_spans = call.combines ? input_spans + slots * spans : spans;
  }
  return has_codes && input_spans <= VectorBlock::most_input_spans &&
         (call.norm_weight.columns == 0 || is_floats(call.norm_weight));
}

int launch_vector_matmul(Launcher& launcher, std::span<const VectorProduct> products, const VectorCall& call,
                         HeldBytes before) {
  VectorArguments arguments{call};
  const Gpu& gpu = launcher.gpu();
  arguments.gated = static_cast<bool>(products.front().banks.up);
  arguments.activation = products.front().banks.activation;
  for (const VectorProduct& product : products) {
    VectorMatrix& matrix = arguments.matrices[arguments.matrix_count++] = matrix_of(product, arguments);
    arguments.has_floats |= matrix.has_floats;
    matrix.first_input_span = arguments.combines ? arguments.input_spans : 0;
    arguments.input_spans =
        matrix.first_input_span + matrix.weights.spans * (arguments.combines ? matrix.slots : 1);
  }
  int blocks = gpu.multiprocessors;
  while (share_out(arguments, blocks) > VectorBlock::most_strips) blocks += gpu.multiprocessors;
  arguments.strips = round_up(share_out(arguments, blocks), 2);

  const bool is_one_wave = blocks == gpu.multiprocessors;
  int held = is_one_wave && !before
                 ? leading_vector_bytes(gpu)
                 : gpu.multiprocessor_bytes() - std::max(before.value_or(0), leading_vector_bytes(gpu));
  const auto fixed_bytes = static_cast<int>(
      Gpu::reserved_bytes + sizeof(VectorMemory) + arguments.input_spans * sizeof(StagedSpan) +
      arguments.strips * (VectorBlock::strip_sums * sizeof(float) + strip_rows * sizeof(VectorOutput)));
  // In several waves, two blocks on a multiprocessor hide each other's waits, and so need fewer stages.
  const int least_stages = is_one_wave ? 3 : 2;
  const int parcel_bytes =
      cut_parcels(arguments, std::min(most_parcel_bytes, (held - fixed_bytes) / least_stages - 1024));
  arguments.stage_bytes = round_up(parcel_bytes + static_cast<int>(sizeof(Parcel)), alignof(Parcel));
  // Routed weights start late, and a parcel that had to wait for its stage would hold everything up.
  if (const int64_t all = fixed_bytes + int64_t{count_parcels(arguments)} * arguments.stage_bytes;
      products.back().banks.first.rank == 3 && !before && all <= held + most_extra_bytes)
    held = std::max(held, round_up(static_cast<int>(all), 1024));
  arguments.stages = std::min((held - fixed_bytes) / arguments.stage_bytes, VectorBlock::most_stages);
  arguments.teams = choose_teams(arguments);
  if (is_one_wave) arguments.lead_parcels = choose_lead(arguments, before, parcel_bytes);
  arguments.team_warps = VectorBlock::multipliers / arguments.teams;
  launcher.launch(vector_kernel(),
                  {blocks_of(blocks), VectorBlock::threads, static_cast<size_t>(held - Gpu::reserved_bytes)},
                  arguments);
  return held;
}

}  // namespace gatefuse::cuda
