#include "blocks/indexer.h"

#include <climits>
#include <cmath>

#include "blocks/projections.h"

namespace gatefuse::blocks {
namespace {

constexpr const char* block_key = "attention.compress_ratios";
constexpr const char* budget_key = "attention.indexer.top_k";
constexpr const char* size_key = "attention.indexer.key_length";
constexpr int size_step = 64;  // so that each half of a key is whole blocks of Q8_0

struct Sizes {
  explicit Sizes(const Layer& layer)
      : size(layer.reader.integer(size_key, 1, largest_sparse_head)),
        heads(layer.reader.integer("attention.indexer.head_count", 1, most_index_values / size)),
        budget(layer.reader.integer(budget_key, 1, most_chosen_blocks)) {
    layer.require_head_size(size_key, size, size_step, largest_sparse_head);
  }

  int64_t query_rows() const { return int64_t{heads} * size; }

  int size;
  int heads;
  int budget;  // the keys of whole blocks that a query sees
};

// [Q | K]. A score of NaN counts as 0, so damage here would only choose the wrong keys.
weights::Projections read_inputs(Layer& layer, const Sizes& sizes) {
  const auto read = [&](const std::string& name, int64_t rows) {
    layer.reader.router({rows, layer.hidden_size}, name + ".weight");
    return layer.projection(name, rows, layer.hidden_size);
  };
  return {read("indexer.q_proj", sizes.query_rows()), read("indexer.k_proj", sizes.size)};
}

std::array<weights::Id<Tensor>, 2> read_norms(Layer& layer, const Sizes& sizes) {
  return {layer.floats("indexer.q_norm.weight", {sizes.size}),
          layer.floats("indexer.k_norm.weight", {sizes.size})};
}

// [2, pairs]: the cosines and the sines of a turn by so many positions.
weights::Id<Tensor> add_turn(Layer& layer, Rope rope, int positions) {
  const std::vector<double>& frequencies = layer.state.rotations[rope.angles.index].frequencies;
  const Tensor turn = layer.weights.allocate(Type::f32, std::array<int64_t, 2>{2, std::ssize(frequencies)});
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    reinterpret_cast<float*>(turn.at(0))[pair] = static_cast<float>(std::cos(positions * frequencies[pair]));
    reinterpret_cast<float*>(turn.at(1))[pair] = static_cast<float>(std::sin(positions * frequencies[pair]));
  }
  return layer.weights.add(turn);
}

// A block's key is the mean of its tokens' keys, normalized and rotated to its first position. Each token
// caches the key of the block that it would end, so a step may stop anywhere, and only true ends are read.
class Indexer final : public KeyChoice {
 public:
  Indexer(Layer& layer, Rope rope, int block_tokens)
      : rope_(rope),
        eps_(layer.eps),
        sizes_(layer),
        block_tokens_(block_tokens),
        inputs_(layer, read_inputs(layer, sizes_)),
        norms_(read_norms(layer, sizes_)),
        mean_taps_(layer.weights.add_constant(1 / static_cast<float>(block_tokens),
                                              int64_t{sizes_.size} * block_tokens)),
        turn_(add_turn(layer, rope, block_tokens - 1)),
        past_(layer.state.add_recurrent({block_tokens - 1, sizes_.size})),
        cache_(layer.state.add_paged(0, 1, sizes_.size)) {
    if (sizes_.budget % block_tokens != 0) {
      layer.reader.refuse_key(budget_key, join_text(": expected a multiple of the ", block_tokens,
                                                    " tokens of a block, got ", sizes_.budget));
    }
    if (const int64_t rotated = 2 * layer.weights[turn_].columns(); rotated > sizes_.size) {
      layer.reader.refuse_key(
          size_key, join_text(": expected at least the ", rotated, " rotated dimensions, got ", sizes_.size));
    }
    layer.require_head_size("attention.key_length", layer.reader.head_size(), sparse_head_step,
                            largest_sparse_head);
    int& all_layers = layer.state.dense_tokens;
    all_layers = all_layers == 0 ? dense_tokens() : std::min(all_layers, dense_tokens());
  }

  void emit(const Pass& pass, const Tensor& x, const CachedAttention& dense) const override {
    const BlockedQueries queries{pass.indices.token_slots, pass.indices.positions, dense.page_table,
                                 block_tokens_};
    const Tensor q = emit_heads(pass, x, queries);
    // The two kernels differ in their last bits, and a step's reach follows its other sequences.
    if (pass.indices.reach <= dense_tokens() && !pass.arithmetic.batch_invariant)
      return pass.program.add(dense);

    // The keys were rotated to the ends of their blocks. Turning the queries on by as much makes up for that.
    const Tensor turn = pass.weights[turn_].repeat(1, x.shape[0]);
    pass.program.add(QkNormRope{.q = q,
                                .k = q.slice(1, 0, 0),
                                .cos = turn.select(0, 0),
                                .sin = turn.select(0, 1),
                                .interleaved = rope_.interleaved,
                                .norm = false});
    const int top_k = sizes_.budget / block_tokens_;
    const Tensor blocks = pass.program.value(x.shape[0], top_k + 1, Type::i32);
    pass.program.add(SelectBlocks{q, pass.state[cache_], queries, top_k, blocks});
    pass.program.add(SparseAttention{dense.q, dense.k_cache, dense.v_cache, blocks, queries, dense.gate,
                                     dense.out, dense.options});
  }

 private:
  // The whole blocks of a sequence of this length all fit the budget.
  int dense_tokens() const { return sizes_.budget + block_tokens_ - 1; }

  // Caches the keys, and gives the queries.
  Tensor emit_heads(const Pass& pass, const Tensor& x, const BlockedQueries& queries) const {
    const Indices& indices = pass.indices;
    const int64_t size = sizes_.size;
    const Tensor panel = inputs_.emit(pass, x);
    const Tensor means = pass.program.value(x.shape[0], size);
    pass.program.add(
        CausalConv{panel.slice(1, sizes_.query_rows(), size),
                   Tensor::dense(pass.weights[mean_taps_].data, Type::f32, {size, block_tokens_}),
                   pass.state[past_], indices.recurrent(), means});
    const Tensor q = heads_in(panel, 0, sizes_.heads, size);
    const Tensor k = heads_in(means, 0, 1, size);
    const Tensor& angles = pass.state[rope_.angles];
    pass.program.add(QkNormRope{.q = q,
                                .k = k,
                                .cos = angles.select(1, 0),
                                .sin = angles.select(1, 1),
                                .positions = indices.positions,
                                .interleaved = rope_.interleaved,
                                .q_weight = pass.weights[norms_[0]],
                                .k_weight = pass.weights[norms_[1]],
                                .eps = eps_});
    // The operator fills two caches, which are here the halves of one.
    const auto half = [&](const Tensor& heads, int64_t index) {
      return heads.slice(heads.rank - 1, index * size / 2, size / 2);
    };
    const Tensor& cache = pass.state[cache_];
    pass.program.add(KvAppend{half(cache, 0), half(cache, 1), half(k, 0), half(k, 1), queries.slots,
                              queries.positions, queries.page_table});
    return q;
  }

  Rope rope_;
  float eps_;
  Sizes sizes_;
  int block_tokens_;
  InputProjections inputs_;
  std::array<weights::Id<Tensor>, 2> norms_;
  weights::Id<Tensor> mean_taps_;
  weights::Id<Tensor> turn_;
  state::PartId past_;
  state::PartId cache_;
};

}  // namespace

std::shared_ptr<const KeyChoice> indexer(Layer& layer, Rope rope) {
  if (layer.reader.integer(block_key, 0, INT_MAX, 0) != 0)
    return std::make_shared<Indexer>(layer, rope, layer.reader.integer(block_key, 2, widest_convolution));
  const Sizes sizes(layer);
  read_inputs(layer, sizes);
  // Where every key is chosen, an adapter of the indexer changes nothing.
  layer.adapters.take(join_text("blk.", layer.index, ".indexer.q_proj.weight"), sizes.query_rows(),
                      layer.hidden_size);
  layer.adapters.take(join_text("blk.", layer.index, ".indexer.k_proj.weight"), sizes.size,
                      layer.hidden_size);
  read_norms(layer, sizes);
  return nullptr;
}

}  // namespace gatefuse::blocks
