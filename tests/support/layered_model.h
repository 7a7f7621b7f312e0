// Small models whose sizes and formats reach each path of CUDA's layers kernel.
#pragma once

#include "formats/formats.h"
#include "support/tiny_language_model.h"

namespace gatefuse {

struct LayeredModel {
  const char* name;
  std::string architecture;
  int64_t hidden, heads, kv_heads, size, rotated;
  int64_t ffn, experts, top_k, shared_ffn;
  std::vector<Type> types;  // that the matrices take in turn, where their rows are whole blocks
  int64_t delta_size = 0;
  Type router = Type::f32;
  uint32_t window = 37;
  uint32_t context = 2048;

  TinyLanguageModel tiny() const {
    TinyLanguageModel model(architecture);
    const bool is_hybrid = architecture.starts_with("qwen35");
    const int64_t key_heads = 2, value_heads = 6, channels = (2 * key_heads + value_heads) * delta_size;
    const auto set = [&](const char* key, int64_t value) { model.set(key, static_cast<uint32_t>(value)); };
    set("embedding_length", hidden);
    set("context_length", context);
    set("attention.head_count", heads);
    set("attention.head_count_kv", kv_heads);
    set("attention.key_length", size);
    set("attention.sliding_window", window);
    set("rope.dimension_count", rotated);
    set("expert_count", experts);
    set("expert_used_count", top_k);
    if (is_hybrid) {
      set("ssm.time_step_rank", value_heads);
      set("ssm.state_size", delta_size);
      set("ssm.inner_size", value_heads * delta_size);
    }
    const int64_t queries = heads * size, keys = kv_heads * size, values = value_heads * delta_size;
    const std::map<std::string, std::vector<int64_t>> shapes{
        {"attn_q", {(is_hybrid ? 2 : 1) * queries, hidden}},
        {"attn_k", {keys, hidden}},
        {"attn_v", {keys, hidden}},
        {"attn_output", {hidden, queries}},
        {"attn_q_norm", {size}},
        {"attn_k_norm", {size}},
        {"attn_sinks", {heads}},
        {"attn_qkv", {channels, hidden}},
        {"attn_gate", {values, hidden}},
        {"ssm_alpha", {value_heads, hidden}},
        {"ssm_beta", {value_heads, hidden}},
        {"ssm_conv1d", {channels, 4}},
        {"ssm_dt", {value_heads}},
        {"ssm_a", {value_heads}},
        {"ssm_norm", {delta_size}},
        {"ssm_out", {hidden, values}},
        {"ffn_gate", {ffn, hidden}},
        {"ffn_up", {ffn, hidden}},
        {"ffn_down", {hidden, ffn}},
        {"ffn_gate_inp", {experts, hidden}},
        {"ffn_gate_exps", {experts, ffn, hidden}},
        {"ffn_up_exps", {experts, ffn, hidden}},
        {"ffn_down_exps", {experts, hidden, ffn}},
        {"ffn_gate_shexp", {shared_ffn, hidden}},
        {"ffn_up_shexp", {shared_ffn, hidden}},
        {"ffn_down_shexp", {hidden, shared_ffn}},
        {"exp_probs_b", {experts}},
        {"token_embd", {TinyLanguageModel::vocabulary, hidden}},
        {"output", {TinyLanguageModel::vocabulary, hidden}}};
    if (architecture == "gpt-oss") {
      for (const char* matrix : {"0.attn_q", "0.attn_output", "1.attn_k", "1.attn_v", "1.attn_output"})
        model.tensors[join_text("blk.", matrix, ".bias")] = {Type::f32, {}};
    }
    size_t turn = 0;
    for (auto& [tensor, layout] : model.tensors) {
      const size_t start = tensor.starts_with("blk.") ? 6 : 0;
      const std::string kind = tensor.substr(start, tensor.find('.', start) - start);
      const auto found = shapes.find(kind);
      layout.shape = found != shapes.end() ? found->second : std::vector{hidden};
      if (tensor.ends_with(".bias") && layout.shape.size() > 1) layout.shape.pop_back();
      if (kind == "ffn_gate_inp" && tensor.ends_with(".weight")) layout.type = router;
      if (kind == "ssm_alpha") layout.type = Type::f32;
      if (!is_quantized(layout.type) || start == 0) continue;
      const Type format = types[turn++ % types.size()];
      const bool fits =
          formats::is_decodable(format) && layout.shape.back() % find_type(format)->block_values == 0;
      layout.type = fits ? format : Type::q8_0;
      if (kind.starts_with("ffn_up"))
        layout.type = model.tensors.at(std::string(tensor).replace(start, 6, "ffn_gate")).type;
    }
    return model;
  }
};

inline std::vector<LayeredModel> layered_models() {
  using enum Type;
  return {{"Experts", "qwen3moe", 512, 8, 2, 128, 128, 768, 16, 8, 0, {q4_k, q6_k, q4_k, q4_k, q6_k}},
          {"Hybrid", "qwen35moe", 512, 6, 1, 256, 64, 256, 132, 3, 288, {q8_0, q5_k, q4_k}, 128},
          {"Dense", "qwen35", 768, 4, 2, 64, 32, 17408, 0, 0, 0, {q4_k, q6_k, q5_k}, 48},
          {"Windows", "gpt-oss", 352, 20, 2, 64, 64, 2880, 8, 4, 0, {mxfp4, q8_0, mxfp4, mxfp4}, 0, bf16},
          {"Sigmoid", "glm4moe", 4352, 2, 1, 128, 64, 96, 12, 2, 64, {q6_k, q8_0}, 0, f16},
          {"Interleaved", "granitemoe", 256, 3, 3, 128, 128, 256, 4, 4, 0, {q5_k, q4_k}}};
}

}  // namespace gatefuse
