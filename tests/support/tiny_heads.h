// The small models with an MTP head.
#pragma once

#include <algorithm>

#include "support/tiny_language_model.h"

namespace gatefuse {

// The head is a third layer like the second.
inline TinyLanguageModel tiny_with_head(const std::string& architecture) {
  TinyLanguageModel tiny(architecture);
  constexpr int64_t hidden = TinyModel::hidden;
  const bool has_streams = architecture == "qwen4exp";
  // That of deepseek2 is in an old form, which has no head, so its first layer takes its place.
  const std::string model_layer = architecture == "deepseek2" ? "blk.0." : "blk.1.";
  if (architecture == "deepseek2")
    std::erase_if(tiny.tensors, [](const auto& entry) { return entry.first.starts_with("blk.1."); });
  for (const auto& [name, layout] : std::map(tiny.tensors)) {
    for (const char* layer : {"blk.1.", "blk.2."}) {
      if (name.starts_with(model_layer)) tiny.tensors[layer + name.substr(model_layer.size())] = layout;
    }
    if (name.starts_with("output_hc")) tiny.tensors["blk.2.nextn.hc_head" + name.substr(9)] = layout;
  }
  tiny.tensors["blk.2.nextn.eh_proj.weight"] = {Type::q8_0, {hidden, 2 * hidden}};
  tiny.tensors["blk.2.nextn.enorm.weight"] = {Type::f32, {hidden}};
  tiny.tensors["blk.2.nextn.hnorm.weight"] = {Type::f32, {has_streams ? 3 * hidden : hidden}};
  if (has_streams) tiny.set("attention.compress_ratios", std::vector<int32_t>{0, 4, 4});
  if (!has_streams && architecture != "qwen35")
    tiny.tensors["blk.2.nextn.shared_head_norm.weight"] = {Type::f32, {hidden}};
  if (architecture == "glm4moe") {
    for (const char* name : {"blk.2.nextn.embed_tokens.weight", "blk.2.nextn.shared_head_head.weight"})
      tiny.tensors[name] = {Type::q8_0, {TinyLanguageModel::vocabulary, hidden}};
  }
  tiny.set("block_count", 3U);
  tiny.set("nextn_predict_layers", 1U);
  return tiny;
}

// A dense Gemma 4 whose first layer has a window, or with `assists` its assistant.
inline TinyLanguageModel tiny_gemma4(bool assists = false) {
  constexpr int64_t hidden = TinyModel::hidden, size = TinyLanguageModel::size, narrow = hidden / 2;
  TinyLanguageModel tiny("gemma3");
  tiny.architecture = assists ? "gemma4-assistant" : "gemma4";
  tiny.keys.insert_or_assign("general.architecture", tiny.architecture);
  for (const auto& [key, value] : std::map(tiny.keys)) {
    if (key.starts_with("gemma3.") && !key.starts_with("gemma3.expert")) tiny.set(key.substr(7), value);
  }
  tiny.set("attention.sliding_window_pattern", std::vector<int32_t>{1, 0});
  for (const char* key : {"attention.key_length_swa", "attention.value_length_swa"})
    tiny.set(key, uint32_t{size});
  tiny.set("embedding_length_per_layer_input", 0U);
  tiny.tensors.erase("output.weight");
  for (const char* name : {"blk.0.layer_output_scale.weight", "blk.1.layer_output_scale.weight"})
    tiny.tensors[name] = {Type::f32, {1}};
  if (!assists) return tiny;

  std::erase_if(tiny.tensors, [](const auto& entry) {
    return entry.first.find("attn_k") != std::string::npos || entry.first.find("attn_v") != std::string::npos;
  });
  for (auto& [name, layout] : tiny.tensors) std::ranges::replace(layout.shape, hidden, narrow);
  tiny.tensors["nextn.pre_projection.weight"] = {Type::q8_0, {narrow, 2 * hidden}};
  tiny.tensors["nextn.post_projection.weight"] = {Type::q8_0, {hidden, narrow}};
  tiny.set("embedding_length", uint32_t{narrow});
  tiny.set("embedding_length_out", uint32_t{hidden});
  tiny.set("nextn_predict_layers", 2U);
  return tiny;
}

// Repeats the second layer, so that the head is a small part of the model.
inline TinyLanguageModel deepened(TinyLanguageModel tiny, uint32_t layers) {
  for (const auto& [name, layout] : std::map(tiny.tensors)) {
    if (name.starts_with("blk.2.nextn."))
      tiny.tensors[join_text("blk.", layers, name.substr(5))] = tiny.tensors.extract(name).mapped();
    for (uint32_t layer = 2; layer <= layers && name.starts_with("blk.1."); ++layer)
      tiny.tensors[join_text("blk.", layer, name.substr(5))] = layout;
  }
  tiny.set("block_count", layers + 1);
  return tiny;
}

// In F32, so that no engine rounds its activations, and with the keys that only llama.cpp asks for.
inline gguf::Writer comparable(TinyLanguageModel tiny) {
  for (auto& [name, layout] : tiny.tensors) layout.type = Type::f32;
  tiny.keys.insert_or_assign("tokenizer.ggml.model", std::string("none"));
  if (!tiny.architecture.starts_with("gemma4"))
    tiny.keys.erase(tiny.architecture + ".attention.sliding_window");
  // With a choice of experts, any rounding could decide a near tie.
  if (tiny.tensors.contains("blk.0.ffn_gate_inp.weight"))
    tiny.set("expert_used_count", uint32_t{TinyModel::experts});
  const bool is_latent = tiny.architecture == "deepseek2";
  for (const auto& [key, value] : std::map<std::string, uint32_t>{
           {"vocab_size", TinyLanguageModel::vocabulary},
           {"feed_forward_length", TinyModel::ffn},
           {"expert_feed_forward_length", TinyModel::ffn},
           {"expert_shared_feed_forward_length", TinyModel::shared_ffn},
           {"expert_shared_count", TinyModel::shared_ffn / TinyModel::ffn},
           {"attention.value_length", (is_latent ? 2 : 1) * TinyLanguageModel::size},
           {"full_attention_interval", 2}})
    tiny.set(key, value);
  if (is_latent) tiny.set("attention.head_count_kv", 1U);
  if (tiny.architecture == "qwen4exp") {  // its n-grams must be as wide as the model
    tiny.set("embedding_length_per_layer_input", uint32_t{TinyModel::hidden / 4});
    for (const char* name : {"per_layer_token_embd.weight", "blk.0.ple_key.weight", "blk.0.ple_value.weight"})
      tiny.tensors[name].shape[1] /= 2;
  }
  if (tiny.architecture.starts_with("qwen35") || tiny.architecture == "qwen4exp")
    tiny.set("rope.dimension_sections", std::vector<int32_t>{6, 5, 5, 0});
  if (!tiny.architecture.starts_with("gemma4")) return tiny.seeded();

  // Gemma's scores have no scale but the norm of its queries, and large ones would magnify any rounding.
  const std::array query_norms{"blk.0.attn_q_norm.weight", "blk.1.attn_q_norm.weight"};
  for (const char* name : query_norms) tiny.tensors.erase(name);
  gguf::Writer file = tiny.seeded();
  const auto add_constant = [&](const char* name, int64_t count, float value) {
    file.add_tensor(name, Type::f32, std::array{count}, [=](const gguf::Sink& sink) {
      const std::vector<float> values(count, value);
      sink(std::as_bytes(std::span(values)));
    });
  };
  for (const char* name : query_norms) add_constant(name, TinyLanguageModel::size, 0.2F);
  add_constant("rope_freqs.weight", TinyLanguageModel::size / 2, 2);
  return file;
}

// As the converter writes an mtp-*.gguf.
inline TinyLanguageModel only_the_head(TinyLanguageModel tiny) {
  std::erase_if(tiny.tensors, [](const auto& entry) {
    return entry.first.starts_with("blk.") && !entry.first.starts_with("blk.2.");
  });
  return tiny;
}

}  // namespace gatefuse
