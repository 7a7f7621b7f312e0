// Weights with a Hadamard transform folded in, which a file's prism.hadamard keys name. Their input needs the
// same transform.
#pragma once

#include <map>

#include "blocks/block.h"

namespace gatefuse::blocks {

// What one weight's input needs. For a weight that is not folded, that is nothing.
struct Transform {
  int block_size = 0;
  weights::Id<Tensor> signs;  // optional
  // Unless 0, the input has value heads in tiled order, which were folded in groups by key head.
  int64_t key_heads = 0;
  int64_t value_heads = 0;

  explicit operator bool() const { return block_size != 0; }
  // Adds the call, with the transform between its norm and its weights.
  void emit(const Pass& pass, Linear call) const;
  void emit_inverse(const Pass& pass, const Tensor& rows) const;  // in place
};

class Folding {
 public:
  // Refuses any key that it does not understand. The signs become constants of the catalog.
  Folding(const weights::Reader& keys, weights::Catalog& catalog);

  // These take the file's own views, or parts of them.
  Transform before(const Tensor& weight);
  MoeFolds before(const MoeWeights& layer);
  Transform after_lookup() const { return lookup_; }  // of the embedding's rows

  // Refuses a folded weight of these layers that no block has asked about.
  void refuse_unapplied(int layers) const;

 private:
  struct Folded {
    std::string_view name;
    const std::byte* end;
    Transform transform;
    bool is_applied = false;
  };

  void read_signs();
  void read_embedding(bool is_tied);
  Transform transform_of(const char* key, std::string_view name) const;
  void add(std::string_view name, const Transform& transform);
  Folded* find(const Tensor& weight);

  const gguf::File& file_;
  weights::Catalog& catalog_;
  int block_size_ = 0;
  std::map<int64_t, weights::Id<Tensor>> signs_;  // by width
  std::map<const std::byte*, Folded> folded_;     // by where they start
  Transform lookup_;
};

bool is_folded(const gguf::File& file);

}  // namespace gatefuse::blocks
