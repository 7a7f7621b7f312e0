#include "whole_model/model_choice.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "base/cpu_allowance.h"
#include "base/host.h"
#include "base/pages.h"
#include "base/thread_pool.h"
#include "progress.h"
#include "text.h"
#include "whole_model/generated.h"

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

size_t gpu_bytes_of(const std::string& text) {
  const std::map<std::string_view, double> units{{"MB", 1e6}, {"GB", 1e9}, {"MiB", 0x1p20}, {"GiB", 0x1p30}};
  char* stop = nullptr;
  const double count = std::strtod(text.c_str(), &stop);
  const auto unit = units.find(stop);
  if (unit == units.end() || !(count * unit->second >= 1 && count * unit->second < 0x1p60))
    fail(Status::invalid_argument, "--gpu-memory: expected a size in MB, GB, MiB or GiB, such as 12GB, got '",
         text, "'");
  return static_cast<size_t>(count * unit->second);
}

}  // namespace

std::vector<Option> ModelChoice::options_with(const std::vector<Option>& own) {
  std::vector<std::string> names;
  for (const ModelShape* one : model_shapes()) names.emplace_back(one->name);
  shape = names.front();
  std::vector<Option> all{
      {"FILE", "FILE", "A GGUF file", &path},
      {"--shape", "NAME", "Random weights in the shape of " + joined(names) + " (default: the first)", &shape,
       0, 0, names, "FILE"},
      {"--layers", "N", "Cut that shape to this many layers", &layers, 1, 4096, {}, "FILE"},
      {"--save", "PATH", "Keep the generated model as a GGUF file", &saved_path, 0, 0, {}, "FILE"},
      {"--kernels", "NAME,...", "Kernel sets to time in turn (see `gatefuse devices`)", &kernel_sets},
      {"--cpu-experts", "N|all|auto", "The layers whose experts stay on the CPU", &cpu_experts},
      {"--gpu-memory", "SIZE", "The most to use of each GPU, such as 12GB (default: what is free)",
       &gpu_memory},
      {"--kv-type", "TYPE", "Of the KV cache: f16 (default) or q8_0", &kv_type, 0, 0, {"f16", "q8_0"}}};
  all.insert(all.end(), own.begin(), own.end());
  all.push_back({"--seconds", "S", "Time spent on each measurement", &seconds, 0, 3600});
  all.push_back({"--json", "", "Print the results as JSON", &json});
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
  const gguf::Writer writer = generated_model(find_model_shape(shape), layers, draft != "none");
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

engine::Options ModelChoice::engine_options() const {
  engine::Options options{
      .kv_type = kv_type == "q8_0" ? Type::q8_0 : Type::f16,
      .threads = static_cast<int>(device.threads),
      .arithmetic = arithmetic.arithmetic(),
      .progress = [](size_t done, size_t total) { show_progress("loading the model", done, total); },
      .draft = draft};
  if (gpu_memory) options.gpu_budget = gpu_bytes_of(*gpu_memory);
  if (cpu_experts == "auto") return options;
  int count = INT32_MAX;
  const char* end = cpu_experts.data() + cpu_experts.size();
  const auto [stop, error] = std::from_chars(cpu_experts.data(), end, count);
  if (cpu_experts != "all" && (error != std::errc() || stop != end || count < 0))
    fail(Status::invalid_argument, "--cpu-experts: expected a count, all or auto, got '", cpu_experts, "'");
  options.host_layers = count;
  return options;
}

}  // namespace gatefuse::cli
