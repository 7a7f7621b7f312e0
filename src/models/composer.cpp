#include <algorithm>
#include <climits>

#include "models/architecture.h"

namespace gatefuse::models {
namespace {

constexpr int most_layers = 4096;

blocks::Layer whole_of(Model& model, blocks::Folding& folding) {
  const weights::Reader reader(*model.file, model.architecture);
  return {0,
          reader,
          model.weights,
          model.state,
          folding,
          reader.integer("embedding_length", 1, INT_MAX),
          reader.number("attention.layer_norm_rms_epsilon"),
          reader.multiplier("residual_scale")};
}

// Encoders of images and sound, a classifier and a draft head, which some files carry along.
bool is_beside_the_model(std::string_view tensor) {
  return std::ranges::any_of(std::array{"v.", "a.", "mm.", "cls.", "mtp."},
                             [&](const char* prefix) { return tensor.starts_with(prefix); });
}

}  // namespace

Composer::Composer(const gguf::File& file)
    : model_{std::string(file.text("general.architecture").value_or("")), &file},
      folding_(weights::Reader(file, model_.architecture), model_.weights),
      whole_(whole_of(model_, folding_)) {
  model_.trained_context = keys().integer("context_length", 1, INT_MAX);
  const int count = keys().integer("block_count", 1, most_layers);
  model_.layers = count - keys().integer("nextn_predict_layers", 0, count - 1, 0);
  for (int index = 0; index < model_.layers; ++index) {
    layers_.push_back({index, weights::Reader(file, model_.architecture, index), model_.weights, model_.state,
                       folding_, whole_.hidden_size, whole_.eps, whole_.residual_scale});
  }
}

void Composer::keep_streams(int64_t columns) {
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
  return std::move(model_);
}

}  // namespace gatefuse::models
