// Grouped-query attention (GQA) with RoPE, over a paged KV cache.
#pragma once

#include "blocks/block.h"
#include "blocks/rope.h"

namespace gatefuse::blocks {

struct KvCache {
  state::PartId keys;
  state::PartId values;
  int layer;  // that writes it
};

// For a layer whose cache later ones will read.
KvCache kv_cache(Layer& layer, int64_t window);

// Decides which keys each query sees, from the block's input x. It emits the call, or others in its place.
class KeyChoice {
 public:
  KeyChoice() = default;
  KeyChoice(const KeyChoice&) = delete;
  KeyChoice& operator=(const KeyChoice&) = delete;
  virtual ~KeyChoice() = default;

  virtual void emit(const Pass& pass, const Tensor& x, const CachedAttention& dense) const = 0;
};

struct AttentionStyle {
  Rope rope;
  int64_t window = 0;  // how many tokens a query sees; 0 for all
  bool head_norms = false;
  bool whole_norms = false;     // of Q and of K, each over all its heads
  bool value_norm = false;      // of each head, without a weight
  bool keys_as_values = false;  // K's projection serves V too, where the file has none for it
  bool sinks = false;
  bool gated = false;          // in Q, each head is followed by the logits of its output's gate
  std::optional<float> scale;  // of the scores, unless the file has one; by default 1 / sqrt(head size)
  const char* norm_after = nullptr;
  std::optional<KvCache> cache;  // by default a new one; with that of an earlier layer, it projects only Q
  std::shared_ptr<const KeyChoice> key_choice;  // optional
};

BlockPointer attention(Layer& layer, const AttentionStyle& style);

// Whether the layer has a window. Unless the file has a pattern, all do but the last of each `period`.
bool is_windowed(const weights::Reader& reader, int layer, int period);

}  // namespace gatefuse::blocks
