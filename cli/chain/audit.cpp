#include "chain/audit.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <future>

#include "conformance/layer_judge.h"
#include "progress.h"

namespace gatefuse::cli {
namespace {

conformance::Verdict judge(const Chain& chain, const SampledRow& sample, Arithmetic arithmetic) {
  MoeLayer call = chain.blocks[sample.layer].block(sample.x.view(), sample.out.view(), arithmetic);
  call.chosen_ids = sample.ids.view();
  conformance::Verdict verdict = conformance::judge_layer(call);
  if (!verdict.passed) {
    verdict.detail = join_text("block ", sample.layer, ", token ", sample.token, ": ", verdict.detail);
  }
  return verdict;
}

}  // namespace

std::vector<SampledRow> spread_samples(size_t layers, int64_t tokens, int64_t count) {
  const auto depth = static_cast<int64_t>(layers);
  std::vector<SampledRow> samples;
  if (count >= depth * tokens) {
    for (int64_t place = 0; place < depth * tokens; ++place) {
      samples.push_back({static_cast<size_t>(place / tokens), place % tokens});
    }
    return samples;
  }
  // Evenly spaced along the longer axis, and in rotation along the other, so that no place comes twice.
  for (int64_t index = 0; index < count; ++index) {
    const int64_t longer = std::max(depth, tokens);
    const int64_t shorter = std::min(depth, tokens);
    const int64_t along = index * (longer - 1) / std::max<int64_t>(count - 1, 1);
    const int64_t across = count <= longer ? index % shorter : index / longer;
    const int64_t place = count <= longer ? along : index % longer;
    samples.push_back(tokens >= depth ? SampledRow{static_cast<size_t>(across), place}
                                      : SampledRow{static_cast<size_t>(place), across});
  }
  return samples;
}

std::vector<conformance::Verdict> judge_samples(const Chain& chain, std::span<const SampledRow> samples,
                                                Arithmetic arithmetic) {
  std::vector<conformance::Verdict> verdicts(samples.size());
  std::atomic<size_t> next = 0;
  const auto work = [&](bool reporting) {
    for (size_t index = next++; index < samples.size(); index = next++) {
      if (reporting) show_progress("checking against the reference", index, samples.size());
      verdicts[index] = judge(chain, samples[index], arithmetic);
    }
  };
  const size_t workers = std::min<size_t>(samples.size(), std::thread::hardware_concurrency());
  std::vector<std::future<void>> helpers;
  for (size_t helper = 1; helper < workers; ++helper) {
    helpers.push_back(std::async(std::launch::async, work, false));
  }
  work(true);
  for (auto& helper : helpers) helper.get();
  return verdicts;
}

conformance::Verdict summarize(std::span<const conformance::Verdict> verdicts) {
  conformance::Verdict summary;
  double sum = 0;
  for (const conformance::Verdict& verdict : verdicts) {
    summary.merge(verdict);
    sum += verdict.mean_error;
  }
  summary.mean_error = sum / static_cast<double>(std::max<size_t>(verdicts.size(), 1));
  return summary;
}

bool all_finite(const Tensor& floats) {
  const auto* values = static_cast<const float*>(floats.data);
  return std::all_of(values, values + floats.rows() * floats.columns(),
                     [](float value) { return std::isfinite(value); });
}

Audit audit(const Chain& chain, ChainRun& run, Arithmetic arithmetic, int64_t samples) {
  run.time_once();
  const HostTensor timed = run.output();
  std::vector<SampledRow> places = spread_samples(chain.blocks.size(), timed.view().rows(), samples);
  Audit result{run.trace(places)};
  result.verdict = summarize(judge_samples(chain, places, arithmetic));
  const auto require = [&](bool condition, const char* complaint) {
    if (condition || !result.verdict.passed) return;
    result.verdict.passed = false;
    result.verdict.detail = complaint;
  };
  require(all_finite(timed.view()), "the output is not finite");
  require(std::memcmp(timed.data(), result.trace.output.data(), timed.bytes()) == 0,
          "the recorded chain and the same blocks run one by one give different bits");
  return result;
}

}  // namespace gatefuse::cli
