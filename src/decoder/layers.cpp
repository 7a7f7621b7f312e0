#include "decoder/layers.h"

#include <climits>

#include "decoder/checksum.h"
#include "model/load.h"

namespace gatefuse::decoder {
namespace {

using model::Need;

constexpr int most_layers = 4096;

// The start of every tensor is enough to tell fine-tunings and quantizations apart.
uint64_t fingerprint_of(const gguf::File& file) {
  constexpr uint64_t sampled_bytes = 256;
  uint64_t sum = 0;
  for (const gguf::TensorInfo& tensor : file.tensors()) {
    const uint64_t name = checksum(std::as_bytes(std::span(tensor.name)));
    sum += checksum({tensor.data, std::min(tensor.bytes.value_or(0), sampled_bytes)}, name);
  }
  return sum;
}

// Throws unless the size suits the kernels.
void require_step(const model::LayerReader& reader, const char* key, int64_t size, int step, int most) {
  if (size <= 0 || size % step != 0 || size > most) {
    reader.refuse_key(key, join_text(": expected heads whose size is a multiple of ", step, " up to ", most,
                                     ", got ", size));
  }
}

void require_groups(const model::LayerReader& reader, const char* key, int64_t groups, int64_t heads) {
  if (heads % groups != 0)
    reader.refuse_key(key, join_text(": expected a divisor of the ", heads, " heads, got ", groups));
}

}  // namespace

LayerBuilder::LayerBuilder(const gguf::File& file, const Model& model, int number)
    : index(number),
      reader(file, model.architecture, number),
      file_(file),
      model_(model),
      hidden_(model.hidden_size()) {
  layer_.norm = reader.floats("attn_norm.weight", {hidden_}, Need::required);
}

Projection LayerBuilder::projection(const std::string& name, int64_t rows, int64_t columns) {
  const Tensor weight = reader.packed(name + ".weight", {rows, columns});
  return {weight, reader.floats(name + ".bias", {weight.shape[0]}, Need::optional)};
}

void LayerBuilder::attention(AttentionStyle style) {
  AttentionMixer mixer{.window = style.window, .gated = style.gated};
  const int heads = reader.integer("attention.head_count", 1, INT16_MAX);
  const int size = reader.head_size();
  mixer.heads = heads;
  mixer.kv_heads = reader.integer("attention.head_count_kv", 1, heads, heads);
  mixer.size = reader.integer("attention.value_length", size, size, size);
  require_groups(reader, "attention.head_count_kv", mixer.kv_heads, heads);
  require_step(reader, "attention.key_length", size, head_size_step, max_head_size);
  if (const float scale = reader.number("attention.scale", 0); scale != 0) mixer.scale = scale;

  const int64_t q_rows = (style.gated ? 2 : 1) * mixer.heads * size;
  const int64_t k_rows = mixer.kv_heads * size;
  if (reader.has("attn_qkv.weight")) {
    layer_.inputs = {projection("attn_qkv", q_rows + 2 * k_rows, hidden_)};
  } else {
    layer_.inputs = {projection("attn_q", q_rows, hidden_), projection("attn_k", k_rows, hidden_),
                     projection("attn_v", k_rows, hidden_)};
  }
  if (style.head_norms) {
    mixer.q_norm = reader.floats("attn_q_norm.weight", {size}, Need::required);
    mixer.k_norm = reader.floats("attn_k_norm.weight", {size}, Need::required);
  }
  if (style.sinks) mixer.sinks = reader.floats("attn_sinks.weight", {heads}, Need::required);
  layer_.output = projection("attn_output", hidden_, mixer.heads * size);
  layer_.mixer = mixer;
}

void LayerBuilder::gated_delta() {
  DeltaMixer mixer;
  mixer.heads = reader.integer("ssm.time_step_rank", 1, INT16_MAX);
  mixer.key_heads = reader.integer("ssm.group_count", 1, INT16_MAX);
  mixer.key_size = reader.integer("ssm.state_size", 1, INT_MAX);
  mixer.value_size = reader.integer("ssm.inner_size", 1, INT_MAX) / mixer.heads;
  require_groups(reader, "ssm.group_count", mixer.key_heads, mixer.heads);
  require_step(reader, "ssm.state_size", mixer.key_size, delta_head_step, largest_delta_head);
  require_step(reader, "ssm.inner_size", mixer.value_size, delta_head_step, largest_delta_head);
  const int64_t values = mixer.heads * mixer.value_size;
  std::vector<Projection>& inputs = layer_.inputs;
  if (reader.has("attn_qkv_gate.weight")) {
    inputs = {projection("attn_qkv_gate", mixer.channels() + values, hidden_)};
  } else {
    inputs = {projection("attn_qkv", mixer.channels(), hidden_), projection("attn_gate", values, hidden_)};
  }
  if (reader.has("ssm_beta_alpha.weight")) {
    const auto [weight, bias] = projection("ssm_beta_alpha", 2 * mixer.heads, hidden_);
    for (const int64_t first : {mixer.heads, int64_t{0}})
      inputs.push_back(
          {weight.slice(0, first, mixer.heads), bias ? bias.slice(0, first, mixer.heads) : bias});
  } else {
    for (const char* name : {"ssm_alpha", "ssm_beta"})
      inputs.push_back(projection(name, mixer.heads, hidden_));
  }
  const int width = reader.integer("ssm.conv_kernel", 2, widest_convolution);
  mixer.convolution = reader.floats("ssm_conv1d.weight", {mixer.channels(), width}, Need::required);
  mixer.decay_bias = reader.floats("ssm_dt.bias", {mixer.heads}, Need::required);
  mixer.decay_scale = reader.floats("ssm_a", {mixer.heads}, Need::required);
  mixer.norm = reader.floats("ssm_norm.weight", {mixer.value_size}, Need::required);
  layer_.output = projection("ssm_out", hidden_, values);
  layer_.mixer = mixer;
}

void LayerBuilder::experts() { layer_.block = model::read_moe_block(file_, reader, index); }

void LayerBuilder::dense(const std::string& norm) {
  const auto bank = [](const Tensor& tensor) { return tensor ? tensor.repeat(0, 1) : Tensor{}; };
  const Projection gate = projection("ffn_gate", Checker::any, hidden_);
  const Projection up = projection("ffn_up", gate.weight.shape[0], hidden_);
  const Projection down = projection("ffn_down", hidden_, gate.weight.shape[0]);
  model::MoeBlock& block = layer_.block;
  block.norm_weight = reader.floats(norm + ".weight", {hidden_}, Need::required);
  block.eps = model_.eps;
  block.residual_scale = model_.residual_scale;
  // A lone expert has weight 1, whatever the router holds.
  block.weights = {.router = bank(block.norm_weight),
                   .routing = {.top_k = 1},
                   .experts = {{bank(gate.weight), bank(up.weight), bank(gate.bias), bank(up.bias)},
                               bank(down.weight),
                               bank(down.bias)}};
}

Layer LayerBuilder::finish() {
  reader.refuse_unread("");
  return std::move(layer_);
}

Model read_layers(const gguf::File& file, RotationStyle rotation,
                  const std::function<void(LayerBuilder&)>& build) {
  Model model{.architecture = std::string(file.text("general.architecture").value_or("")),
              .fingerprint = file.has_data() ? fingerprint_of(file) : 0,
              .file = &file};
  model::LayerReader reader(file, model.architecture);
  const int hidden = reader.integer("embedding_length", 1, INT_MAX);
  model.trained_context = reader.integer("context_length", 1, INT_MAX);
  model.eps = reader.number("attention.layer_norm_rms_epsilon");
  model.embedding_scale = reader.multiplier("embedding_scale");
  model.residual_scale = reader.multiplier("residual_scale");
  model.logit_scale = 1 / reader.multiplier("logit_scale");
  model.embedding = reader.packed("token_embd.weight", {Checker::any, hidden});
  model.output_norm = reader.floats("output_norm.weight", {hidden}, Need::required);
  model.output = reader.packed("output.weight", {model.vocabulary(), hidden}, Need::optional);
  if (!model.output) model.output = model.embedding;
  model.rotation = read_rotation(file, reader, model.architecture, rotation);
  for (const char* prefix : {"rope_", "output", "token_"}) reader.refuse_unread(prefix);

  const int blocks = reader.integer("block_count", 1, most_layers);
  const int layers = blocks - reader.integer("nextn_predict_layers", 0, blocks - 1, 0);
  for (int index = 0; index < layers; ++index) {
    LayerBuilder builder(file, model, index);
    build(builder);
    model.layers.push_back(builder.finish());
  }
  return model;
}

}  // namespace gatefuse::decoder
