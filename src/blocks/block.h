// A block is one part of a layer. It reads its own weights, asks for its own state and emits its own
// operators.
#pragma once

#include <memory>

#include "device/device.h"
#include "program/program.h"
#include "state/memory.h"
#include "weights/catalog.h"
#include "weights/reader.h"

namespace gatefuse::blocks {

class Adapters;
class Folding;

// What a block is made from. Every error names the key or the tensor.
struct Layer {
  int index;
  weights::Reader reader;
  weights::Catalog& weights;
  state::Layout& state;
  Folding& folding;
  Adapters& adapters;
  int64_t hidden_size;
  float eps;
  float residual_scale;
  // Its blocks neither normalize x nor add to it, but replace it with their result.
  bool is_bare = false;

  // NAME.weight and, if the file has them, NAME.bias and NAME.scale.
  Projection projection(const std::string& name, int64_t rows, int64_t columns);
  weights::Id<Tensor> floats(const std::string& name, Checker::Shape shape);
  // Throw unless the kernels can serve these heads.
  void require_head_size(const char* key, int64_t size, int step, int most) const;
  void require_groups(const char* key, int64_t groups, int64_t heads) const;
};

// The i32 arrays that tell the device which tokens a step has. The tokens of a sequence lie together.
struct Indices {
  // For each token:
  Tensor ids;
  Tensor positions;
  Tensor token_slots;
  // For each sequence:
  Tensor starts;
  Tensor lengths;  // with this step's tokens
  Tensor slots;    // its row in the page tables
  Tensor recurrent_states;
  Tensor output_starts;
  // For each token whose logits are wanted, which are the last of their sequence:
  Tensor output_rows;
  Tensor output_positions;

  int reach = 0;        // no sequence is longer
  Tensor token_states;  // with drafts, for each token: where the recurrent state after it goes

  Sequences recurrent() const { return {starts, recurrent_states, lengths, token_states}; }
  // As if the step had only those tokens. It serves to read caches, and not to write them.
  Indices of_outputs() const {
    return {.positions = output_positions,
            .starts = output_starts,
            .lengths = lengths,
            .slots = slots,
            .reach = reach};
  }
};

// What a block emits into: one pass through the model.
struct Pass {
  program::Program& program;
  const weights::Catalog& weights;
  const state::Memory& state;
  Indices indices;
  Arithmetic arithmetic;
  Type head_type;           // of the values around attention
  Tensor layer_embeddings;  // optional [tokens, layers size], in a model whose layers each embed the tokens

  // For an MTP head: the rows from which the tokens were drawn, and the norm that they then went through.
  struct Source {
    Tensor rows;
    weights::Id<Tensor> norm;
    bool is_own = false;  // they are the head's, and not its model's
  };
  Source source;
  // Nothing reads the result, so a block may stop once it has written its state, whose last bits may then
  // differ.
  bool wants_only_state = false;
  bool has_written_state = false;  // such a pass came before this one; see Block::can_answer_later
};

// A GPU's attention multiplies in F16, and a long step moves far fewer bytes if its heads are F16 all along.
// The kernels for a few tokens are quicker on F32.
inline constexpr int fewest_tokens_in_halves = 256;
Type head_type_for(const DeviceInfo& device, const Arithmetic& arithmetic, int tokens);

class Block {
 public:
  Block() = default;
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  // Adds the block's result to x [tokens, hidden]. The values that it makes last only for this call.
  // A GPU gets the weights and the state that its blocks ask for in a pass of one token with no bound on its
  // reach, so no other pass may ask for more.
  virtual void emit(const Pass& pass, const Tensor& x) const = 0;
  // Unless it writes state, it may be given only the tokens whose logits are wanted.
  virtual bool has_state() const = 0;
  // Whether one pass may write its state for all tokens, and a second give the result of only some.
  virtual bool can_answer_later() const { return false; }
};

using BlockPointer = std::shared_ptr<const Block>;

}  // namespace gatefuse::blocks
