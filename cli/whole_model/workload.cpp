#include "whole_model/workload.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/cpu_allowance.h"
#include "base/host.h"
#include "base/pages.h"
#include "base/thread_pool.h"
#include "text.h"
#include "whole_model/generated.h"
#include "whole_model/walk.h"

namespace gatefuse::cli {
namespace {

// All cores share the page faults and the copies, which are nearly all the work.
void write_to_memory(const gguf::Writer& writer, std::byte* memory) {
  constexpr int64_t page_bytes = 4096;
  ThreadPool pool(cpu_allowance());
  Team team(pool);
  team.for_ranges(static_cast<int64_t>(writer.bytes()) / page_bytes, 1024, [&](int64_t begin, int64_t end) {
    for (int64_t page = begin; page < end; ++page) memory[page * page_bytes] = {};
  });
  writer.write([&](std::span<const std::byte> piece) {
    team.for_ranges(std::ssize(piece), 8 * page_bytes, [&](int64_t begin, int64_t end) {
      std::copy(piece.begin() + begin, piece.begin() + end, memory + begin);
    });
    memory += piece.size();
  });
}

}  // namespace

std::string Workload::name() const {
  if (step_tokens != 1) return join_text("prefill ", step_tokens);
  if (sequences != 1) return join_text("decode, ", sequences, " sequences");
  return depth != 0 ? join_text("decode at depth ", depth) : "decode";
}

std::vector<Option> ModelChoice::options() {
  constexpr double longest = 1 << 22;
  std::vector<std::string> names;
  for (const ModelShape& one : model_shapes()) names.emplace_back(one.name);
  shape = names.front();
  std::vector<Option> all{
      {"FILE", "FILE", "A GGUF file", &path},
      {"--shape", "NAME", "Random weights in the shape of " + joined(names) + " (default: the first)", &shape,
       0, 0, names, "FILE"},
      {"--layers", "N", "Cut that shape to this many layers", &layers, 1, 4096, {}, "FILE"},
      {"--save", "PATH", "Keep the generated model as a GGUF file", &saved_path, 0, 0, {}, "FILE"},
      {"--kernels", "NAME,...", "Kernel sets to time in turn (see `gatefuse devices`)", &kernel_sets},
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

std::vector<std::unique_ptr<Device>> ModelChoice::open_devices() const {
  std::vector<std::unique_ptr<Device>> devices;
  devices.reserve(kernel_sets.size());
  for (const std::string& name : kernel_sets) devices.push_back(device.open(name));
  return devices;
}

std::shared_ptr<const gguf::File> ModelChoice::open() const {
  if (path) return std::make_shared<gguf::File>(*path);
  const gguf::Writer writer = generated_model(find_model_shape(shape), layers);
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
  write_to_memory(writer, memory.get());
  return {new gguf::File({memory.get(), size}, shape), [memory](const gguf::File* file) { delete file; }};
}

engine::Options ModelChoice::decoder_options() const {
  engine::Options options{.threads = static_cast<int>(device.threads), .arithmetic = arithmetic.arithmetic()};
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
    : engine_(engine), workload_(workload), vocabulary_(vocabulary) {
  // The sequences start as far apart as they can, since real ones have little in common.
  const int64_t rows = std::min(walk_rows, vocabulary);
  const auto id = [&](int sequence, int position) {
    return static_cast<int32_t>((sequence * rows / workload.sequences + position) % rows);
  };
  for (int position = 0; position < workload.depth; ++position) prefix_.push_back(id(0, position));
  for (int first = workload.depth; first < workload.length(); first += workload.step_tokens) {
    for (int sequence = 0; sequence < workload.sequences; ++sequence) {
      for (int token = 0; token < workload.step_tokens; ++token) ids_.push_back(id(sequence, first + token));
    }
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
