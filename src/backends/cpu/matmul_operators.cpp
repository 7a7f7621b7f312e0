// Operators that are one matmul.
#include <cstring>

#include "backends/cpu/operators.h"
#include "backends/cpu/products.h"

namespace gatefuse::cpu {
namespace {

Inputs slot_inputs(const Tensor& x) {
  return {x.rows(), x.columns(), x.rank == 3 ? Inputs::Rows::by_slot : Inputs::Rows::by_token};
}

void clear_empty_slots(const Context& context, const Schedule& schedule, const Tensor& ids,
                       const Tensor& out) {
  if (schedule.filled_slots() == out.rows()) return;
  context.for_rows(ids.shape[0], ids.shape[1] * out.columns(), [&](int64_t token) {
    for (int64_t choice = 0; choice < ids.shape[1]; ++choice) {
      if (!schedule.holds(id_at(ids, ids.at(token), choice)))
        std::memset(out.at(token, choice), 0, out.row_bytes());
    }
  });
}

}  // namespace

void execute(Context& context, const Linear& operation) {
  const Schedule schedule(context, operation.x.shape[0]);
  Inputs inputs = slot_inputs(operation.x);
  const Bank bank = inputs.feed(context, operation.weight, operation.bias, operation.arithmetic.precision);
  context.kernel_name = bank.kernel->name;
  if (context.planning()) return;
  inputs.encode(context, operation.x, schedule);
  project(context, schedule, bank, operation.out);
}

void execute(Context& context, const ExpertMatmul& operation) {
  const Tensor& ids = operation.ids;
  const int64_t experts = operation.weight.shape[0];
  Schedule schedule(context, ids.shape[0], ids.shape[1], experts);
  Inputs inputs = slot_inputs(operation.x);
  const Bank bank = inputs.feed(context, operation.weight, operation.bias, operation.arithmetic.precision);
  context.kernel_name = bank.kernel->name;
  if (context.planning()) return;
  schedule.sort(ids);
  clear_empty_slots(context, schedule, ids, operation.out);
  inputs.encode(context, operation.x, schedule);
  project(context, schedule, bank, operation.out);
}

void execute(Context& context, const ExpertGateUp& operation) {
  const Tensor& ids = operation.ids;
  const GateUp& banks = operation.gate_up;
  const int64_t experts = banks.gate.shape[0];
  Schedule schedule(context, ids.shape[0], ids.shape[1], experts);
  Inputs inputs = slot_inputs(operation.x);
  // A row of one 256-wide block has one scale, so its largest value sets the rounding of all. After the gated
  // product, a rare row would then exceed this operator's tolerance.
  const auto feed = [&](const Tensor& bank, const Tensor& bias) {
    const bool one_scale = bank.columns() == 256 && type_info(bank.type).block_values == 256;
    return inputs.feed(context, bank, bias, one_scale ? Precision::exact : operation.arithmetic.precision);
  };
  const Bank gate = feed(banks.gate, banks.gate_bias);
  const Bank up = feed(banks.up, banks.up_bias);
  context.kernel_name = gate.kernel->name;
  if (context.planning()) return;
  schedule.sort(ids);
  clear_empty_slots(context, schedule, ids, operation.out);
  inputs.encode(context, operation.x, schedule);
  project_gated(context, schedule, gate, up, banks.activation, operation.out);
}

}  // namespace gatefuse::cpu
