#include "whole_model/workload_limit.h"

#include <cmath>

namespace gatefuse::cli {
namespace {

// Of one step.
struct Work {
  double bytes = 0;
  double operations = 0;

  void multiply(const Tensor& weight, double tokens) {
    bytes += static_cast<double>(weight.bytes());
    operations += 2 * tokens * static_cast<double>(weight.rows() * weight.columns());
  }
};

void add(Work& work, const Linear& call, const Workload& /*workload*/) {
  for (const Projection& projection : call.projections()) {
    if (projection.weight) work.multiply(projection.weight, static_cast<double>(call.x.shape[0]));
  }
}

void add(Work& work, const MoeLayer& call, const Workload& /*workload*/) {
  const MoeWeights& weights = call.weights;
  const auto tokens = static_cast<double>(call.x.shape[0]);
  const auto experts = static_cast<double>(weights.experts.count());
  work.bytes += bytes_read(weights, experts * (1 - std::pow(1 - weights.routing.top_k / experts, tokens)));
  work.operations += tokens * operations_per_token(weights);
}

void add(Work& work, const GatedDelta& call, const Workload& workload) {
  const auto bytes = static_cast<double>(workload.sequences * call.state.select(0, 0).bytes());
  work.bytes += 2 * bytes;
  // The state is read with the key and with the query, and written with the key.
  work.operations += 6 * bytes / sizeof(float) * workload.step_tokens;
}

void add(Work& work, const CachedAttention& call, const Workload& workload) {
  const double mean_length = (workload.depth + workload.length() + 1) / 2.0;
  const double keys =
      call.window != 0 ? std::min(mean_length, static_cast<double>(call.window)) : mean_length;
  work.bytes +=
      2 * keys * static_cast<double>(workload.sequences * call.k_cache.shape[2] * call.k_cache.row_bytes());
  work.operations += 4 * keys * static_cast<double>(call.q.rows() * call.q.columns());
}

void add(Work& work, const LatentAttention& call, const Workload& workload) {
  const double keys = (workload.depth + workload.length() + 1) / 2.0;
  work.bytes += keys * static_cast<double>(workload.sequences * call.cache.row_bytes());
  // The latent serves as the key and as the value.
  work.operations +=
      2 * keys * static_cast<double>(call.q.rows() * (call.cache.columns() + call.q.columns()));
}

// In a model, only latent attention has these, and each token takes every matrix.
void add(Work& work, const ExpertMatmul& call, const Workload& /*workload*/) {
  work.multiply(call.weight, static_cast<double>(call.x.shape[0]));
}

// The others are small beside those.
void add(Work& /*work*/, const auto& /*call*/, const Workload& /*workload*/) {}

}  // namespace

std::optional<TimeLimit> workload_limit(engine::Decoder& decoder, const Workload& workload,
                                        const std::optional<Limits>& limits) {
  if (!limits || decoder.setup().host_layers() != 0 || decoder.setup().cache_slots() != 0) return {};
  Work work;
  const engine::StepShape shape{workload.sequences * workload.step_tokens, workload.sequences,
                                workload.sequences};
  for (const Operation& operation : decoder.runner().operations(shape))
    std::visit([&](const auto& call) { add(work, call, workload); }, operation);
  return TimeLimit{workload.steps * work.bytes / limits->read_bytes_per_second,
                   workload.steps * work.operations / limits->operations_per_second};
}

}  // namespace gatefuse::cli
