#include "model/architecture.h"

namespace gatefuse::model {
namespace {

constexpr const char* post_attention = "post_attention_norm";

constexpr auto table = std::to_array<Architecture>({
    {.name = "deepseek2", .normalize = false, .routing_in_file = true, .shared = Shared::optional},
    {.name = "glm4moe",
     .norm = post_attention,
     .score = Score::sigmoid,
     .normalize = false,
     .routing_in_file = true,
     .selection_bias = true,
     .shared = Shared::optional},
    {.name = "gpt-oss", .norm = post_attention, .biases = true, .activation = ActivationKind::swiglu_clamped},
    {.name = "granitemoe", .shared = Shared::optional},
    {.name = "llama"},
    {.name = "olmoe", .normalize = false},
    {.name = "qwen2moe", .normalize = false, .shared = Shared::gated},
    {.name = "qwen35moe", .norm = post_attention, .shared = Shared::gated},
    {.name = "qwen3moe"},
});

}  // namespace

std::span<const Architecture> architectures() { return table; }

const Architecture& architecture_of(const gguf::File& file) { return find_architecture(file, table); }

}  // namespace gatefuse::model
