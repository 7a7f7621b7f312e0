// A small whole model of each architecture that the engine runs, with seeded weights.
#pragma once

#include <cmath>

#include "support/tiny_model.h"
#include "synthetic/weights.h"

namespace gatefuse {

struct TinyLanguageModel : TinyModel {
  static constexpr int64_t vocabulary = 300, heads = 4, kv_heads = 2, size = 32;

  explicit TinyLanguageModel(const std::string& name) : TinyModel(name, is_dense(name) ? 0 : 2) {
    set("block_count", 2U);
    set("context_length", 96U);
    set("attention.head_count", uint32_t{heads});
    set("attention.head_count_kv", uint32_t{kv_heads});
    set("attention.key_length", uint32_t{size});
    set("attention.sliding_window", 5U);
    tensors["token_embd.weight"] = {Type::q8_0, {vocabulary, hidden}};
    tensors[name == "lfm2moe" ? "token_embd_norm.weight" : "output_norm.weight"] = {Type::f32, {hidden}};
    if (name == "gemma3") set("attention.sliding_window_pattern", 2U);
    if (name == "glm4moe") set("rope.dimension_count", uint32_t{size / 2});
    if (name == "granitemoe") {
      set("embedding_scale", 3.0F);
      set("residual_scale", 0.5F);
    } else {
      tensors["output.weight"] = {Type::q8_0, {vocabulary, hidden}};
    }
    for (const char* layer : {"blk.0.", "blk.1."}) {
      prefix_ = layer;
      add("attn_norm.weight", {hidden});
      if (is_dense(name)) add_dense();
      if (is_gated() && prefix_ == "blk.0.") {
        add_delta();
      } else if (name == "lfm2moe" && prefix_ == "blk.0.") {
        add_short_convolution();
      } else if (name == "deepseek2") {
        add_latent_attention();
      } else {
        add_attention();
      }
    }
    if (name == "gemma4") add_gemma4();
    if (name == "qwen4exp") add_qwen4exp();
  }

  gguf::Writer seeded(uint64_t seed = 1) const {
    return writer([random = std::make_shared<synthetic::Random>(seed)](const Tensor& tensor) {
      // One vector, the decay's scale, must be negative, and the others may as well.
      if (tensor.rank == 1) return synthetic::fill_gaussian(tensor, *random, 0.1F, -1);
      synthetic::fill_weights(tensor, *random, 1 / std::sqrt(static_cast<float>(tensor.columns())));
    });
  }

 private:
  static bool is_dense(const std::string& name) {
    return name == "qwen3" || name == "qwen35" || name == "gemma3";
  }

  bool is_gated() const {
    return architecture.starts_with("qwen35") || architecture == "qwen3next" || architecture == "qwen4exp";
  }

  void add(const std::string& name, std::vector<int64_t> shape, Type type = Type::q8_0) {
    const bool is_vector = shape.size() == 1;
    tensors[prefix_ + name] = {is_vector ? Type::f32 : type, std::move(shape)};
  }

  void add_attention() {
    add("attn_q.weight", {(is_gated() ? 2 : 1) * heads * size, hidden});
    add("attn_k.weight", {kv_heads * size, hidden});
    add("attn_v.weight", {kv_heads * size, hidden}, Type::q5_0);
    add("attn_output.weight", {hidden, heads * size});
    if (architecture == "olmoe") {
      add("attn_q_norm.weight", {heads * size});
      add("attn_k_norm.weight", {kv_heads * size});
    } else if (architecture.starts_with("qwen3") || is_gated() || architecture.starts_with("gemma") ||
               architecture == "lfm2moe") {
      add("attn_q_norm.weight", {size});
      add("attn_k_norm.weight", {size});
    } else if (architecture == "gpt-oss") {
      add("attn_sinks.weight", {heads});
    } else if (architecture == "qwen2moe") {
      add("attn_q.bias", {heads * size});
      add("attn_k.bias", {kv_heads * size});
    }
  }

  // The second layer is as in older files, and its queries have no low rank.
  void add_latent_attention() {
    constexpr int64_t latent = 64, rank = 96;
    set("attention.key_length", uint32_t{latent + size});
    set("attention.key_length_mla", uint32_t{2 * size});
    set("attention.value_length_mla", uint32_t{size});
    set("attention.kv_lora_rank", uint32_t{latent});
    set("attention.q_lora_rank", uint32_t{rank});
    set("rope.dimension_count", uint32_t{size});
    add("attn_kv_a_mqa.weight", {latent + size, hidden});
    add("attn_kv_a_norm.weight", {latent});
    add("attn_output.weight", {hidden, heads * size});
    if (prefix_ == "blk.1.") {
      add("attn_q.weight", {heads * 2 * size, hidden});
      return add("attn_kv_b.weight", {heads * 2 * size, latent});
    }
    add("attn_q_a.weight", {rank, hidden});
    add("attn_q_a_norm.weight", {rank});
    add("attn_q_b.weight", {heads * 2 * size, rank});
    add("attn_k_b.weight", {heads, latent, size}, Type::q5_0);
    add("attn_v_b.weight", {heads, size, latent});
  }

  void add_delta() {
    constexpr int64_t channels = (2 * kv_heads + heads) * size;
    set("ssm.time_step_rank", uint32_t{heads});
    set("ssm.group_count", uint32_t{kv_heads});
    set("ssm.state_size", uint32_t{size});
    set("ssm.inner_size", uint32_t{heads * size});
    set("ssm.conv_kernel", 4U);
    add("attn_qkv.weight", {channels, hidden});
    add("attn_gate.weight", {heads * size, hidden});
    if (architecture == "qwen3next") {
      add("ssm_ba.weight", {2 * heads, hidden});
    } else {
      add("ssm_alpha.weight", {heads, hidden});
      add("ssm_beta.weight", {heads, hidden});
    }
    add("ssm_conv1d.weight", {channels, 4}, Type::f32);
    add("ssm_dt.bias", {heads});
    add("ssm_a", {heads});
    add("ssm_norm.weight", {size});
    add("ssm_out.weight", {hidden, heads * size});
  }

  void add_short_convolution() {
    set("attention.head_count_kv", std::vector<int32_t>{0, kv_heads});
    set("shortconv.l_cache", 3U);
    add("shortconv.in_proj.weight", {3 * hidden, hidden});
    add("shortconv.conv.weight", {hidden, 3}, Type::f32);
    add("shortconv.out_proj.weight", {hidden, hidden});
  }

  // What its forms have between them. Layer 0 takes K for V, and layer 1 reads its cache.
  void add_gemma4() {
    constexpr int64_t embedded = 32;
    set("attention.key_length", uint32_t{2 * size});
    set("attention.key_length_swa", uint32_t{size});
    set("attention.shared_kv_layers", 1U);
    set("embedding_length_per_layer_input", uint32_t{embedded});
    set("final_logit_softcapping", 2.0F);
    prefix_ = "";
    add("per_layer_token_embd.weight", {vocabulary, 2 * embedded});
    add("per_layer_model_proj.weight", {2 * embedded, hidden}, Type::bf16);
    add("per_layer_proj_norm.weight", {embedded});
    for (const char* name : {"0.attn_v", "1.attn_k", "1.attn_v", "1.attn_k_norm"})
      tensors.erase(join_text("blk.", name, ".weight"));
    for (const char* layer : {"blk.0.", "blk.1."}) {
      prefix_ = layer;
      add_dense();
      for (const char* name : {"post_ffw_norm.weight", "post_ffw_norm_1.weight", "post_ffw_norm_2.weight",
                               "pre_ffw_norm_2.weight", "post_norm.weight", "ffn_gate_inp.scale"})
        add(name, {hidden});
      add("inp_gate.weight", {embedded, hidden});
      add("proj.weight", {hidden, embedded});
      add("layer_output_scale.weight", {1});
    }
  }

  // Layer 0 starts with the n-grams, and has its connections' tensors apart. Layer 1 sees 16 keys and a
  // block.
  void add_qwen4exp() {
    constexpr int64_t streams = 3, width = streams * hidden, rank = 32, index_size = 64;
    set("hyper_connection.count", uint32_t{streams});
    set("hyper_connection.low_rank", uint32_t{rank});
    prefix_ = "";
    for (const char* name : {"output_norm.weight", "blk.0.attn_norm.weight", "blk.1.attn_norm.weight"})
      tensors.erase(name);
    for (const std::string name :
         {"output_hc", "blk.0.hc_attn", "blk.0.hc_ffn", "blk.1.hc_attn", "blk.1.hc_ffn"}) {
      add(name + "_norm.weight", {width});
      add(name + "_up.weight", {width, rank});
      if (name.starts_with("blk.1.")) {
        add(name + "_down_inject.weight", {rank + streams, width});
      } else {
        add(name + "_down.weight", {rank, width});
      }
      if (name.starts_with("blk.0.")) add(name + "_inject.weight", {streams, width}, Type::f32);
    }

    set("attention.compress_ratios", std::vector<int32_t>{0, 4});
    set("attention.indexer.head_count", uint32_t{heads});
    set("attention.indexer.key_length", uint32_t{index_size});
    set("attention.indexer.top_k", 16U);
    add("blk.1.indexer.q_proj.weight", {heads * index_size, hidden});
    add("blk.1.indexer.k_proj.weight", {index_size, hidden}, Type::bf16);
    add("blk.1.indexer.q_norm.weight", {index_size});
    add("blk.1.indexer.k_norm.weight", {index_size});

    set("ple.layers", std::vector<int32_t>{0});
    set("ple.ngram_size", 3U);
    set("ple.heads_per_ngram", 2U);
    set("ple.conv_kernel", 4U);
    set("ple.eos_token_id", 7U);
    set("ple.layer_multipliers", std::vector<uint64_t>{23703573157769, 20109073645365, 8052911324071});
    set("ple.head_offsets", std::vector<uint64_t>{0, 53, 112, 173});
    set("ple.head_vocab_sizes", std::vector<uint64_t>{53, 59, 61, 67});
    set("embedding_length_per_layer_input", uint32_t{size});
    add("per_layer_token_embd.weight", {256, size});
    add("blk.0.ple_key.weight", {width, 4 * size});
    add("blk.0.ple_value.weight", {hidden, 4 * size});
    add("blk.0.ple_conv1d.weight", {width, 4}, Type::f16);
    for (const char* name : {"key", "query", "conv"})
      add(join_text("blk.0.ple_norm_", name, ".weight"), {width});
  }

  void add_dense() {
    if (architecture != "qwen35") add("ffn_norm.weight", {hidden});
    if (architecture != "qwen3") add("post_attention_norm.weight", {hidden});
    if (architecture == "gemma3") add("post_ffw_norm.weight", {hidden});
    add("ffn_gate.weight", {ffn, hidden});
    add("ffn_up.weight", {ffn, hidden});
    add("ffn_down.weight", {hidden, ffn});
  }

  std::string prefix_;
};

}  // namespace gatefuse
