#include "decoder/buffers.h"

#include "decoder/rotation.h"
#include "decoder/step_shape.h"

namespace gatefuse::decoder {

Buffers::Buffers(const Model& model, const Capacity& capacity, const Allocate& allocate) {
  const auto take = [&](Type type, std::initializer_list<int64_t> shape) {
    Tensor tensor = Tensor::dense(nullptr, type, shape);
    tensor.data = allocate(tensor.bytes());
    return tensor;
  };
  const int64_t slots = capacity.sequences;
  int64_t panel_width = 0;
  int64_t mixed_width = model.hidden_size();
  int64_t key_heads = 0;
  for (const Layer& layer : model.layers) {
    panel_width = std::max(panel_width, layer.panel_width());
    if (const auto* delta = std::get_if<DeltaMixer>(&layer.mixer)) {
      key_heads = std::max(key_heads, delta->key_heads);
      mixed_width = std::max(mixed_width, delta->heads * delta->value_size);
      states.push_back({take(Type::f32, {slots, delta->convolution.columns() - 1, delta->channels()}),
                        take(Type::f32, {slots, delta->heads, delta->key_size, delta->value_size})});
    } else {
      const auto& attention = std::get<AttentionMixer>(layer.mixer);
      mixed_width = std::max(mixed_width, attention.heads * attention.size);
      const auto cache = [&] {
        return take(Type::f16, {slots, capacity.context, attention.kv_heads, attention.size});
      };
      states.push_back({cache(), cache()});
    }
  }
  const int64_t tokens = capacity.chunk_tokens;
  indices =
      take(Type::i32, {StepShape{capacity.chunk_tokens, capacity.sequences, capacity.chunk_tokens}.size()});
  x = take(Type::f32, {tokens, model.hidden_size()});
  panel = take(Type::f32, {tokens, panel_width});
  mixed = take(Type::f32, {tokens, capacity.fused ? mixed_width : panel_width});
  // With fused layers it is used only before the first and after the last.
  normed = capacity.fused ? Tensor::dense(mixed.data, Type::f32, {tokens, model.hidden_size()})
                          : take(Type::f32, {tokens, model.hidden_size()});
  logits = take(Type::f32, {capacity.logit_rows(), model.vocabulary()});
  counters = take(Type::i32, {slots * key_heads});
  angles = take(Type::f32, {capacity.context, 2, std::ssize(model.rotation.frequencies)});
  embedding_scale = take(Type::f32, {1});
  residual_scale = take(Type::f32, {model.hidden_size()});
}

void upload_constants(const Buffers& buffers, const Model& model, Device& device) {
  const auto upload = [&](const Tensor& tensor, const std::vector<float>& values) {
    device.upload(tensor.data, values.data(), tensor.bytes(), nullptr);
  };
  upload(buffers.counters, std::vector<float>(buffers.counters.columns()));
  upload(buffers.angles, rotation_table(model.rotation, buffers.angles.shape[0]));
  upload(buffers.embedding_scale, {model.embedding_scale});
  upload(buffers.residual_scale, std::vector(model.hidden_size(), model.residual_scale));
}

}  // namespace gatefuse::decoder
