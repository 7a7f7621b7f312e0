#include "backends/cuda/matmul/banks.h"

#include <algorithm>

#include "formats/formats.h"

namespace gatefuse::cuda {

#define GATEFUSE_DECLARE(Format) \
  template <>                    \
  MatmulKernels matmul_kernels<formats::Format>();
GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_DECLARE)
#undef GATEFUSE_DECLARE

namespace {

bool has_whole_pieces(const Tensor& bank) {
  const auto is_aligned = [](int64_t bytes) { return bytes % 16 == 0; };
  if (!is_aligned(reinterpret_cast<intptr_t>(bank.data)) ||
      (bank.shape[0] > 1 && !is_aligned(bank.strides[0])))
    return false;
  const int64_t row_bytes = bank.row_bytes();
  if (is_aligned(bank.strides[1]) && is_aligned(row_bytes)) return true;
  return !kernels_of(bank.type).aligned && bank.strides[1] == row_bytes &&
         is_aligned(bank.shape[1] * row_bytes);
}

// Rows `first`, `first + step` and so on.
Side side_of(const Tensor& bank, const Tensor& shared, int first, int step) {
  const int64_t row = std::min<int64_t>(first, bank.shape[1] - 1);
  return {static_cast<const char*>(bank.slice(1, row, 1).data), bank.strides[0], step * bank.strides[1],
          static_cast<int>(divide_up(std::max<int64_t>(bank.shape[1] - first, 0), step)),
          shared ? static_cast<const char*>(shared.slice(0, row, 1).data) : nullptr};
}

}  // namespace

Banks Banks::of(const Projection& projection) {
  return {.first = projection.weight, .first_bias = projection.bias, .first_scale = projection.scale};
}

Banks Banks::of(const GateUp& gate_up) {
  return {gate_up.gate, gate_up.gate_bias,  gate_up.up,      gate_up.up_bias, gate_up.activation, {},
          {},           gate_up.gate_scale, gate_up.up_scale};
}

Tensor Banks::side(int index) const {
  const Tensor& matrix = index == 1 && up ? up : first;
  return matrix.rank == 2 ? matrix.repeat(0, 1) : matrix;
}

MatmulKernels kernels_of(Type format) {
  return formats::visit(format, [](auto known) { return matmul_kernels<decltype(known)>(); });
}

Weights weights_of(const Banks& banks, int offset, int step) {
  const Tensor first = banks.side(0);
  const Tensor second = banks.side(1);
  if (banks.up) {
    offset = 0;
    step = 1;
  }
  return {{side_of(first, banks.shared_first, 0, step),
           side_of(second, banks.up ? banks.shared_up : banks.shared_first, offset, step)},
          first.row_bytes(),
          static_cast<int>(first.columns()),
          static_cast<int>(divide_up(first.columns(), span_values)),
          has_whole_pieces(first) && has_whole_pieces(second),
          static_cast<int>(first.shape[0])};
}

Staging staging_of(const Weights& weights, const MatmulKernels& kernels, int spans) {
  // A decoder that reads single words would find those of all 8 rows in the same one or two banks.
  const bool collides = !kernels.aligned && weights.row_bytes % 64 == 0;
  const bool packed = spans == weights.spans && weights.whole_pieces && !collides &&
                      weights.sides[0].stride == weights.row_bytes &&
                      weights.sides[1].stride == weights.row_bytes;
  const int bytes = spans * kernels.span_bytes;
  // A row apart from the others gets room for its shift, and a pitch that spreads a warp over the banks.
  const int pitch = packed            ? static_cast<int>(weights.row_bytes)
                    : kernels.aligned ? round_up(bytes + 32, 64) - 32
                                      : round_up(bytes + 15 + 16, 32) - 16;
  return {packed, pitch, panel_bytes_of(pitch, bytes)};
}

Epilogue epilogue_of(const Banks& banks, const Tensor& out) {
  const bool gated = static_cast<bool>(banks.up);
  const auto floats = [](const Tensor& scale) {
    return scale ? static_cast<const float*>(scale.data) : nullptr;
  };
  return {gated,
          banks.activation,
          {view_of(banks.first_bias), view_of(gated ? banks.up_bias : banks.first_bias)},
          view_of(out),
          false,
          {{floats(banks.first_scale), floats(gated ? banks.up_scale : banks.first_scale)},
           banks.first_scale || banks.up_scale}};
}

}  // namespace gatefuse::cuda
