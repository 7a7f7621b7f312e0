// The headline benchmark on gatefuse and on an installed ggml or a fork of it, with the same weights and
// inputs.
#include <algorithm>

#include "chain/audit.h"
#include "chain/chain_choice.h"
#include "json.h"
#include "layer_text.h"
#include "peer.h"
#include "text.h"
#include "timing.h"

namespace gatefuse::bench {
namespace {

using namespace cli;

constexpr double allowed_error_ratio = 1.1;
// Far above the rounding of 8-bit activations: a peer that is this far off computes something else.
constexpr double absurd_error = 0.25;

struct Settings : ChainChoice {
  std::string kernel_set;
};

// Times are seconds a block, and errors are means over the sampled rows.
struct Comparison {
  std::string formats;
  int64_t tokens = 0;
  double time = 0;
  std::vector<double> ggml_times;  // as stored, then repacked
  double error = 0;
  double ggml_error = 0;  // of its faster layout
  size_t rows = 0;
  std::string problem;

  double ggml_time() const { return std::ranges::min(ggml_times); }
};

bool same_experts(const HostTensor& ours, const Tensor& theirs) {
  const auto* first = ours.data<int32_t>();
  return std::is_permutation(first, first + theirs.columns(), static_cast<const int32_t*>(theirs.data));
}

class Contest {
 public:
  Contest(const Settings& settings, std::optional<Type> format, bool is_first)
      : settings_(settings),
        arithmetic_(settings.arithmetic.arithmetic()),
        device_(settings.device.open(settings.kernel_set)) {
    const DeviceInfo& info = device_->info();
    const std::string peer = peer_text(info);
    chain_ = settings.open(info, format, info.host_memory ? 3 : 2);
    if (is_first && !settings.json) {
      settings.print(chain_, info);
      print_field("kernels", info.kernel_set);
      print_field("peer", peer);
    }
    placed_ = chain_.place(*device_);
    peers_ = place_for_peer(chain_, info);
  }

  Comparison compare(int64_t tokens) {
    const HostTensor input = make_input(tokens, chain_.hidden_size(), settings_.skew);
    Comparison result{formats_text(chain_.weights()), tokens};
    time(input, result);
    const auto faster = std::ranges::min_element(result.ggml_times) - result.ggml_times.begin();
    measure_errors(input, *peers_[faster], result);
    return result;
  }

 private:
  void time(const HostTensor& input, Comparison& result) {
    const auto layers = static_cast<double>(placed_.size());
    ChainRun ours(*device_, placed_, input, arithmetic_);
    std::vector<std::unique_ptr<PeerRun>> theirs;
    std::vector<TimedRun> contenders{[&] { return ours.time_once() / layers; }};
    for (const auto& peer : peers_) {
      PeerRun* run = theirs.emplace_back(peer->prepare(0, placed_.size(), input, false)).get();
      contenders.emplace_back([layers, run] { return run->time_once() / layers; });
    }
    const auto timings =
        time_in_turns(contenders, settings_.seconds, "timing " + count_text(result.tokens, "token"));
    result.time = timings.front().median;
    for (const Timing& timing : std::span(timings).subspan(1)) result.ggml_times.push_back(timing.median);
    const conformance::Verdict verdict = audit(chain_, ours, arithmetic_, settings_.samples).verdict;
    if (!verdict.passed) result.problem = "wrong output: " + verdict.detail;
    for (const auto& run : theirs) {
      if (!all_finite(run->output().view())) result.problem = "ggml's output is not finite";
    }
  }

  // Both sides run single blocks on the whole input, so each uses the kernels that were timed. A row on which
  // they choose different experts, at a near tie, says nothing of their arithmetic and is left out.
  void measure_errors(const HostTensor& input, const PeerModel& peer, Comparison& result) {
    const std::vector<SampledRow> places = spread_samples(placed_.size(), result.tokens, settings_.samples);
    std::vector<SampledRow> ours;
    std::vector<SampledRow> theirs;
    for (size_t layer = 0; layer < placed_.size(); ++layer) {
      std::vector<SampledRow> samples;
      for (const SampledRow& place : places) {
        if (place.layer == layer) samples.push_back({0, place.token});
      }
      if (samples.empty()) continue;
      ChainRun(*device_, {&placed_[layer], 1}, input, arithmetic_).trace(samples);
      const std::unique_ptr<PeerRun> run = peer.prepare(layer, 1, input, true);
      run->time_once();
      const HostTensor output = run->output();
      const HostTensor ids = run->ids();
      for (SampledRow& sample : samples) {
        if (!same_experts(sample.ids, ids.view().slice(0, sample.token, 1))) continue;
        sample.layer = layer;
        ours.push_back(sample);
        sample.out = HostTensor::copy_of(output.view().slice(0, sample.token, 1));
        theirs.push_back(sample);
      }
    }
    result.rows = ours.size();
    result.error = summarize(judge_samples(chain_, ours, arithmetic_)).mean_error;
    result.ggml_error = summarize(judge_samples(chain_, theirs, {})).mean_error;
    if (!result.problem.empty()) return;
    if (2 * result.rows < places.size()) {
      result.problem = "the two sides choose different experts for most tokens";
    } else if (!(result.ggml_error < absurd_error)) {
      result.problem = "ggml's graph does not compute this block";
    } else if (!(result.error <= allowed_error_ratio * result.ggml_error)) {
      result.problem = join_text("our mean error is more than ", allowed_error_ratio, " times ggml's");
    }
  }

  const Settings& settings_;
  Arithmetic arithmetic_;
  std::unique_ptr<Device> device_;
  Chain chain_;
  std::vector<weights::PlacedBlock> placed_;
  std::vector<std::unique_ptr<PeerModel>> peers_;
};

void print_as_json(const std::vector<Comparison>& results) {
  Json list = Json::array();
  for (const Comparison& result : results) {
    Json& entry = list.emplace_back();
    entry["formats"] = result.formats;
    entry["tokens"] = result.tokens;
    entry["us_per_block"] = result.time * 1e6;
    entry["ggml_us_per_block"] = result.ggml_time() * 1e6;
    entry["ggml_repacked"] = result.ggml_time() < result.ggml_times.front();
    entry["speedup"] = result.ggml_time() / result.time;
    entry["error"] = result.error;
    entry["ggml_error"] = result.ggml_error;
    entry["passed"] = result.problem.empty();
  }
  print_json(list);
}

void print_as_table(const std::vector<Comparison>& results) {
  Table table("lrrrrrrrrl");
  table.add({"formats", "tokens", "gatefuse µs", "ggml µs", "repacked µs", "speed-up", "error", "ggml's",
             "rows", "check"});
  for (const Comparison& result : results) {
    table.add({result.formats, to_text(result.tokens), number_text(result.time * 1e6),
               number_text(result.ggml_times.front() * 1e6),
               result.ggml_times.size() > 1 ? number_text(result.ggml_times.back() * 1e6) : "-",
               number_text(result.ggml_time() / result.time), error_text(result.error),
               error_text(result.ggml_error), to_text(result.rows),
               result.problem.empty() ? "ok" : "FAILED"});
  }
  print_line();
  table.print();
}

int compare(const Settings& settings) {
  std::vector<Comparison> results;
  int exit_code = succeeded;
  for (const std::optional<Type> format : settings.formats()) {
    try {
      Contest contest(settings, format, results.empty());
      for (const int64_t tokens : settings.tokens) results.push_back(contest.compare(tokens));
    } catch (const Error& error) {
      // The peer lacks some formats on some devices, which is no reason to lose the others' results.
      if (!format || error.status() != Status::unsupported) throw;
      print_error(join_text(*format, ": ", error.what()));
      exit_code = failed;
    }
  }

  (settings.json ? print_as_json : print_as_table)(results);
  for (const Comparison& result : results) {
    if (result.problem.empty()) continue;
    print_error(
        join_text("at ", count_text(result.tokens, "token"), " of ", result.formats, ": ", result.problem));
    exit_code = failed;
  }
  return exit_code;
}

}  // namespace
}  // namespace gatefuse::bench

int main(int argument_count, char** arguments) {
  using namespace gatefuse;
  bench::Settings settings;
  std::vector<cli::Option> options = settings.options();
  options.push_back({"--kernels", "NAME", "Our kernel set (see `gatefuse devices`)", &settings.kernel_set});
  return cli::run_program(
      {bench::program_name(), "Compare a chain of MoE blocks with ggml, for time and for error", options,
       [&] { return bench::compare(settings); }},
      argument_count, arguments);
}
