// Qwen3, Qwen3.5 and Qwen3.8-Flash-Next.
#include <cmath>

#include "whole_model/model_writer.h"

namespace gatefuse::cli {
namespace {

struct Attention {
  int64_t heads;
  int64_t kv_heads;
  int64_t size;
  bool gated = false;

  void set_keys(ModelWriter& model) const {
    model.set_sizes({{"attention.head_count", heads},
                     {"attention.head_count_kv", kv_heads},
                     {"attention.key_length", size},
                     {"attention.value_length", size}});
  }

  void write(ModelWriter& model) const {
    model.matrix("attn_q", {(gated ? 2 : 1) * heads * size, model.hidden()});
    model.matrix("attn_k", {kv_heads * size, model.hidden()});
    model.matrix("attn_v", {kv_heads * size, model.hidden()});
    model.norm("attn_q_norm", size);
    model.norm("attn_k_norm", size);
    model.matrix("attn_output", {model.hidden(), heads * size}, output_gain);
  }
};

struct Delta {
  static constexpr int64_t key_heads = 16, size = 128, convolution_width = 4;
  int64_t heads;

  void set_keys(ModelWriter& model) const {
    model.set_sizes({{"ssm.conv_kernel", convolution_width},
                     {"ssm.state_size", size},
                     {"ssm.group_count", key_heads},
                     {"ssm.time_step_rank", heads},
                     {"ssm.inner_size", heads * size}});
  }

  void write(ModelWriter& model) const {
    const int64_t channels = (2 * key_heads + heads) * size;
    model.matrix("attn_qkv", {channels, model.hidden()});
    model.matrix("attn_gate", {heads * size, model.hidden()});
    model.matrix("ssm_alpha", {heads, model.hidden()});
    model.matrix("ssm_beta", {heads, model.hidden()});
    model.floats("ssm_conv1d.weight", {channels, convolution_width}, 0, 0.5F);
    // Heads then remember from a few tokens to a thousand.
    model.floats("ssm_dt.bias", {heads}, -4, 1.5F);
    model.floats("ssm_a", {heads}, -1, 0.1F);
    model.norm("ssm_norm", size);
    model.matrix("ssm_out", {model.hidden(), heads * size}, output_gain);
  }
};

void set_expert_keys(ModelWriter& model, int64_t experts, int64_t size, int64_t used = 8) {
  model.set_sizes({{"feed_forward_length", size},
                   {"expert_feed_forward_length", size},
                   {"expert_count", experts},
                   {"expert_used_count", used}});
}

void write_qwen3(ModelWriter& model) {
  constexpr Attention attention{.heads = 32, .kv_heads = 4, .size = 128};
  constexpr int64_t experts = 128, size = 768;
  attention.set_keys(model);
  set_expert_keys(model, experts, size);
  model.each_layer([&](int64_t /*layer*/) {
    model.norm("attn_norm", model.hidden());
    attention.write(model);
    model.norm("ffn_norm", model.hidden());
    model.experts(experts, size);
  });
}

constexpr int64_t attention_interval = 4;

void set_hybrid_keys(ModelWriter& model, Attention attention, Delta delta) {
  attention.set_keys(model);
  delta.set_keys(model);
  model.set_sizes({{"full_attention_interval", attention_interval}, {"rope.dimension_count", 64}});
  model.set("rope.dimension_sections", std::vector<int32_t>{11, 11, 10, 0});
}

void write_experts_with_shared(ModelWriter& model, int64_t experts, int64_t size) {
  model.experts(experts, size);
  model.floats("ffn_gate_inp_shexp.weight", {model.hidden()}, 0,
               1 / std::sqrt(static_cast<float>(model.hidden())));
  model.dense(size, "_shexp");
}

void write_qwen35(ModelWriter& model, Attention attention, Delta delta,
                  const std::function<void()>& feed_forward) {
  set_hybrid_keys(model, attention, delta);
  model.each_layer([&](int64_t layer) {
    model.norm("attn_norm", model.hidden());
    if ((layer + 1) % attention_interval == 0 || layer == model.layers()) {
      attention.write(model);
    } else {
      delta.write(model);
    }
    model.norm("post_attention_norm", model.hidden());
    feed_forward();
  });
}

void write_qwen35_experts(ModelWriter& model) {
  constexpr int64_t experts = 256, size = 512;
  set_expert_keys(model, experts, size);
  model.set_sizes({{"expert_shared_feed_forward_length", size}});
  write_qwen35(model, {.heads = 16, .kv_heads = 2, .size = 256, .gated = true}, {.heads = 32},
               [&] { write_experts_with_shared(model, experts, size); });
}

void write_qwen35_dense(ModelWriter& model) {
  constexpr int64_t size = 17408;
  model.set_sizes({{"feed_forward_length", size}});
  write_qwen35(model, {.heads = 24, .kv_heads = 4, .size = 256, .gated = true}, {.heads = 48},
               [&] { model.dense(size); });
}

struct Streams {
  static constexpr int64_t count = 4, rank = 320;

  static void write(ModelWriter& model, const std::string& name, bool has_shares) {
    const int64_t width = count * model.hidden();
    model.norm(name + "_norm", width);
    model.matrix(name + "_down", {rank, width});
    model.matrix(name + "_up", {width, rank});
    if (has_shares) model.matrix(name + "_inject", {count, width});
  }
};

// The real table has 20 million rows for each head. A token reads as many rows of this one.
struct Ngrams {
  static constexpr int64_t heads = 16, head_rows = 65'521, size = 160, convolution_width = 4;

  static void write_table(ModelWriter& model) {
    model.set_sizes({{"ple.ngram_size", 3},
                     {"ple.heads_per_ngram", heads / 2},
                     {"ple.conv_kernel", convolution_width},
                     {"ple.eos_token_id", 248'044},
                     {"embedding_length_per_layer_input", size}});
    std::vector<uint64_t> offsets(heads);
    for (int64_t head = 0; head < heads; ++head) offsets[head] = head * head_rows;
    model.set("ple.layers", std::vector<int32_t>{0});
    model.set("ple.layer_multipliers", std::vector<uint64_t>{1'000'000'007, 998'244'353, 754'974'721});
    model.set("ple.head_offsets", offsets);
    model.set("ple.head_vocab_sizes", std::vector<uint64_t>(heads, head_rows));
    model.matrix("per_layer_token_embd", {heads * head_rows, size});
  }

  static void write(ModelWriter& model) {
    const int64_t width = Streams::count * model.hidden();
    model.matrix("ple_key", {width, heads * size});
    model.matrix("ple_value", {model.hidden(), heads * size}, output_gain);
    model.floats("ple_conv1d.weight", {width, convolution_width}, 0, output_gain);
    for (const char* name : {"ple_norm_key", "ple_norm_query", "ple_norm_conv"}) model.norm(name, width);
  }
};

void write_qwen4exp(ModelWriter& model) {
  constexpr Attention attention{.heads = 24, .kv_heads = 2, .size = 256, .gated = true};
  constexpr Delta delta{.heads = 48};
  constexpr int64_t experts = 512, size = 640, index_heads = 4, index_size = 128;
  set_expert_keys(model, experts, size, 10);
  set_hybrid_keys(model, attention, delta);
  model.set_sizes({{"expert_shared_feed_forward_length", size},
                   {"hyper_connection.count", Streams::count},
                   {"hyper_connection.low_rank", Streams::rank},
                   {"attention.indexer.head_count", index_heads},
                   {"attention.indexer.key_length", index_size},
                   {"attention.indexer.top_k", 2048}});
  std::vector<int32_t> block_tokens(model.layers());
  for (int64_t layer = attention_interval - 1; layer < model.layers(); layer += attention_interval)
    block_tokens[layer] = 4;
  model.set("attention.compress_ratios", block_tokens);
  Streams::write(model, "output_hc", false);
  Ngrams::write_table(model);
  model.each_layer([&](int64_t layer) {
    if (layer == 0) Ngrams::write(model);
    Streams::write(model, "hc_attn", true);
    if (block_tokens[layer] == 0) {
      delta.write(model);
    } else {
      attention.write(model);
      model.matrix("indexer.q_proj", {index_heads * index_size, model.hidden()});
      model.matrix("indexer.k_proj", {index_size, model.hidden()});
      model.norm("indexer.q_norm", index_size);
      model.norm("indexer.k_norm", index_size);
    }
    Streams::write(model, "hc_ffn", true);
    write_experts_with_shared(model, experts, size);
  });
}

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
  if (matrix == "nextn.eh_proj") return Type::q8_0;
  if (matrix == "ffn_down") return mixed(layer);
  if (matrix == "attn_qkv" || matrix == "ssm_out") return Type::q5_k;
  if (matrix == "ssm_alpha" || matrix == "ssm_beta") return Type::q8_0;
  return matrix == "attn_v" || matrix == "output" ? Type::q6_k : Type::q4_k;
}

Type qwen4exp_types(std::string_view matrix, int64_t /*layer*/) {
  if (matrix == "ffn_gate_inp" || matrix == "ssm_alpha" || matrix == "ssm_beta" ||
      matrix.ends_with("_inject"))
    return Type::f32;
  if (matrix.ends_with("_exps")) return Type::q2_0;
  // The rows of some of these are no multiple of 256.
  if (matrix.find("hc_") != std::string_view::npos || matrix.ends_with("_shexp") ||
      matrix == "per_layer_token_embd")
    return Type::q8_0;
  return matrix == "output" ? Type::q6_k : Type::q4_k;
}

}  // namespace

extern const ModelShape qwen3_30b_a3b{.name = "qwen3-30b-a3b",
                                      .architecture = "qwen3moe",
                                      .layers = 48,
                                      .hidden = 2048,
                                      .vocabulary = 151936,
                                      .context = 40960,
                                      .type_of = qwen3_types,
                                      .write = write_qwen3};

extern const ModelShape qwen35_35b_a3b{.name = "qwen3.5-35b-a3b",
                                       .architecture = "qwen35moe",
                                       .layers = 40,
                                       .hidden = 2048,
                                       .vocabulary = 248320,
                                       .context = 262144,
                                       .can_draft = true,
                                       .type_of = qwen35_expert_types,
                                       .write = write_qwen35_experts};

extern const ModelShape qwen35_27b{.name = "qwen3.5-27b",
                                   .architecture = "qwen35",
                                   .layers = 64,
                                   .hidden = 5120,
                                   .vocabulary = 248320,
                                   .context = 262144,
                                   .can_draft = true,
                                   .type_of = qwen35_dense_types,
                                   .write = write_qwen35_dense};

extern const ModelShape qwen38_flash_next{.name = "qwen3.8-flash-next",
                                          .architecture = "qwen4exp",
                                          .layers = 48,
                                          .hidden = 2560,
                                          .vocabulary = 248320,
                                          .context = 262144,
                                          .has_output_norm = false,
                                          .type_of = qwen4exp_types,
                                          .write = write_qwen4exp};

}  // namespace gatefuse::cli
