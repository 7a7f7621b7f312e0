#include <algorithm>

#include "backends/reference/operators.h"

namespace gatefuse::reference {
namespace {

double affinity_logit(std::span<const Number> query, std::span<const Number> key) {
  double sum = 0;
  for (size_t i = 0; i < query.size(); ++i) sum += query[i].value * key[i].value;
  const double magnitude = std::abs(sum) / std::sqrt(static_cast<double>(query.size()));
  return sum == 0 ? 0
                  : std::copysign(std::sqrt(std::max<double>(magnitude, StreamNorm::least_affinity)), sum);
}

}  // namespace

NormedRows evaluate(const StreamNorm& call) {
  const int64_t streams = call.x.shape[1];
  const Matrix y = load(call.y);
  const Matrix gate = load(call.gate);
  const Matrix query = load(call.query);
  const Matrix key = load(call.key);
  const Matrix weight = load(call.weight);
  NormedRows rows{Matrix(call.x.rows(), call.x.columns()), Matrix(call.x.rows(), call.x.columns())};
  if (!call.overwrite) rows.x = load(call.x);
  for (int64_t row = 0; row < rows.x.rows(); ++row) {
    const int64_t token = row / streams;
    const int64_t stream = row % streams;
    const double share = call.gate    ? logistic(gate[token][stream].value)
                         : call.query ? logistic(affinity_logit(query[row], key[row]))
                                      : 1;
    if (call.y) accumulate(rows.x[row], call.y_scale * share, y[token]);
    const Matrix normed =
        normalize(rows.x.select(std::array{row}), weight.select(std::array{stream}), call.eps);
    accumulate(rows.out[row], call.out_scale, normed[0]);
  }
  return rows;
}

}  // namespace gatefuse::reference
