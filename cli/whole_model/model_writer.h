// What a shape writes its keys and its random tensors with.
#pragma once

#include <memory>

#include "gguf/writer.h"
#include "synthetic/random.h"
#include "whole_model/model_shapes.h"

namespace gatefuse::cli {

// Layers add little to a token, so tokens stay unlike each other and spread over the experts.
inline constexpr float output_gain = 0.1F;

class ModelWriter {
 public:
  using Sizes = std::vector<int64_t>;

  ModelWriter(gguf::Writer& file, const ModelShape& shape, int64_t layers, bool drafts);

  int64_t layers() const { return layers_; }  // may be fewer than the shape's
  int64_t hidden() const { return shape_.hidden; }

  // Keys are named without the architecture's prefix.
  void set(const char* key, gguf::OwnedValue value);
  void set_sizes(std::initializer_list<std::pair<const char*, int64_t>> sizes);

  void ends();  // the embedding and the head
  // Calls `write` for each layer, and then for an MTP head. The tensors that it adds are that layer's.
  void each_layer(const std::function<void(int64_t layer)>& write);

  // These add NAME.weight. A matrix multiplies the size of its input by the gain.
  void matrix(const std::string& name, const Sizes& sizes, float gain = 1);
  void norm(const std::string& name, int64_t size, float weight = 1);
  void floats(const std::string& whole_name, const Sizes& sizes, float mean, float deviation);

  void dense(int64_t size, const std::string& suffix = "");  // ffn_gate, ffn_up and ffn_down
  void experts(int64_t count, int64_t size);                 // the router and the three banks

 private:
  class RowSource;

  gguf::Writer& file_;
  const ModelShape& shape_;
  int64_t layers_;
  bool drafts_;
  int64_t layer_ = 0;
  std::string prefix_;
  std::shared_ptr<RowSource> source_;
  synthetic::Random random_{2};
};

}  // namespace gatefuse::cli
