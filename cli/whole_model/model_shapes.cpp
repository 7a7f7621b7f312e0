#include "whole_model/model_shapes.h"

#include <array>

#include "base/error.h"

namespace gatefuse::cli {
namespace {

Type mixed(int64_t layer) { return layer % 2 == 0 ? Type::q6_k : Type::q4_k; }

Type qwen3_types(std::string_view matrix, int64_t layer) {
  if (matrix == "ffn_gate_inp") return Type::f32;
  if (matrix == "attn_v" || matrix == "ffn_down_exps") return mixed(layer);
  return matrix == "output" ? Type::q6_k : Type::q4_k;
}

Type qwen35_expert_types(std::string_view matrix, int64_t /*layer*/) {
  if (matrix == "ffn_gate_inp" || matrix == "ssm_alpha" || matrix == "ssm_beta") return Type::f32;
  if (matrix == "ffn_down_exps") return Type::q5_k;
  if (matrix.ends_with("_exps")) return Type::q4_k;
  return matrix == "output" ? Type::q6_k : Type::q8_0;
}

Type qwen35_dense_types(std::string_view matrix, int64_t layer) {
  if (matrix == "ffn_down") return mixed(layer);
  if (matrix == "attn_qkv" || matrix == "ssm_out") return Type::q5_k;
  if (matrix == "ssm_alpha" || matrix == "ssm_beta") return Type::q8_0;
  return matrix == "attn_v" || matrix == "output" ? Type::q6_k : Type::q4_k;
}

Type gpt_oss_types(std::string_view matrix, int64_t /*layer*/) {
  if (matrix == "ffn_gate_inp") return Type::f32;
  return matrix.ends_with("_exps") ? Type::mxfp4 : Type::q8_0;
}

constexpr auto presets = std::to_array<ModelShape>({
    {.name = "qwen3-30b-a3b",
     .architecture = "qwen3moe",
     .layers = 48,
     .hidden = 2048,
     .vocabulary = 151936,
     .context = 40960,
     .attention = {.heads = 32, .kv_heads = 4, .size = 128},
     .feed_forward = {.size = 768, .experts = 128, .top_k = 8, .norm = "ffn_norm"},
     .type_of = qwen3_types},
    {.name = "qwen3.5-35b-a3b",
     .architecture = "qwen35moe",
     .layers = 40,
     .hidden = 2048,
     .vocabulary = 248320,
     .context = 262144,
     .attention = {.heads = 16, .kv_heads = 2, .size = 256, .rotated = 64, .gated = true},
     .delta = {.key_heads = 16, .heads = 32, .size = 128},
     .feed_forward = {.size = 512, .experts = 256, .top_k = 8, .shared_size = 512},
     .type_of = qwen35_expert_types},
    {.name = "qwen3.5-27b",
     .architecture = "qwen35",
     .layers = 64,
     .hidden = 5120,
     .vocabulary = 248320,
     .context = 262144,
     .attention = {.heads = 24, .kv_heads = 4, .size = 256, .rotated = 64, .gated = true},
     .delta = {.key_heads = 16, .heads = 48, .size = 128},
     .feed_forward = {.size = 17408},
     .type_of = qwen35_dense_types},
    {.name = "gpt-oss-20b",
     .architecture = "gpt-oss",
     .layers = 24,
     .hidden = 2880,
     .vocabulary = 201088,
     .context = 131072,
     .attention = {.heads = 64, .kv_heads = 8, .size = 64, .window = 128, .sinks = true},
     .feed_forward = {.size = 2880, .experts = 32, .top_k = 4},
     .biases = true,
     .type_of = gpt_oss_types},
});

}  // namespace

std::span<const ModelShape> model_shapes() { return presets; }

const ModelShape& find_model_shape(std::string_view name) {
  for (const ModelShape& shape : presets) {
    if (shape.name == name) return shape;
  }
  fail(Status::invalid_argument, "there is no shape '", name, "'");
}

}  // namespace gatefuse::cli
