// Reads a GGUF file as `inspect` does, then sets its MoE layers up.
#include "models/moe_layers.h"
#include "property.h"

namespace gatefuse::fuzz {
namespace {

void read_value(const gguf::Value& value) {
  const std::string line = summary(value);
  require(printable(line) == line, "summaries are printable");
  for (const gguf::Value& element : value.elements(value.size() / 2, 4)) read_value(element);
}

void read_file(std::span<const std::byte> bytes) {
  const gguf::File file(bytes, "input");
  for (const gguf::Entry& entry : file.metadata()) read_value(entry.value);
  for (const gguf::TensorInfo& tensor : file.tensors()) {
    require(tensor.offset + tensor.bytes.value_or(0) <= bytes.size(), "tensors lie within the file");
    allow_refusal([&] {
      const Extent span = extent(file.view(tensor));
      require(static_cast<uint64_t>(span.end - span.begin) == tensor.bytes, "a view spans its tensor");
    });
  }
  for (const int layer : models::moe_layers(file)) {
    allow_refusal([&] { models::load_moe_block(file, layer); });
  }
  models::load_moe_block(file, 1);
}

}  // namespace
}  // namespace gatefuse::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gatefuse::fuzz::allow_refusal([&] { gatefuse::fuzz::read_file(std::as_bytes(std::span(data, size))); });
  return 0;
}
