#include "whole_model/workload.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/host.h"
#include "base/pages.h"
#include "synthetic/random.h"
#include "text.h"
#include "whole_model/generated.h"

namespace gatefuse::cli {

std::string Workload::name() const {
  if (step_tokens != 1) return join_text("prefill ", step_tokens);
  if (sequences != 1) return join_text("decode, ", sequences, " sequences");
  return depth != 0 ? join_text("decode at depth ", depth) : "decode";
}

std::vector<Option> ModelChoice::options() {
  constexpr double longest = 1 << 22;
  shape = generated_shape;
  std::vector<Option> all{
      {"FILE", "FILE", "A GGUF file", &path},
      {"--shape", "NAME", "Random weights of this shape", &shape, 0, 0, {generated_shape}, "FILE"},
      {"--layers", "N", "Cut that shape to this many layers", &layers, 1, 48, {}, "FILE"},
      {"--save", "PATH", "Keep the generated model as a GGUF file", &saved_path, 0, 0, {}, "FILE"},
      {"--cpu-experts", "N|all|auto", "The layers whose experts stay on the CPU", &cpu_experts},
      {"--steps", "N", "Of decoding", &steps, 1, longest},
      {"--sequences", "N,...", "Decode this many at once; 0 for none", &sequences, 0, 4096},
      {"--depth", "N,...", "Also decode after this many tokens; 0 for none", &depths, 0, longest},
      {"--prefill", "N,...", "The lengths of prompts; 0 for none", &prompts, 0, longest},
      {"--seconds", "S", "Time spent on each measurement", &seconds, 0, 3600},
      {"--json", "", "Print the results as JSON", &json}};
  device.declare(all);
  arithmetic.declare(all);
  return all;
}

std::shared_ptr<const gguf::File> ModelChoice::open() const {
  if (path) return std::make_shared<gguf::File>(*path);
  const gguf::Writer writer = generated_model(layers);
  if (saved_path) {
    writer.write(*saved_path);
    return std::make_shared<gguf::File>(*saved_path);
  }
  const size_t size = writer.bytes();
  if (const size_t room = host_memory_bytes(); room != 0 && size > room) {
    fail(Status::out_of_memory, "the generated model needs ", size, " bytes, and this machine has ", room,
         "; give --layers or --save");
  }
  const std::shared_ptr<std::byte> memory(static_cast<std::byte*>(allocate_pages(size)),
                                          [size](std::byte* pages) { free_pages(pages, size); });
  std::byte* next = memory.get();
  writer.write([&](std::span<const std::byte> piece) { next = std::ranges::copy(piece, next).out; });
  return {new gguf::File({memory.get(), size}, shape), [memory](const gguf::File* file) { delete file; }};
}

decoder::Options ModelChoice::decoder_options() const {
  decoder::Options options{.threads = static_cast<int>(device.threads),
                           .arithmetic = arithmetic.arithmetic()};
  if (cpu_experts == "auto") return options;
  int count = INT32_MAX;
  const char* end = cpu_experts.data() + cpu_experts.size();
  const auto [stop, error] = std::from_chars(cpu_experts.data(), end, count);
  if (cpu_experts != "all" && (error != std::errc() || stop != end || count < 0))
    fail(Status::invalid_argument, "--cpu-experts: expected a count, all or auto, got '", cpu_experts, "'");
  options.host_layers = count;
  return options;
}

std::vector<std::vector<Workload>> ModelChoice::workloads() const {
  std::vector<std::vector<Workload>> groups(2);
  const auto decoded = static_cast<int>(steps);
  for (const int64_t count : sequences) {
    if (count != 0) groups[count == 1 ? 0 : 1].push_back({static_cast<int>(count), 0, decoded});
  }
  for (const int64_t depth : depths) {
    if (depth != 0) groups[0].push_back({1, static_cast<int>(depth), decoded});
  }
  for (const int64_t tokens : prompts) {
    if (tokens != 0) groups[0].push_back({.step_tokens = static_cast<int>(tokens)});
  }
  std::erase_if(groups, [](const auto& group) { return group.empty(); });
  return groups;
}

void reserve_for(Engine& engine, std::span<const Workload> group) {
  engine.reserve(std::ranges::max(group, {}, &Workload::length).length(),
                 std::ranges::max(group, {}, &Workload::sequences).sequences);
}

WorkloadRun::WorkloadRun(Engine& engine, Workload workload, int64_t vocabulary)
    : engine_(engine),
      workload_(workload),
      vocabulary_(vocabulary),
      prefix_(workload.depth),
      ids_(static_cast<size_t>(workload.timed_tokens())) {
  synthetic::Random random(7);
  for (auto* ids : {&prefix_, &ids_}) {
    for (int32_t& id : *ids) id = static_cast<int32_t>(random.below(vocabulary));
  }
}

double WorkloadRun::time_once() {
  if (!holds_prefix_ || !engine_.rewind(workload_.depth)) {
    engine_.rewind(0);
    if (!prefix_.empty()) engine_.step(prefix_, 1, 1);
    holds_prefix_ = true;
  }
  const size_t share = ids_.size() / workload_.steps;
  std::span<const float> logits;
  const Stopwatch stopwatch;
  for (size_t first = 0; first < ids_.size(); first += share)
    logits = engine_.step(std::span(ids_).subspan(first, share), workload_.sequences, 1);
  const double seconds = stopwatch.seconds();
  logits_.assign(logits.begin(), logits.begin() + vocabulary_);
  return seconds;
}

std::vector<float> WorkloadRun::logits_again() {
  std::vector<int32_t> own = prefix_;
  for (size_t i = 0; i < ids_.size(); i += workload_.sequences) own.push_back(ids_[i]);
  std::span<const int32_t> rest = own;
  engine_.rewind(0);
  holds_prefix_ = false;
  if (workload_.step_tokens != 1) {
    engine_.step(rest.first(rest.size() - 1), 1, 0);
    rest = rest.last(1);
  }
  const std::span<const float> logits = engine_.step(rest, 1, 1);
  return {logits.begin(), logits.end()};
}

double relative_difference(std::span<const float> got, std::span<const float> expected) {
  double differences = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    differences += std::pow(static_cast<double>(got[i]) - expected[i], 2);
    squares += std::pow(static_cast<double>(expected[i]), 2);
  }
  return std::isfinite(differences + squares) ? std::sqrt(differences / squares) : NAN;
}

}  // namespace gatefuse::cli
