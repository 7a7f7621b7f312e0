#include "backends/cuda/matmul/narrow/launch.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "backends/cuda/matmul/hopper/boxes.h"
#include "backends/cuda/matmul/narrow/arguments.h"

namespace gatefuse::cuda {

namespace {

constexpr int fewest_tokens = 9;
// Beyond this the tile kernel is as fast, and needs no room for sums.
constexpr int64_t most_rows_a_multiprocessor = 512;
// Of weights, to one multiprocessor. More would hold up the launches before this one.
constexpr int bytes_under_way = 36 * 1024;
constexpr int spare_bytes = 8 * Gpu::reserved_bytes;  // of shared memory, for the blocks of those launches
constexpr int fewest_activation_stages = 2;

int spans_of(int64_t columns) { return static_cast<int>(divide_up(columns, span_values)); }

// The launches of one call, which hand the activations on.
class NarrowChain {
 public:
  NarrowChain(Launcher& launcher, const NarrowCall& call)
      : launcher_(launcher),
        tokens_(std::min(call.tokens, most_narrow_tokens)),
        width_(std::max(16, static_cast<int>(std::bit_ceil(static_cast<unsigned>(tokens_))))),
        x_(take_spans(call.input.x.columns)),
        eps_(call.input.eps) {
    auto* squares = launcher.arena().take<float>(int64_t{tokens_} * spans_of(call.input.x.columns));
    if (call.input.norm_weight.columns != 0) squares_ = squares;
    launch_round_spans(launcher, {call.input, x_, squares, tokens_, call.early});
  }

  void project(std::span<const NarrowProduct> products, const Combination& combination) {
    std::vector<Tensor> matrices;
    matrices.reserve(products.size());
    for (const NarrowProduct& product : products) matrices.push_back(product.banks.side(0));
    const std::vector<NarrowShare> shares = multiply(matrices);
    FinishPanelsArguments finish = finish_of(matrices.front());
    finish.residual = combination.residual;
    finish.scale = combination.scale;
    int result_spans = 0;
    for (size_t i = 0; i < products.size(); ++i) {
      finish.products[i] = {
          static_cast<uint32_t>(result_spans), {shares[i]}, epilogue_of(products[i].banks, products[i].out)};
      result_spans += spans_of(products[i].banks.rows());
    }
    launch_finish_panels(launcher_, finish, result_spans);
  }

  // Its results are the next product's input.
  void gate(const Banks& banks) {
    const std::vector<NarrowShare> shares = multiply(std::array{banks.side(0), banks.side(1)});
    FinishPanelsArguments finish = finish_of(banks.first);
    finish.products[0] = {0, {shares[0], shares[1]}, epilogue_of(banks, {})};
    finish.products[0].epilogue.out.columns = banks.rows();
    finish.next = x_ = take_spans(banks.rows());
    squares_ = nullptr;
    launch_finish_panels(launcher_, finish, spans_of(banks.rows()));
  }

 private:
  RoundedSpans take_spans(int64_t columns) {
    return {launcher_.arena().take<char>(int64_t{spans_of(columns)} * RoundedSpans::span_bytes(width_)),
            width_};
  }

  FinishPanelsArguments finish_of(const Tensor& matrix) const {
    return {
        .squares = squares_, .eps = eps_, .tokens = tokens_, .columns = static_cast<int>(matrix.columns())};
  }

  // Each further block goes to the matrix whose blocks have the most to read.
  std::vector<NarrowShare> share_out(std::span<const Tensor> matrices) {
    const int most_blocks = std::max(launcher_.gpu().multiprocessors, NarrowTile::most_matrices);
    const int spans = spans_of(matrices.front().columns());
    std::vector<NarrowShare> shares;
    std::vector<int> span_bytes;
    int64_t most_rows = int64_t{most_blocks} * NarrowTile::panel_rows;
    for (const Tensor& matrix : matrices) {
      shares.push_back(
          {0, 1, static_cast<uint32_t>(divide_up(matrix.shape[1], NarrowTile::panel_rows) * spans)});
      span_bytes.push_back(kernels_of(matrix.type).span_bytes);
      most_rows += matrix.shape[1] + NarrowTile::panel_rows;
    }
    auto* sums = launcher_.arena().take<float>(most_rows * tokens_);

    const auto bytes_to_read = [&](const NarrowShare& share) {
      return share.blocks < share.units
                 ? int64_t{divide_up(share.units, share.blocks)} * span_bytes[&share - shares.data()]
                 : 0;
    };
    for (auto blocks = std::ssize(shares); blocks < most_blocks; ++blocks) {
      NarrowShare& slowest = *std::ranges::max_element(shares, {}, bytes_to_read);
      if (slowest.blocks < slowest.units) ++slowest.blocks;
    }
    uint32_t blocks = 0;
    for (NarrowShare& share : shares) {
      share.first_block = blocks;
      share.sums = sums;
      blocks += share.blocks;
      sums += int64_t{share.blocks + share.units / spans - 1} * tokens_ * NarrowTile::panel_rows;
    }
    return shares;
  }

  // The weights get what two stages of activations leave, and the activations what the weights then leave.
  NarrowArguments::Matrix plan_matrix(const Tensor& matrix, const NarrowShare& share) const {
    const MatmulKernels format = kernels_of(matrix.type);
    const int room = static_cast<int>(launcher_.gpu().shared_bytes) - NarrowTile::fixed_bytes - spare_bytes;
    const int stage_bytes = RoundedSpans::stage_bytes(width_);
    const int level_bytes = NarrowTile::panel_rows * format.pitch;
    const int levels = std::min((room - fewest_activation_stages * stage_bytes) / level_bytes,
                                NarrowTile::most_weight_stages / NarrowTile::groups);
    Boxes boxes = boxes_of(matrix, 1);
    // A share that the ring holds whole has time until those launches end.
    const bool fits = divide_up(share.units, share.blocks) <= static_cast<uint32_t>(levels);
    const int pace = fits ? bytes_under_way / 2 : bytes_under_way;
    boxes.stages_under_way =
        std::min(levels * NarrowTile::groups, divide_up(pace, HopperTile::group_rows * format.pitch));
    return {share,
            boxes,
            matrix.type,
            format.pitch,
            format.span_bytes,
            levels,
            std::min(NarrowTile::most_stages, (room - levels * level_bytes) / stage_bytes)};
  }

  std::vector<NarrowShare> multiply(std::span<const Tensor> matrices) {
    std::vector<NarrowShare> shares = share_out(matrices);
    const int64_t columns = matrices.front().columns();
    NarrowArguments arguments{
        .plain = {
            .x = x_, .tokens = tokens_, .columns = static_cast<int>(columns), .spans = spans_of(columns)}};
    int ring_bytes = 0;
    for (size_t i = 0; i < matrices.size(); ++i) {
      const auto& matrix = arguments.plain.matrices[i] = plan_matrix(matrices[i], shares[i]);
      if (launcher_.launches()) arguments.maps[i] = map_of(matrices[i], matrix.boxes);
      ring_bytes = std::max(ring_bytes, matrix.activation_stages * RoundedSpans::stage_bytes(width_) +
                                            matrix.weight_stages * NarrowTile::panel_rows * matrix.pitch);
    }
    launcher_.launch(narrow_kernel(width_),
                     {blocks_of(shares.back().first_block + shares.back().blocks), NarrowTile::threads,
                      static_cast<size_t>(NarrowTile::fixed_bytes + ring_bytes)},
                     arguments);
    return shares;
  }

  Launcher& launcher_;
  int tokens_;
  int width_;
  RoundedSpans x_;
  const float* squares_ = nullptr;
  float eps_;
};

}  // namespace

bool suits_narrow(const Launcher& launcher, const Arithmetic& arithmetic, int64_t tokens,
                  const Tensor& matrix) {
  const Gpu& gpu = launcher.gpu();
  const int64_t units = divide_up(matrix.shape[0], NarrowTile::panel_rows) * spans_of(matrix.columns());
  if (!gpu.warpgroups || gpu.preference != Preference::none || arithmetic.batch_invariant ||
      tokens < fewest_tokens || !has_narrow_kernel(matrix.type) || units == 0 ||
      units >= INT32_MAX / gpu.multiprocessors ||
      matrix.shape[0] > most_rows_a_multiprocessor * gpu.multiprocessors)
    return false;
  return !launcher.launches() || (tokens <= most_narrow_tokens && has_boxes(matrix.repeat(0, 1)));
}

bool is_too_light_for_narrow(int64_t tokens, const Tensor& matrix) {
  constexpr int64_t most_tokens = 32;
  constexpr int64_t longest_row = 4096;  // that the stream kernel takes whole
  constexpr int64_t most_bytes = int64_t{4} << 20;
  return tokens <= most_tokens && matrix.columns() <= longest_row &&
         matrix.shape[0] * matrix.row_bytes() <= most_bytes;
}

void queue_narrow_projections(Launcher& launcher, const NarrowCall& call,
                              std::span<const NarrowProduct> products) {
  NarrowChain(launcher, call).project(products, call.combination);
}

void queue_narrow_layer(Launcher& launcher, const NarrowCall& call, const Banks& gate_up,
                        const NarrowProduct& down) {
  NarrowChain chain(launcher, call);
  chain.gate(gate_up);
  launcher.begin_stage("down");
  chain.project({&down, 1}, call.combination);
}

}  // namespace gatefuse::cuda
