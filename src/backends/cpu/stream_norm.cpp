// Each stream of a token is one row of residual_norm's kernel.
#include <cstring>
#include <numeric>

#include "backends/cpu/operators.h"
#include "backends/cpu/row_kernels.h"

namespace gatefuse::cpu {
namespace {

double affinity_logit(const Context& context, const StreamNorm& call, int64_t token, int64_t stream) {
  alignas(vector_alignment) float sums[piece_values] = {};
  for_pieces(call.x.columns(), [&](int64_t first, int count) {
    float query[piece_values];
    float key[piece_values];
    context.kernels.rows->add_products(
        context.view(call.query, call.query.at(token, stream), first, count, query),
        context.view(call.key, call.key.at(token, stream), first, count, key), count, sums);
  });
  const double sum = std::accumulate(sums, sums + piece_values, 0.0);
  const double magnitude = std::abs(sum) / std::sqrt(static_cast<double>(call.x.columns()));
  return sum == 0 ? 0
                  : std::copysign(std::sqrt(std::max<double>(magnitude, StreamNorm::least_affinity)), sum);
}

double share_of(const Context& context, const StreamNorm& call, int64_t token, int64_t stream) {
  if (call.gate) return logistic(context.load_one(call.gate, call.gate.at(token), stream));
  return call.query ? logistic(affinity_logit(context, call, token, stream)) : 1;
}

}  // namespace

void execute(Context& context, const StreamNorm& operation) {
  if (context.planning()) return;
  const Tensor& x = operation.x;
  const Tensor& y = operation.y;
  const Tensor& out = operation.out;
  context.for_rows(x.rows(), x.columns(), [&](int64_t row) {
    const int64_t token = row / x.shape[1];
    const int64_t stream = row % x.shape[1];
    if (operation.overwrite) std::memset(x.at(token, stream), 0, x.row_bytes());
    context.kernels.rows->residual_norm(
        {.x = {x.at(token, stream), x.type, x.strides[1]},
         .y = y ? Row{y.at(token), y.type} : Row{},
         .weight = {operation.weight.at(stream), operation.weight.type},
         .out = {out.at(token, stream), out.type, out.strides[1]},
         .columns = x.columns(),
         .eps = operation.eps,
         .y_scale = static_cast<float>(operation.y_scale * share_of(context, operation, token, stream)),
         .out_scale = operation.out_scale});
  });
}

}  // namespace gatefuse::cpu
