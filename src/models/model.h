// A language model as a list of blocks, with the weights and the state that they have asked for.
#pragma once

#include "blocks/layer_embeddings.h"
#include "blocks/vocabulary.h"

namespace gatefuse::models {

struct DraftModel;

struct Model {
  std::string architecture;
  const gguf::File* file = nullptr;  // what the weights' views point into
  int layers = 0;
  int trained_context = 0;
  int64_t stream_columns =
      0;  // that the blocks keep in a token's row, after those of the embedding and the head
  weights::Catalog weights;
  state::Layout state;

  blocks::Embedding embedding;
  std::optional<blocks::LayerEmbeddings> layer_embeddings;
  std::vector<blocks::BlockPointer> blocks;
  blocks::Head head;

  blocks::BlockPointer join;  // in an MTP head, it takes the embedding's place
  std::shared_ptr<const DraftModel> drafter;
  bool finishes_all_tokens = false;  // also those whose logits are not wanted, since a head reads their rows

  int64_t hidden_size() const { return weights[embedding.table].columns(); }
  int64_t vocabulary() const { return weights[embedding.table].shape[0]; }
  int64_t draft_vocabulary() const;  // the tokens that it and its drafter both have
  bool is_recurrent() const { return state.is_recurrent(); }

  // A row for each token, which the blocks update. It is the first value of a step's program.
  Tensor take_rows(program::Program& program, int64_t tokens) const {
    return program.value(tokens, hidden_size() + stream_columns);
  }
  // Emits all but the head, and gives the head's input: a row for each of the step's outputs.
  Tensor emit_layers(const blocks::Pass& step) const;
  void emit_head(const blocks::Pass& pass, const Tensor& rows, const Tensor& logits) const;

  // The parts of emit_layers(), for a pass that goes through several GPUs.

  // The first block of each layer that writes state.
  std::vector<size_t> layer_starts() const;
  // Takes all values that pass from layer to layer, and gives the rows.
  Tensor take_values(blocks::Pass& pass) const;
  void emit_start(const blocks::Pass& pass, const Tensor& x) const;
  void emit_blocks(const blocks::Pass& pass, const Tensor& x, size_t first, size_t end) const;
  // From one of the layers' starts on.
  Tensor emit_rest(const blocks::Pass& step, const Tensor& x, size_t first) const;
};

}  // namespace gatefuse::models
