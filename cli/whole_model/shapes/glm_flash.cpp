#include "whole_model/model_writer.h"

namespace gatefuse::cli {
namespace {

constexpr int64_t hidden = 2048, dense_size = 10240, experts = 64, expert_size = 1536;
constexpr int64_t heads = 20, query_rank = 768, latent = 512, rotary = 64, head_size = 256;

Type glm_flash_types(std::string_view matrix, int64_t layer) {
  if (matrix == "ffn_gate_inp") return Type::f32;
  if (matrix == "attn_kv_a_mqa" || matrix == "attn_k_b" || matrix == "attn_v_b") return Type::q8_0;
  if (matrix.starts_with("ffn_down")) return layer % 2 == 0 ? Type::q6_k : Type::q4_k;
  return matrix == "output" ? Type::q6_k : Type::q4_k;
}

void set_keys(ModelWriter& model) {
  model.set_sizes({{"feed_forward_length", dense_size},
                   {"leading_dense_block_count", 1},
                   {"expert_feed_forward_length", expert_size},
                   {"expert_count", experts},
                   {"expert_used_count", 4},
                   {"expert_shared_count", 1},
                   {"expert_gating_func", 2},
                   {"attention.head_count", heads},
                   {"attention.head_count_kv", 1},
                   {"attention.q_lora_rank", query_rank},
                   {"attention.kv_lora_rank", latent},
                   {"attention.key_length", latent + rotary},
                   {"attention.value_length", latent},
                   {"attention.key_length_mla", head_size},
                   {"attention.value_length_mla", head_size},
                   {"rope.dimension_count", rotary}});
  model.set("expert_weights_scale", 1.8F);
  model.set("expert_weights_norm", true);
}

void write_glm_flash(ModelWriter& model) {
  set_keys(model);
  model.each_layer([&](int64_t layer) {
    model.norm("attn_norm", hidden);
    model.matrix("attn_q_a", {query_rank, hidden});
    model.norm("attn_q_a_norm", query_rank);
    model.matrix("attn_q_b", {heads * head_size, query_rank});
    model.matrix("attn_kv_a_mqa", {latent + rotary, hidden});
    model.norm("attn_kv_a_norm", latent);
    model.matrix("attn_k_b", {heads, latent, head_size - rotary});
    model.matrix("attn_v_b", {heads, head_size, latent});
    model.matrix("attn_output", {hidden, heads * head_size}, output_gain);
    model.norm("ffn_norm", hidden);
    if (layer == 0) return model.dense(dense_size);
    model.experts(experts, expert_size);
    model.floats("exp_probs_b.bias", {experts}, 0, 0.01F);
    model.dense(expert_size, "_shexp");
  });
}

}  // namespace

extern const ModelShape glm_47_flash{.name = "glm-4.7-flash",
                                     .architecture = "deepseek2",
                                     .layers = 47,
                                     .hidden = hidden,
                                     .vocabulary = 154880,
                                     .context = 202752,
                                     .type_of = glm_flash_types,
                                     .write = write_glm_flash};

}  // namespace gatefuse::cli
