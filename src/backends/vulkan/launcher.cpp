#include "backends/vulkan/launcher.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "formats/formats.h"

namespace gatefuse::vulkan {

View Launcher::view(const Tensor& tensor) const {
  if (!tensor) return {};
  if (inspector_ && !tensor.empty()) inspector_(tensor);
  narrow(tensor.row_bytes());
  const auto stride = [&](int axis) {
    return static_cast<Wide>(axis + 1 < tensor.rank ? tensor.strides[axis] : 0);
  };
  // An empty view may have no address, and must still count as given.
  const Wide data = tensor.empty() ? Arena::alignment : address_of(tensor.data);
  return {
      data, stride(0), stride(1), stride(2), static_cast<uint32_t>(tensor.type), narrow(tensor.columns())};
}

uint32_t Launcher::threads_for(int64_t pieces, uint32_t most) const {
  const uint32_t limit = std::bit_floor(std::min(most, capabilities.most_threads));
  return std::bit_ceil(static_cast<uint32_t>(std::clamp<int64_t>(pieces, 64, limit)));
}

void Launcher::add(const Kernel& kernel, std::span<const std::byte> arguments, int64_t groups,
                   double group_work) {
  const bool waits = std::exchange(waits_, true) || launches.empty();
  if (groups != 0)
    launches.push_back(
        {kernel, {arguments.begin(), arguments.end()}, narrow(groups), group_work, waits, stage_});
}

Kernel make_kernel(std::string_view shader, uint32_t threads, std::initializer_list<uint32_t> constants) {
  Kernel kernel{shader, {threads, threads}};
  std::ranges::copy(constants, kernel.constants.begin() + 2);
  return kernel;
}

void set_format(Kernel& kernel, const Tensor& first, const Tensor& second) {
  const auto index = static_cast<uint32_t>(std::ranges::find(formats::decodable_types, first.type) -
                                           formats::decodable_types.begin());
  const uint32_t alignment = std::min(alignment_of(first), alignment_of(second));
  const auto constants = formats::visit(first.type, [&]<class Format>(Format) -> std::array<uint32_t, 6> {
    const uint32_t range_flag = Format::wide_range ? 8 : 0;
    if constexpr (Format::quantized) {
      const uint32_t best = Format::block_bytes % 16 == 0 ? 16 : Format::block_bytes % 4 == 0 ? 4 : 1;
      const uint32_t flags = 1 | (Format::has_minimum ? 2 : 0) | (Format::scale_values < 32 ? 4 : 0) |
                             range_flag | Format::fraction_bits << 4;
      return {index,
              alignment >= best ? best : 1,
              Format::block_values / run_values,
              Format::block_bytes,
              Format::zero,
              flags};
    } else {
      const bool whole = alignment == 16 && first.columns() % run_values == 0;
      return {index, whole ? 16U : Format::block_bytes == 4 ? 4U : 1U,
              1,     Format::block_bytes * run_values,
              0,     range_flag};
    }
  });
  std::ranges::copy(constants, kernel.constants.begin() + format_constant);
}

bool is_plain(std::initializer_list<View> by_quads, std::initializer_list<View> singly) {
  const auto has_words = [](const View& view) {
    return static_cast<Type>(view.type) == Type::f32 || static_cast<Type>(view.type) == Type::i32;
  };
  const auto has_quads = [&](const View& view) {
    return has_words(view) && view.columns % 4 == 0 &&
           (view.data | view.stride0 | view.stride1 | view.stride2) % 16 == 0;
  };
  return std::ranges::all_of(by_quads, has_quads) && std::ranges::all_of(singly, has_words);
}

bool has_plain_end(const MatmulArguments& arguments) {
  const Combination& combination = arguments.combination;
  const RouteArguments& route = arguments.route;
  return arguments.first_bias.data == 0 && arguments.second_bias.data == 0 &&
         arguments.gating.kind == static_cast<uint32_t>(ActivationKind::swiglu) &&
         is_plain({arguments.result, combination.shared_rows, combination.residual},
                  {arguments.slots.ids, combination.weights, combination.shared_gate, route.logit_bias,
                   route.bias});
}

uint32_t alignment_of(const Tensor& tensor) {
  uint64_t bits = address_of(tensor.data) | 16U;
  for (int axis = 0; axis + 1 < tensor.rank; ++axis)
    bits |= tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
  return 1U << std::countr_zero(bits);
}

uint32_t narrow(int64_t count) {
  if (count > INT32_MAX) fail(Status::unsupported, "vulkan: the tensors are too large for one call");
  return static_cast<uint32_t>(count);
}

Tensor with_rank(Tensor tensor, int rank) {
  while (tensor && tensor.rank < rank) tensor = tensor.repeat(0, 1);
  return tensor;
}

Tensor column_of(const Tensor& vector) {
  return vector ? Tensor::dense(vector.data, vector.type, {vector.columns(), 1}) : vector;
}

Gating gating_of(const Activation& activation) {
  return {static_cast<uint32_t>(activation.kind), activation.gate_cap, activation.up_cap, activation.limit,
          activation.alpha};
}

}  // namespace gatefuse::vulkan
