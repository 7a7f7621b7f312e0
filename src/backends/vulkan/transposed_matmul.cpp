// Nothing trains on Vulkan, so this kernel is a simple one: each slot decodes the weights for itself.
#include "backends/vulkan/operators.h"

namespace gatefuse::vulkan {

const char* queue(Launcher& launcher, const TransposedMatmul& call) {
  constexpr uint32_t threads = 64;
  constexpr int64_t group_columns = int64_t{4} * run_values;
  const auto by_slot = [&](const Tensor& rows) {
    return launcher.view(rows.rank == 3 ? rows : rows.repeat(1, call.top_k()));
  };
  const Tensor bank = call.bank();
  const TransposedArguments arguments{.x = by_slot(call.x),
                                      .weight = launcher.view(bank),
                                      .ids = launcher.view(call.ids),
                                      .scales = launcher.view(call.weight_scale),
                                      .result = by_slot(call.out),
                                      .codebook = launcher.codebook_of(bank.type),
                                      .top_k = narrow(call.top_k()),
                                      .experts = narrow(bank.shape[0]),
                                      .row_bytes = narrow(bank.row_bytes()),
                                      .row_blocks = narrow(divide_up(bank.columns(), group_columns))};
  Kernel kernel = make_kernel("transposed", threads);
  set_format(kernel, bank);
  launcher.launch(kernel, arguments, call.out.rows() * arguments.row_blocks,
                  static_cast<double>(group_columns * bank.shape[1]) * value_work);
  return "transposed";
}

}  // namespace gatefuse::vulkan
