// All that the file of an architecture needs.
#pragma once

#include "blocks/adapters.h"
#include "blocks/attention.h"
#include "blocks/delta_rule.h"
#include "blocks/feed_forward.h"
#include "blocks/folding.h"
#include "blocks/join.h"
#include "blocks/latent_attention.h"
#include "blocks/short_convolution.h"
#include "models/model.h"

namespace gatefuse::models {

// Puts a model together, from its first block to its last. The embedding and the head need no mention.
class Composer {
 public:
  enum class Part {
    whole,
    head,       // only the layer after the last, which predicts further tokens (MTP)
    assistant,  // a head with a file and layers of its own
  };

  // A drafter's weights and state follow those of the model that it drafts for.
  explicit Composer(const gguf::File& file, const Model* target = nullptr, Part part = Part::whole,
                    std::span<const blocks::Lora> adapter = {});
  Composer(const Composer&) = delete;
  Composer& operator=(const Composer&) = delete;

  const weights::Reader& keys() const { return whole_.reader; }
  bool is_head() const { return part_ == Part::head; }
  blocks::Layer& whole() { return whole_; }
  std::span<blocks::Layer> layers() { return layers_; }
  blocks::Rope rope(blocks::RopeStyle style = {}) { return blocks::rope(whole_, style); }
  void add(blocks::BlockPointer block) { model_.blocks.push_back(std::move(block)); }
  void start_with(blocks::BlockPointer join) { model_.join = std::move(join); }
  // Each layer then needs a blocks::layer_embedding.
  void embed_for_each_layer(int64_t size) { model_.layer_embeddings.emplace(whole_, model_.layers, size); }
  // Widens each token's row for several residual streams, and makes the layers and the head bare.
  void keep_streams(int64_t count, int64_t columns);

  // Refuses any tensor that no block has read, since the model would be wrong without it.
  Model finish();
  Model finish_head(const Model& target);

  float embedding_scale = 1;  // beside the one that the file may give
  const char* head_norm = "output_norm";

 private:
  Part part_;
  int64_t streams_ = 0;
  Model model_;
  blocks::Folding folding_;
  blocks::Adapters adapters_;
  blocks::Layer whole_;  // stands for the tensors outside the layers
  std::vector<blocks::Layer> layers_;
};

struct Architecture {
  const char* name;  // as `general.architecture` has it
  // Without this, only its MoE layers can be run, one by one.
  void (*compose)(Composer& model) = nullptr;
  std::optional<blocks::ExpertStyle> experts;
  // Optional: throws for keys that would change the result, and that the blocks do not read.
  void (*refuse_variants)(const weights::Reader& keys) = nullptr;
  bool caps_logits = false;  // whether final_logit_softcapping applies; otherwise it is refused
};

}  // namespace gatefuse::models
