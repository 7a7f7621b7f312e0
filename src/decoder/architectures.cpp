#include "decoder/architectures.h"

#include "model/architecture.h"
#include "model/variants.h"

namespace gatefuse::decoder {
namespace {

struct Architecture {
  const char* name;
  Model (*read)(const gguf::File& file);
};

constexpr auto table = std::to_array<Architecture>({
    {"gpt-oss", read_gpt_oss},
    {"granitemoe", read_granitemoe},
    {"llama", read_llama},
    {"qwen2moe", read_qwen2moe},
    {"qwen3", read_qwen3},
    {"qwen35", read_qwen35},
    {"qwen35moe", read_qwen35moe},
    {"qwen3moe", read_qwen3moe},
});

}  // namespace

Model read_model(const gguf::File& file) {
  file.check_unchanged();
  const Architecture& architecture = model::find_architecture(file, table);
  model::refuse_model_variants(file);
  return architecture.read(file);
}

}  // namespace gatefuse::decoder
