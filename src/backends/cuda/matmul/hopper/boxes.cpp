#include "backends/cuda/matmul/hopper/boxes.h"

#include <bit>
#include <numeric>

#include "backends/cuda/matmul/banks.h"
#include "backends/cuda/tensor_map.h"

namespace gatefuse::cuda {

int period_of(const Tensor& bank) { return static_cast<int>(16 / std::gcd<int64_t>(bank.strides[1], 16)); }

bool has_boxes(const Tensor& bank) {
  constexpr int longest_period = 8;
  constexpr int64_t stride_limit = int64_t{1} << 40;
  const int64_t expert_bytes = bank.shape[1] * bank.strides[1];
  if (reinterpret_cast<uintptr_t>(bank.data) % 16 != 0 || bank.row_bytes() % 2 != 0 ||
      bank.strides[1] < bank.row_bytes() || expert_bytes >= stride_limit ||
      bank.row_bytes() > INT32_MAX / (2 * longest_period))
    return false;
  if (bank.shape[0] > 1 &&
      (bank.strides[0] % 16 != 0 || bank.strides[0] < expert_bytes || bank.strides[0] >= stride_limit))
    return false;
  const int period = period_of(bank);
  return period == 1 ||
         (!kernels_of(bank.type).aligned && bank.strides[1] == bank.row_bytes() && period <= longest_period &&
          kernels_of(bank.type).pitch * HopperTile::group_rows / 2 / period % 128 == 0 &&
          bank.shape[1] % period == 0);
}

Boxes boxes_of(const Tensor& bank, int panels, int group_bits) {
  const int period = period_of(bank);
  const int rows = HopperTile::group_rows / panels / period;
  return {.panels = panels,
          .period_bits = std::countr_zero(static_cast<unsigned>(period)),
          .group_bits = group_bits,
          .rows = rows,
          .bytes = (rows << group_bits) * kernels_of(bank.type).pitch,
          .row_bytes = static_cast<int>(bank.row_bytes())};
}

CUtensorMap map_of(const Tensor& bank, const Boxes& boxes) {
  using Size = cuuint64_t;
  const int period = period_of(bank);
  const int64_t expert_stride = bank.shape[0] > 1 ? bank.strides[0] : bank.shape[1] * bank.strides[1];
  return tensor_map<3>(
      bank.data, {Size(period * bank.row_bytes() / 2), Size(bank.shape[1] / period), Size(bank.shape[0])},
      {Size(period * bank.strides[1]), Size(expert_stride)},
      {cuuint32_t(kernels_of(bank.type).pitch / 2), cuuint32_t(boxes.rows << boxes.group_bits), 1},
      CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

}  // namespace gatefuse::cuda
