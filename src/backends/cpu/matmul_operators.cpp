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
  const Bank bank = inputs.feed(context, schedule, operation.projections().front(), operation.arithmetic);
  context.kernel_name = bank.kernel->name;
  if (context.planning()) return;
  inputs.encode(context, operation.x, schedule);
  project(context, schedule, bank, operation.out, {operation.fusion.residual, operation.fusion.scale});
}

void execute(Context& context, const ExpertMatmul& operation) {
  const Tensor& ids = operation.ids;
  const int64_t experts = operation.weight.shape[0];
  Schedule schedule(context, ids.shape[0], ids.shape[1], experts);
  Inputs inputs = slot_inputs(operation.x);
  const Bank bank = inputs.feed(context, schedule, {operation.weight, operation.bias, operation.weight_scale},
                                operation.arithmetic);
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
  const Bank gate =
      inputs.feed(context, schedule, {banks.gate, banks.gate_bias, banks.gate_scale}, operation.arithmetic);
  const Bank up =
      inputs.feed(context, schedule, {banks.up, banks.up_bias, banks.up_scale}, operation.arithmetic);
  context.kernel_name = gate.kernel->name;
  if (context.planning()) return;
  schedule.sort(ids);
  clear_empty_slots(context, schedule, ids, operation.out);
  inputs.encode(context, operation.x, schedule);
  project_gated(context, schedule, gate, up, banks.activation, operation.out);
}

}  // namespace gatefuse::cpu
