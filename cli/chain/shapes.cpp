#include "chain/shapes.h"

#include "base/error.h"

namespace gatefuse::cli {
namespace {

constexpr auto presets = std::to_array<Shape>({
    {.name = "qwen3-30b-a3b", .hidden = 2048, .ffn = 768, .experts = 128, .routing = {.top_k = 8}},
    {.name = "qwen3.5-35b-a3b",
     .hidden = 2048,
     .ffn = 512,
     .experts = 256,
     .routing = {.top_k = 8},
     .shared_ffn = 512,
     .shared_router = true},
    {.name = "qwen1.5-moe",
     .hidden = 2048,
     .ffn = 1408,
     .experts = 60,
     .routing = {.top_k = 4, .normalize = false},
     .shared_ffn = 5632,
     .shared_router = true},
    {.name = "mixtral-8x7b", .hidden = 4096, .ffn = 14336, .experts = 8, .routing = {.top_k = 2}},
    {.name = "olmoe",
     .hidden = 2048,
     .ffn = 1024,
     .experts = 64,
     .routing = {.top_k = 8, .normalize = false}},
    {.name = "granite-1b-a400m",
     .hidden = 1024,
     .ffn = 512,
     .experts = 32,
     .routing = {.top_k = 8},
     .residual_scale = 0.22F},
    {.name = "gpt-oss-20b",
     .hidden = 2880,
     .ffn = 2880,
     .experts = 32,
     .routing = {.top_k = 4},
     .biases = true,
     .activation = ActivationKind::swiglu_clamped,
     .format = Type::mxfp4},
    {.name = "deepseek-v3",
     .hidden = 7168,
     .ffn = 2048,
     .experts = 256,
     .routing = {.top_k = 8, .score = Score::sigmoid, .groups = 8, .top_groups = 4, .scale = 2.5F},
     .selection_bias = true,
     .shared_ffn = 2048},
    {.name = "glm-4.5-air",
     .hidden = 4096,
     .ffn = 1408,
     .experts = 128,
     .routing = {.top_k = 8, .score = Score::sigmoid},
     .selection_bias = true,
     .shared_ffn = 1408},
});

}  // namespace

Type Shape::gate_up_type() const { return format.value_or(Type::q4_k); }

Type Shape::down_type(int64_t layer, int64_t columns) const {
  if (format) return *format;
  const bool wide = layer % 2 == 0;
  if (columns % type_info(Type::q4_k).block_values != 0) return wide ? Type::q8_0 : Type::q5_0;
  return wide ? Type::q6_k : Type::q4_k;
}

std::span<const Shape> shapes() { return presets; }

const Shape& find_shape(std::string_view name) {
  for (const Shape& shape : presets) {
    if (shape.name == name) return shape;
  }
  fail(Status::invalid_argument, "there is no shape '", name, "'");
}

}  // namespace gatefuse::cli
