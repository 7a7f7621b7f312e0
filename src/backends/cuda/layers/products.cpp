#include "backends/cuda/layers/products.h"

#include <algorithm>

namespace gatefuse::cuda::layers {

namespace {

constexpr int most_scratch_bytes = 96 * 1024;
constexpr int64_t most_float_rows = 512;  // each is a strip

bool is_floats(const Matrix& matrix) { return is_float(static_cast<Type>(matrix.format)); }

bool suits(const Banks& banks, const Weights& weights, bool combines) {
  const Type type = banks.first.type;
  const Side& side = weights.sides[0];
  const bool has_form = is_float(type) ? banks.rows() <= most_float_rows && !banks.up && !combines
                                       : is_quantized(type) && (!banks.up || banks.up.type == type);
  return has_form && weights.whole_pieces && weights.columns % formats::group_values == 0 &&
         side.stride == weights.sides[1].stride && side.stride >= 0 && side.stride <= INT32_MAX &&
         banks.experts() * banks.rows() <= INT32_MAX / 2 && is_plain(banks.first_bias) &&
         is_plain(banks.up_bias);
}

// Lays out that many spans of one slot's strip in shared memory.
void lay_out(Matrix& matrix, int spans) {
  const int bytes = spans * matrix.span_bytes;
  matrix.parcel_spans = spans;
  if (is_floats(matrix)) {
    matrix.slot_bytes = bytes;
    return;
  }
  const Weights weights{.sides = {{.stride = matrix.row_stride}, {.stride = matrix.row_stride}},
                        .row_bytes = matrix.row_bytes,
                        .spans = matrix.spans.divisor,
                        .whole_pieces = true};
  const Staging staging = staging_of(weights, kernels_of(static_cast<Type>(matrix.format)), spans);
  const int drift = matrix.row_stride % 16;
  matrix.packed = staging.packed;
  // Rows that drift against the multiples of 16 need room on both sides.
  matrix.pitch = staging.packed || drift == 0 ? staging.pitch : staging.pitch + 16 + drift;
  matrix.side_bytes = panel_bytes_of(matrix.pitch, bytes);
  matrix.slot_bytes = 2 * matrix.side_bytes;
}

Matrix matrix_of(const Banks& banks, const Weights& weights, const ProductShape& shape) {
  const MatmulKernels kernels = kernels_of(banks.first.type);
  const bool gated = static_cast<bool>(banks.up);
  const bool is_routed = banks.first.rank == 3;
  const int slots = is_routed ? shape.top_k : 1;
  return {.sides = {weights.sides[0].data, weights.sides[1].data},
          .expert_strides = {weights.sides[0].expert_stride, weights.sides[1].expert_stride},
          .biases = {floats_of(banks.first_bias), floats_of(gated ? banks.up_bias : banks.first_bias)},
          .scales = {floats_of(banks.first_scale), floats_of(gated ? banks.up_scale : banks.first_scale)},
          .row_stride = static_cast<int>(weights.sides[0].stride),
          .row_bytes = static_cast<int>(weights.row_bytes),
          .rows = banks.rows(),
          .columns = weights.columns,
          .slots = slots,
          .strip_slots = shape.combines ? slots : 1,
          .spans = SmallDivisor::of(weights.spans),
          .span_bytes = kernels.span_bytes,
          .format = static_cast<uint8_t>(banks.first.type),
          .is_routed = is_routed};
}

// A strip takes as long to multiply whatever its rows. So the strips are as few as they can be for the block
// that has the most, and then as small, which evens the bytes out.
void share_out(Product& product, int blocks) {
  const auto matrices = std::span(product.matrices, product.matrix_count);
  const auto listed = matrices.first(product.combines ? 1 : matrices.size());
  const auto slots_of = [&](const Matrix& matrix) { return product.combines ? 1 : matrix.slots; };
  const auto rounds_with = [&](int rows) {
    int strips = 0;
    for (const Matrix& matrix : listed)
      strips += is_floats(matrix) ? 0 : slots_of(matrix) * divide_up(matrix.rows, rows);
    return divide_up(strips, blocks);
  };
  int rows = product.gated ? warp_pairs : Block::strip_places;
  while (rows > 1 && rounds_with(rows - 1) == rounds_with(rows)) --rows;

  for (Matrix& matrix : product.matrices) matrix.first_strip = INT32_MAX;
  int strips = 0;
  for (Matrix& matrix : matrices) {
    if (product.combines) strips = 0;
    matrix.strip_rows = is_floats(matrix) ? 1 : rows;
    matrix.slot_strips = SmallDivisor::of(divide_up(matrix.rows, matrix.strip_rows));
    matrix.first_strip = strips;
    matrix.strips_before = Deal::of(strips, blocks);
    strips += slots_of(matrix) * matrix.slot_strips.divisor;
    matrix.strips_through = Deal::of(strips, blocks);
  }
  product.strips = Deal::of(strips, blocks);
}

void describe_input(Product& product) {
  Input& input = product.input;
  const Matrix& first = product.matrices[0];
  const Matrix& last = product.matrices[product.matrix_count - 1];
  const bool has_slots = product.combines && last.is_routed;
  if (!has_slots || !first.is_routed) {
    input.first_columns = first.columns;
    input.first_spans = first.spans.divisor;
  }
  if (has_slots) {
    input.slot_columns = last.columns;
    input.slot_spans = last.spans;
    product.matrices[product.matrix_count - 1].first_input_span = input.first_spans;
  }
  product.strip_units = input.spans = input.first_spans + last.slots * input.slot_spans.divisor;
  input.keeps_floats = std::ranges::any_of(std::span(product.matrices, product.matrix_count), is_floats);
}

}  // namespace

bool is_plain(const Tensor& tensor) {
  if (!tensor) return true;
  const auto shape = std::span(tensor.shape).first(tensor.rank);
  return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 &&
         same_view(tensor, Tensor::dense(tensor.data, Type::f32, shape));
}

std::optional<Product> product_of(const ProductShape& shape, int blocks) {
  Product product{.ending = {.activation = shape.banks.front().activation, .scale = 1},
                  .residual = absent,
                  .gated = static_cast<bool>(shape.banks.front().up),
                  .combines = shape.combines};
  for (const Banks& banks : shape.banks) {
    if (banks.first.empty()) return {};
    const Weights weights = weights_of(banks, warp_pairs, 1);
    if (!suits(banks, weights, shape.combines)) return {};
    product.matrices[product.matrix_count++] = matrix_of(banks, weights, shape);
  }
  share_out(product, blocks);
  describe_input(product);
  if (strips_of(product) > Block::most_strips || scratch_bytes_of(product) > most_scratch_bytes) return {};
  return product;
}

int strips_of(const Product& product) { return product.strips.of_block(0); }

void cut_parcels(Product& product, int bay_bytes) {
  for (Matrix& matrix : std::span(product.matrices, product.matrix_count)) {
    const int spans = matrix.spans.divisor;
    int row_parcels = divide_up(spans, Block::most_parcel_units);
    for (lay_out(matrix, divide_up(spans, row_parcels)); matrix.slot_bytes > bay_bytes;)
      lay_out(matrix, divide_up(spans, ++row_parcels));
    matrix.row_parcels = SmallDivisor::of(divide_up(spans, matrix.parcel_spans));
    const int most_slots =
        matrix.packed
            ? std::min({bay_bytes / matrix.slot_bytes, Block::most_parcel_units / spans, warp_pairs})
            : 1;
    const int groups = divide_up(matrix.strip_slots, most_slots);
    matrix.parcel_slots = divide_up(matrix.strip_slots, groups);
    matrix.strip_parcels = SmallDivisor::of(groups * matrix.row_parcels.divisor);
  }
}

int scratch_bytes_of(const Product& product) {
  const Input& input = product.input;
  const size_t span_bytes = sizeof(StagedSpan) + (input.keeps_floats ? span_values * sizeof(float) : 0);
  return static_cast<int>(std::min<size_t>(input.spans * span_bytes, INT32_MAX));
}

}  // namespace gatefuse::cuda::layers
