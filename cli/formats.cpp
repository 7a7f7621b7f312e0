// gatefuse formats: the support table of docs/formats.md.
#include "formats/formats.h"

#include "subcommands.h"
#include "text.h"

namespace gatefuse::cli {
namespace {

// Every back end is built from the one list of decoders, so a format runs on all of them or on none.
int list_formats() {
  Table table("lrrrrl");
  table.add({"format", "number", "block", "bytes", "bits a value", "runs on"});
  std::vector<std::string> others;
  for (const TypeInfo& info : known_types()) {
    if (!formats::is_decodable(info.type)) {
      others.emplace_back(info.name);
      continue;
    }
    table.add({info.name, to_text(static_cast<int>(info.type)), to_text(info.block_values),
               to_text(info.block_bytes), number_text(8.0 * info.block_bytes / info.block_values),
               "CPU, CUDA, Vulkan"});
  }
  table.print();
  print_line();
  print_line("Known by name and size only:");
  constexpr size_t names_a_line = 10;
  for (size_t first = 0; first < others.size(); first += names_a_line)
    print_line(joined(std::span(others).subspan(first, std::min(names_a_line, others.size() - first)), " "));
  return succeeded;
}

}  // namespace

Command formats_command() { return {"formats", "List the weight formats", {}, list_formats}; }

}  // namespace gatefuse::cli
