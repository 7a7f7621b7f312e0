#include <cmath>

#include "whole_model/model_writer.h"

namespace gatefuse::cli {
namespace {

constexpr int64_t hidden = 2816, heads = 16, dense_size = 2112, experts = 128, expert_size = 704;

struct Heads {
  int32_t kv_heads;
  int64_t size;
};
constexpr Heads local{8, 256};
constexpr Heads global{2, 512};

bool has_window(int64_t layer) { return layer % 6 != 5; }

// The rows of down are not whole blocks of 256 values.
Type gemma4_types(std::string_view matrix, int64_t /*layer*/) {
  if (matrix == "ffn_gate_inp") return Type::f32;
  if (matrix == "ffn_gate_up_exps") return Type::q4_k;
  return matrix == "ffn_down_exps" ? Type::q5_1 : Type::q8_0;
}

void set_keys(ModelWriter& model) {
  std::vector<bool> windows;
  std::vector<int32_t> kv_heads;
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    windows.push_back(has_window(layer));
    kv_heads.push_back((has_window(layer) ? local : global).kv_heads);
  }
  model.set("attention.sliding_window_pattern", windows);
  model.set("attention.head_count_kv", kv_heads);
  model.set_sizes({{"feed_forward_length", dense_size},
                   {"expert_feed_forward_length", expert_size},
                   {"expert_count", experts},
                   {"expert_used_count", 8},
                   {"embedding_length_per_layer_input", 0},
                   {"attention.head_count", heads},
                   {"attention.sliding_window", 1024},
                   {"attention.key_length", global.size},
                   {"attention.value_length", global.size},
                   {"rope.dimension_count", global.size},
                   {"attention.key_length_swa", local.size},
                   {"attention.value_length_swa", local.size},
                   {"rope.dimension_count_swa", local.size}});
  model.set("rope.freq_base_swa", 1e4F);
  model.set("final_logit_softcapping", 30.0F);
}

void write_gemma4(ModelWriter& model) {
  set_keys(model);
  // llama.cpp refuses a tensor that no layer uses.
  if (model.layers() >= 6) model.floats("rope_freqs.weight", {global.size / 2}, 1, 0);
  // The embedding is multiplied by this, and the router's input divided.
  const float root = std::sqrt(static_cast<float>(hidden));
  model.each_layer([&](int64_t layer) {
    const auto [kv_heads, size] = has_window(layer) ? local : global;
    for (const char* name : {"attn_norm", "ffn_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"})
      model.norm(name, hidden);
    for (const char* name : {"post_attention_norm", "post_ffw_norm"})
      model.norm(name, hidden, output_gain * root);
    model.matrix("attn_q", {heads * size, hidden});
    model.matrix("attn_k", {kv_heads * size, hidden});
    if (has_window(layer)) model.matrix("attn_v", {kv_heads * size, hidden});
    model.norm("attn_q_norm", size, 1 / std::sqrt(static_cast<float>(size)));  // the scores have no scale
    model.norm("attn_k_norm", size);
    model.matrix("attn_output", {hidden, heads * size});
    model.dense(dense_size);
    model.floats("ffn_gate_inp.scale", {hidden}, root, 0);
    model.matrix("ffn_gate_inp", {experts, hidden});
    model.matrix("ffn_gate_up_exps", {experts, 2 * expert_size, hidden});
    model.matrix("ffn_down_exps", {experts, hidden, expert_size});
    model.floats("ffn_down_exps.scale", {experts}, 1, 0.05F);
    model.floats("layer_output_scale.weight", {1}, 1, 0);
  });
}

}  // namespace

extern const ModelShape gemma4_26b_a4b{.name = "gemma4-26b-a4b",
                                       .architecture = "gemma4",
                                       .layers = 30,
                                       .hidden = hidden,
                                       .vocabulary = 262144,
                                       .context = 262144,
                                       .tied_head = true,
                                       .type_of = gemma4_types,
                                       .write = write_gemma4};

}  // namespace gatefuse::cli
