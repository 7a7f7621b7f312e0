// A small MoE model as plain lists of keys and tensors, which a test edits before it writes them.
#pragma once

#include <map>

#include "base/error.h"
#include "gguf/writer.h"

namespace gatefuse {

struct TinyModel {
  static constexpr int64_t hidden = 64, ffn = 32, shared_ffn = 96, experts = 8;
  struct Layout {
    Type type;
    std::vector<int64_t> shape;
  };
  using Fill = std::function<void(const Tensor&)>;

  std::string architecture;
  std::map<std::string, gguf::OwnedValue> keys;
  std::map<std::string, Layout> tensors;

  // With the tensors that real files of this architecture have in each layer.
  explicit TinyModel(std::string name, uint32_t layers = 1) : architecture(std::move(name)) {
    keys.emplace("general.architecture", architecture);
    set("block_count", layers);
    set("embedding_length", uint32_t{hidden});
    set("expert_count", uint32_t{experts});
    set("expert_used_count", 2U);
    set("attention.layer_norm_rms_epsilon", 1e-5F);
    for (uint32_t layer = 0; layer < layers; ++layer) add_layer(join_text("blk.", layer, "."));
  }

  void set(const std::string& key, const gguf::OwnedValue& value) {
    keys.insert_or_assign(architecture + "." + key, value);
  }

  void merge_banks() {
    tensors.erase("blk.0.ffn_gate_exps.weight");
    tensors.erase("blk.0.ffn_up_exps.weight");
    tensors["blk.0.ffn_gate_up_exps.weight"] = {Type::q8_0, {experts, 2 * ffn, hidden}};
  }

  // Tensors are zero unless `fill` writes them.
  gguf::Writer writer(const Fill& fill = {}, uint32_t version = 3) const {
    gguf::Writer file(version);
    for (const auto& [key, value] : keys) file.set(key, value);
    for (const auto& [name, layout] : tensors) {
      const Tensor planned = Tensor::dense(nullptr, layout.type, layout.shape);
      file.add_tensor(name, layout.type, layout.shape, [planned, fill](const gguf::Sink& sink) {
        std::vector<std::byte> bytes(planned.bytes());
        Tensor view = planned;
        view.data = bytes.data();
        if (fill) fill(view);
        sink(bytes);
      });
    }
    return file;
  }

 private:
  bool is_one_of(const std::set<std::string>& names) const { return names.contains(architecture); }

  void add_layer(const std::string& prefix) {
    const auto add = [&](const char* name, Type type, std::vector<int64_t> shape) {
      tensors[prefix + name] = {type, std::move(shape)};
    };
    const bool post_attention = is_one_of({"qwen35moe", "qwen3next", "gpt-oss", "glm4moe"});
    if (architecture != "qwen4exp")
      add(post_attention ? "post_attention_norm.weight" : "ffn_norm.weight", Type::f32, {hidden});
    add("ffn_gate_inp.weight", Type::f32, {experts, hidden});
    add("ffn_gate_exps.weight", Type::mxfp4, {experts, ffn, hidden});
    add("ffn_up_exps.weight", Type::mxfp4, {experts, ffn, hidden});
    add("ffn_down_exps.weight", Type::q5_0, {experts, hidden, ffn});
    if (architecture == "gpt-oss") {
      add("ffn_gate_inp.bias", Type::f32, {experts});
      add("ffn_gate_exps.bias", Type::f32, {experts, ffn});
      add("ffn_up_exps.bias", Type::f32, {experts, ffn});
      add("ffn_down_exps.bias", Type::f32, {experts, hidden});
    }
    if (is_one_of({"qwen2moe", "qwen35moe", "qwen3next", "qwen4exp", "deepseek2", "glm4moe"})) {
      add("ffn_gate_shexp.weight", Type::q8_0, {shared_ffn, hidden});
      add("ffn_up_shexp.weight", Type::q8_0, {shared_ffn, hidden});
      add("ffn_down_shexp.weight", Type::mxfp4, {hidden, shared_ffn});
    }
    if (is_one_of({"qwen2moe", "qwen35moe", "qwen3next", "qwen4exp"}))
      add("ffn_gate_inp_shexp.weight", Type::f32, {hidden});
    if (is_one_of({"deepseek2", "glm4moe"})) add("exp_probs_b.bias", Type::f32, {experts});
  }
};

}  // namespace gatefuse
