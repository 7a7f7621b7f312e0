#include "whole_model/model_writer.h"

namespace gatefuse::cli {
namespace {

constexpr int64_t hidden = 2880, heads = 64, kv_heads = 8, head_size = 64, experts = 32, expert_size = 2880;

Type gpt_oss_types(std::string_view matrix, int64_t /*layer*/) {
  if (matrix == "ffn_gate_inp") return Type::f32;
  return matrix.ends_with("_exps") ? Type::mxfp4 : Type::q8_0;
}

void write_gpt_oss(ModelWriter& model) {
  model.set_sizes({{"feed_forward_length", expert_size},
                   {"expert_feed_forward_length", expert_size},
                   {"expert_count", experts},
                   {"expert_used_count", 4},
                   {"attention.head_count", heads},
                   {"attention.head_count_kv", kv_heads},
                   {"attention.key_length", head_size},
                   {"attention.value_length", head_size},
                   {"attention.sliding_window", 128}});
  const auto biased = [&](const std::string& name, const ModelWriter::Sizes& sizes, float gain = 1) {
    model.matrix(name, sizes, gain);
    model.floats(name + ".bias", {sizes.begin(), sizes.end() - 1}, 0, 0.1F * gain);
  };
  model.each_layer([&](int64_t /*layer*/) {
    model.norm("attn_norm", hidden);
    biased("attn_q", {heads * head_size, hidden});
    biased("attn_k", {kv_heads * head_size, hidden});
    biased("attn_v", {kv_heads * head_size, hidden});
    model.floats("attn_sinks.weight", {heads}, 0, 1);
    biased("attn_output", {hidden, heads * head_size}, output_gain);
    model.norm("post_attention_norm", hidden);
    biased("ffn_gate_inp", {experts, hidden});
    biased("ffn_gate_exps", {experts, expert_size, hidden});
    biased("ffn_up_exps", {experts, expert_size, hidden});
    biased("ffn_down_exps", {experts, hidden, expert_size}, output_gain);
  });
}

}  // namespace

extern const ModelShape gpt_oss_20b{.name = "gpt-oss-20b",
                                    .architecture = "gpt-oss",
                                    .layers = 24,
                                    .hidden = hidden,
                                    .vocabulary = 201088,
                                    .context = 131072,
                                    .type_of = gpt_oss_types,
                                    .write = write_gpt_oss};

}  // namespace gatefuse::cli
