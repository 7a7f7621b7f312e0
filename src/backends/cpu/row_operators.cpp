// Operators that work on one row at a time.
#include <cstring>

#include "backends/cpu/operators.h"
#include "backends/cpu/weighted_sum.h"

namespace gatefuse::cpu {
namespace {

void decode_row(const Context& context, const Tensor& weight, const std::byte* from, const Tensor& out,
                std::byte* to) {
  if (out.type == Type::f32)
    return context.load(weight, from, 0, out.columns(), reinterpret_cast<float*>(to));
  for_pieces(out.columns(), [&](int64_t first, int count) {
    float values[piece_values];
    context.load(weight, from, first, count, values);
    context.store(out, to, first, count, values);
  });
}

}  // namespace

void execute(Context& context, const Dequantize& operation) {
  if (context.planning()) return;
  const Tensor& out = operation.out;
  context.for_rows(out.rows(), out.columns(), [&](int64_t row) {
    decode_row(context, operation.weight, operation.weight.row(row), out, out.row(row));
  });
}

void execute(Context& context, const GatherRows& operation) {
  if (context.planning()) return;
  const Tensor& out = operation.out;
  context.for_rows(out.rows(), out.columns(), [&](int64_t token) {
    const int64_t id = id_at(operation.ids, operation.ids.at(), token);
    if (id >= 0 && id < operation.weight.shape[0]) {
      decode_row(context, operation.weight, operation.weight.at(id), out, out.at(token));
    } else {
      std::memset(out.at(token), 0, out.row_bytes());
    }
  });
}

void execute(Context& context, const Combine& operation) {
  if (context.planning()) return;
  const Tensor& out = operation.out;
  const Tensor& gate = operation.shared_gate;
  const int64_t top_k = operation.slots.shape[1];
  context.for_rows(out.rows(), top_k * out.columns(), [&](int64_t token) {
    float weights[max_top_k];
    context.load(operation.weights, operation.weights.at(token), 0, top_k, weights);
    WeightedSum sum;
    for (int64_t choice = 0; choice < top_k; ++choice)
      sum.add(operation.slots, operation.slots.at(token, choice), weights[choice]);
    if (operation.shared) {
      const double weight = gate ? logistic(context.load_one(gate, gate.at(), token)) : 1;
      sum.add(operation.shared, operation.shared.at(token), static_cast<float>(weight));
    }
    sum.write(context, out, out.at(token));
  });
}

}  // namespace gatefuse::cpu
