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

void add_mixer(Work& work, const decoder::DeltaMixer& mixer, const Workload& workload) {
  const auto values =
      static_cast<double>(workload.sequences * mixer.heads * mixer.key_size * mixer.value_size);
  work.bytes += 2 * values * sizeof(float);
  // The state is read with the key and with the query, and written with the key.
  work.operations += 6 * values * workload.step_tokens;
}

void add_mixer(Work& work, const decoder::AttentionMixer& mixer, const Workload& workload) {
  const double mean_length = (workload.depth + workload.length() + 1) / 2.0;
  const double keys =
      mixer.window != 0 ? std::min(mean_length, static_cast<double>(mixer.window)) : mean_length;
  const double values = 2 * keys * static_cast<double>(workload.sequences * mixer.size);
  work.bytes += values * static_cast<double>(mixer.kv_heads) * sizeof(uint16_t);
  work.operations += 2 * values * static_cast<double>(mixer.heads * workload.step_tokens);
}

}  // namespace

std::optional<TimeLimit> workload_limit(const decoder::Decoder& decoder, const Workload& workload,
                                        const std::optional<Limits>& limits) {
  if (!limits || decoder.placement().host_layers != 0) return {};
  const double tokens = workload.timed_tokens() / workload.steps;
  Work work;
  work.multiply(decoder.model().output, workload.sequences);
  for (const decoder::Layer& layer : decoder.model().layers) {
    for (const Projection& input : layer.inputs) work.multiply(input.weight, tokens);
    std::visit([&](const auto& mixer) { add_mixer(work, mixer, workload); }, layer.mixer);
    work.multiply(layer.output.weight, tokens);
    const MoeWeights& weights = layer.block.weights;
    const auto experts = static_cast<double>(weights.experts.count());
    work.bytes += bytes_read(weights, experts * (1 - std::pow(1 - weights.routing.top_k / experts, tokens)));
    work.operations += tokens * operations_per_token(weights);
  }
  return TimeLimit{workload.steps * work.bytes / limits->read_bytes_per_second,
                   workload.steps * work.operations / limits->operations_per_second};
}

}  // namespace gatefuse::cli
