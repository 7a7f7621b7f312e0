#include <algorithm>
#include <climits>

#include "models/architecture.h"

namespace gatefuse::models {
namespace {

constexpr int most_layers = 4096;

Model start_of(const gguf::File& file, const Model* target) {
  Model model{std::string(file.text("general.architecture").value_or("")), &file};
  if (target == nullptr) return model;
  model.weights = target->weights;
  model.state = target->state;
  return model;
}

blocks::Layer whole_of(Model& model, blocks::Folding& folding, blocks::Adapters& adapters) {
  const weights::Reader reader(*model.file, model.architecture);
  return {0,
          reader,
          model.weights,
          model.state,
          folding,
          adapters,
          reader.integer("embedding_length", 1, INT_MAX),
          reader.number("attention.layer_norm_rms_epsilon"),
          reader.multiplier("residual_scale")};
}

// Encoders of images and sound, a classifier, a draft head and its shortlist, which some files carry along.
bool is_beside_the_model(std::string_view tensor) {
  return std::ranges::any_of(std::array{"v.", "a.", "mm.", "cls.", "mtp.", "masked_embd_"},
                             [&](const char* prefix) { return tensor.starts_with(prefix); });
}

}  // namespace

Composer::Composer(const gguf::File& file, const Model* target, Part part,
                   std::span<const blocks::Lora> adapter)
    : part_(part),
      model_(start_of(file, target)),
      folding_(weights::Reader(file, model_.architecture), model_.weights),
      adapters_(file, model_.weights, adapter),
      whole_(whole_of(model_, folding_, adapters_)) {
  model_.trained_context = keys().integer("context_length", 1, INT_MAX);
  const int count = keys().integer("block_count", 1, most_layers);
  const int trunk =
      part == Part::assistant ? count : count - keys().integer("nextn_predict_layers", 0, count - 1, 0);
  if (is_head() && trunk == count)
    keys().refuse_key("nextn_predict_layers", ": expected it to count the head, got 0");
  const int first = is_head() ? trunk : 0;
  model_.layers = is_head() ? 1 : trunk;
  for (int index = first; index < first + model_.layers; ++index) {
    layers_.push_back({index, weights::Reader(file, model_.architecture, index), model_.weights, model_.state,
                       folding_, adapters_, whole_.hidden_size, whole_.eps, whole_.residual_scale});
  }
}

void Composer::keep_streams(int64_t count, int64_t columns) {
  streams_ = count;
  model_.stream_columns = columns;
  whole_.is_bare = true;
  for (blocks::Layer& layer : layers_) layer.is_bare = true;
}

Model Composer::finish() {
  model_.embedding = blocks::read_embedding(whole_, embedding_scale);
  model_.head = blocks::read_head(whole_, model_.embedding, head_norm);
  for (const gguf::TensorInfo& tensor : model_.file->tensors()) {
    if (!tensor.name.starts_with("blk.") && !is_beside_the_model(tensor.name))
      whole_.reader.refuse_unread(tensor.name);
  }
  for (const blocks::Layer& layer : layers_) layer.reader.refuse_unread("");
  folding_.refuse_unapplied(model_.layers);
  adapters_.refuse_unapplied();
  return std::move(model_);
}

// It has the model's embedding, final norm and matrix of logits, unless it brings its own.
Model Composer::finish_head(const Model& target) {
  blocks::Layer& layer = layers_.front();
  const auto own_matrix = [&](const char* name) {
    return layer.reader.packed(name, {target.vocabulary(), layer.hidden_size}, weights::Need::optional);
  };
  model_.embedding = target.embedding;
  if (const Tensor table = own_matrix("nextn.embed_tokens.weight"))
    model_.embedding = {model_.weights.add(table)};
  start_with(blocks::join(layer, model_.embedding, streams_));
  model_.head = target.head;
  if (constexpr const char* norm = "nextn.shared_head_norm.weight"; layer.reader.has(norm))
    model_.head.norm = layer.floats(norm, {layer.hidden_size});
  if (const Tensor matrix = own_matrix("nextn.shared_head_head.weight")) {
    model_.head.matrix = model_.weights.add(matrix);
    model_.head.matrix_scale = model_.weights.add(layer.reader.scales("nextn.shared_head_head"));
    model_.head.transform = folding_.before(matrix);
  }
  layer.reader.refuse_unread("");
  return std::move(model_);
}

}  // namespace gatefuse::models
