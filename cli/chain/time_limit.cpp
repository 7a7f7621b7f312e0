#include "chain/time_limit.h"

#include "progress.h"
#include "text.h"

namespace gatefuse::cli {

std::optional<Limits> measure_limits(Device& device) {
  show_progress("measuring the device's limits");
  try {
    return device.measure_limits();
  } catch (const Error& error) {
    if (error.status() != Status::unsupported) throw;
    return {};
  }
}

TimeLimit time_limit(const Chain& chain, const Trace& trace, const Limits& limits) {
  double operations = 0;
  for (const weights::MoeBlock& block : chain.blocks) operations += operations_per_token(block.weights);
  operations *= static_cast<double>(trace.output.view().rows()) / static_cast<double>(chain.blocks.size());
  return {trace.bytes_read(chain) / limits.read_bytes_per_second, operations / limits.operations_per_second};
}

std::string limits_text(const Limits& limits) {
  const double rate = limits.operations_per_second;
  return join_text("reads ", number_text(limits.read_bytes_per_second / 1e9), " GB/s, computes ",
                   rate < 1e12 ? number_text(rate / 1e9) + " GOP/s" : number_text(rate / 1e12) + " TOP/s");
}

}  // namespace gatefuse::cli
