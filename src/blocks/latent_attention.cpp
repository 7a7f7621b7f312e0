// A head's key projection is applied to its query, and its value projection to its result. So attention sees
// only the latents.
#include "blocks/latent_attention.h"

#include <climits>
#include <cmath>
#include <numeric>

#include "backends/reference/matrix.h"
#include "blocks/projections.h"

namespace gatefuse::blocks {
namespace {

// Files whose key and value projections lie apart give the cache's sizes under the usual keys.
int head_length(const weights::Reader& reader, const char* key) {
  const std::string own = join_text(key, "_mla");
  return reader.integer(reader.find(own.c_str()) != nullptr ? own.c_str() : key, 1, INT16_MAX);
}

struct Sizes {
  explicit Sizes(const Layer& layer)
      : heads(layer.reader.integer("attention.head_count", 1, max_experts)),
        query(latent_head_size(layer.reader)),
        value(head_length(layer.reader, "attention.value_length")),
        rotary(layer.reader.integer("rope.dimension_count", 1, static_cast<int>(query) - 1)),
        latent(layer.reader.integer("attention.kv_lora_rank", 1, INT_MAX)),
        query_rank(layer.reader.has("attn_q.weight")
                       ? 0
                       : layer.reader.integer("attention.q_lora_rank", 1, INT_MAX)) {
    layer.require_head_size("attention.kv_lora_rank", latent, latent_size_step, max_latent_size);
    layer.require_head_size("rope.dimension_count", rotary, latent_size_step, max_rotary_size);
  }

  int64_t unrotated() const { return query - rotary; }
  int64_t query_inputs() const { return query_rank != 0 ? query_rank : heads * query; }

  int64_t heads;
  int64_t query;
  int64_t value;
  int64_t rotary;
  int64_t latent;
  int64_t query_rank;  // 0 if the queries come straight from the input
};

// Each head's matrices: from its query to the latent, and from the latent to its value.
class HeadMatrices {
 public:
  HeadMatrices(Layer& layer, const Sizes& sizes) : numbers_(sizes.heads), value_size_(sizes.value) {
    std::iota(numbers_.begin(), numbers_.end(), 0);
    ids_ = layer.weights.add(Tensor::dense(numbers_.data(), Type::i32, {sizes.heads}));
    add_adapter(layer, sizes);
    weights::Reader& reader = layer.reader;
    if (!reader.has("attn_kv_b.weight")) {
      keys_ =
          layer.weights.add(reader.packed("attn_k_b.weight", {sizes.heads, sizes.latent, sizes.unrotated()}));
      values_ = layer.weights.add(reader.packed("attn_v_b.weight", {sizes.heads, sizes.value, sizes.latent}));
      return;
    }
    const int64_t rows = sizes.unrotated() + sizes.value;
    const Tensor joined = reader.packed("attn_kv_b.weight", {sizes.heads * rows, sizes.latent});
    const Tensor heads = Tensor::dense(joined.data, joined.type, {sizes.heads, rows, sizes.latent});
    keys_ = layer.weights.add(transpose(heads.slice(1, 0, sizes.unrotated()), reader.file().has_data()));
    values_ = layer.weights.add(heads);
  }

  void to_latents(const Pass& pass, const Tensor& queries, const Tensor& out) const {
    emit(pass, pass.weights[keys_], queries, out);
    if (rank_ == 0) return;
    const Tensor inner = new_heads(pass, queries.shape[0], rank_);
    emit(pass, pass.weights[side_of_keys_.up], queries, inner);
    pass.program.add(linear_of(as_rows(inner), {pass.weights[side_of_keys_.down]}, as_rows(out),
                               pass.arithmetic, {.residual = as_rows(out), .settled = true}));
  }

  void to_values(const Pass& pass, const Tensor& latents, const Tensor& out) const {
    const Tensor& bank = pass.weights[values_];
    emit(pass, bank.slice(1, bank.shape[1] - value_size_, value_size_), latents, out);
    if (rank_ == 0) return;
    const Tensor inner = new_heads(pass, latents.shape[0], rank_);
    const Tensor side = new_heads(pass, latents.shape[0], value_size_);
    pass.program.add(linear_of(as_rows(latents), {pass.weights[side_of_values_.down]}, as_rows(inner),
                               pass.arithmetic, {.settled = true}));
    emit(pass, pass.weights[side_of_values_.up], inner, side);
    pass.program.add(ResidualNorm{.x = as_rows(out), .y = as_rows(side)});
  }

 private:
  // Of heads without gaps.
  static Tensor as_rows(const Tensor& heads) {
    return Tensor::dense(heads.data, heads.type, {heads.rows(), heads.columns()});
  }

  Tensor new_heads(const Pass& pass, int64_t tokens, int64_t size) const {
    return heads_in(pass.program.value(tokens, std::ssize(numbers_) * size), 0, std::ssize(numbers_), size);
  }

  // The keys' side product runs backwards, as their matrices do, so both of its factors are transposed.
  void add_adapter(Layer& layer, const Sizes& sizes) {
    const int64_t rows = sizes.unrotated() + sizes.value;
    const Lora* product = layer.adapters.take(join_text("blk.", layer.index, ".attn_kv_b.weight"),
                                              sizes.heads * rows, sizes.latent);
    if (product == nullptr) return;
    rank_ = round_up(product->rank, Adapter::rank_step);
    weights::Catalog& catalog = layer.weights;
    const Tensor keys_down = catalog.allocate(Type::f16, std::array{sizes.latent, rank_});
    const Tensor keys_up = catalog.allocate(Type::f16, std::array{sizes.heads, rank_, sizes.unrotated()});
    const Tensor values_down = catalog.allocate(Type::f16, std::array{rank_, sizes.latent});
    const Tensor values_up = catalog.allocate(Type::f16, std::array{sizes.heads, sizes.value, rank_});
    const auto halves = [](std::byte* row) { return reinterpret_cast<uint16_t*>(row); };
    std::ranges::copy(product->down, halves(values_down.at()));
    for (int64_t rank = 0; rank < product->rank; ++rank) {
      for (int64_t column = 0; column < sizes.latent; ++column)
        halves(keys_down.at(column))[rank] = product->down[rank * sizes.latent + column];
      for (int64_t own = 0; own < product->rows; ++own) {
        const int64_t head = (product->first_row + own) / rows;
        const int64_t row = (product->first_row + own) % rows;
        uint16_t& place = row < sizes.unrotated() ? halves(keys_up.at(head, rank))[row]
                                                  : halves(values_up.at(head, row - sizes.unrotated()))[rank];
        place = product->up[own * product->rank + rank];
      }
    }
    side_of_keys_ = {catalog.add(keys_down), catalog.add(keys_up)};
    side_of_values_ = {catalog.add(values_down), catalog.add(values_up)};
  }

  // A format's blocks run along the rows, so quantized matrices become F16.
  Tensor transpose(const Tensor& bank, bool has_data) {
    Tensor result = Tensor::dense(nullptr, is_float(bank.type) ? bank.type : Type::f16,
                                  {bank.shape[0], bank.shape[2], bank.shape[1]});
    if (!has_data) return result;
    transposed_.resize(result.bytes());
    result.data = transposed_.data();
    reference::Matrix turned(bank.shape[2], bank.shape[1]);
    for (int64_t head = 0; head < bank.shape[0]; ++head) {
      const reference::Matrix stored = reference::load(bank.select(0, head));
      for (int64_t row = 0; row < stored.rows(); ++row) {
        for (int64_t column = 0; column < stored.columns(); ++column)
          turned[column][row] = stored[row][column];
      }
      reference::store(turned, result.select(0, head));
    }
    return result;
  }

  // The heads are experts that every token takes.
  void emit(const Pass& pass, const Tensor& bank, const Tensor& x, const Tensor& out) const {
    for (int64_t first = 0; first < bank.shape[0]; first += max_top_k) {
      const int64_t count = std::min<int64_t>(max_top_k, bank.shape[0] - first);
      pass.program.add(ExpertMatmul{.x = x.slice(1, first, count),
                                    .weight = bank.slice(0, first, count),
                                    .ids = pass.weights[ids_].slice(0, 0, count).repeat(0, x.shape[0]),
                                    .out = out.slice(1, first, count),
                                    .arithmetic = pass.arithmetic});
    }
  }

  std::vector<int32_t> numbers_;
  std::vector<std::byte> transposed_;
  int64_t value_size_;
  weights::Id<Tensor> ids_;
  weights::Id<Tensor> keys_;
  weights::Id<Tensor> values_;  // each head's last rows
  int64_t rank_ = 0;            // of the adapter, whose ups are banks of heads
  SideProduct side_of_keys_;
  SideProduct side_of_values_;
};

// [the queries, or their low rank | latent | rotated key]
weights::Projections read_inputs(Layer& layer, const Sizes& sizes) {
  return {layer.projection(sizes.query_rank != 0 ? "attn_q_a" : "attn_q", sizes.query_inputs(),
                           layer.hidden_size),
          layer.projection("attn_kv_a_mqa", sizes.latent + sizes.rotary, layer.hidden_size)};
}

class LatentBlock final : public Block {
 public:
  LatentBlock(Layer& layer, const LatentStyle& style)
      : style_(style),
        eps_(layer.eps),
        sizes_(layer),
        inputs_(layer, read_inputs(layer, sizes_)),
        latent_norm_(layer.floats("attn_kv_a_norm.weight", {sizes_.latent})),
        matrices_(layer, sizes_),
        output_(layer, "attn_output", sizes_.heads * sizes_.value),
        cache_(layer.state.add_paged(0, 1, sizes_.latent + sizes_.rotary)) {
    if (sizes_.query_rank == 0) return;
    query_norm_ = layer.floats("attn_q_a_norm.weight", {sizes_.query_rank});
    queries_ = layer.weights.add(
        weights::Projections{layer.projection("attn_q_b", sizes_.heads * sizes_.query, sizes_.query_rank)});
    query_side_ = layer.adapters.beside(layer.weights[queries_]);
  }

  void emit(const Pass& pass, const Tensor& x) const override {
    const Indices& indices = pass.indices;
    const auto new_heads = [&](int64_t size) {
      return pass.program.value(x.shape[0], sizes_.heads * size, pass.head_type);
    };
    const Tensor panel = inputs_.emit(pass, x, sizes_.query_rank != 0 ? Type::f32 : pass.head_type);
    const Tensor queries = sizes_.query_rank != 0 ? emit_queries(pass, panel) : panel;
    const Tensor& angles = pass.state[style_.rope.angles];
    const LatentAttention attention{
        .q = heads_in(new_heads(sizes_.latent), 0, sizes_.heads, sizes_.latent),
        .q_rotary = heads_in(queries, sizes_.unrotated(), sizes_.heads, sizes_.rotary, sizes_.query),
        .cache = pass.state[cache_],
        .query_starts = indices.starts,
        .key_lengths = indices.lengths,
        .slots = indices.slots,
        .page_table = pass.state.page_table(cache_, indices.reach),
        .out = heads_in(new_heads(sizes_.latent), 0, sizes_.heads, sizes_.latent),
        .options = {style_.score_factor / std::sqrt(static_cast<float>(sizes_.query)),
                    pass.arithmetic.batch_invariant},
        .settled = true};
    matrices_.to_latents(pass, heads_in(queries, 0, sizes_.heads, sizes_.unrotated(), sizes_.query),
                         attention.q);
    pass.program.add(QkNormRope{.q = attention.q_rotary,
                                .k = heads_in(panel, sizes_.query_inputs() + sizes_.latent, 1, sizes_.rotary),
                                .v = heads_in(panel, sizes_.query_inputs(), 1, sizes_.latent),
                                .cos = angles.select(1, 0),
                                .sin = angles.select(1, 1),
                                .positions = indices.positions,
                                .interleaved = style_.rope.interleaved,
                                .norm = false,
                                .eps = eps_,
                                .k_cache = attention.rotary_keys(),
                                .v_cache = attention.latents(),
                                .slots = indices.token_slots,
                                .page_table = attention.page_table,
                                .v_weight = pass.weights[latent_norm_]});
    if (pass.wants_only_state) return;
    pass.program.add(attention);
    const Tensor values = new_heads(sizes_.value);
    matrices_.to_values(pass, attention.out, heads_in(values, 0, sizes_.heads, sizes_.value));
    output_.emit(pass, values, x);
  }

  bool has_state() const override { return true; }

 private:
  Tensor emit_queries(const Pass& pass, const Tensor& panel) const {
    const Projection& projection = pass.weights[queries_].front();
    const Tensor queries = pass.program.value(panel.shape[0], projection.weight.shape[0], pass.head_type);
    pass.program.add(linear_of(panel.slice(1, 0, sizes_.query_rank), projection, queries, pass.arithmetic,
                               {.norm_weight = pass.weights[query_norm_],
                                .eps = eps_,
                                .settled = true,
                                .adapter = query_side_.in(pass)}));
    return queries;
  }

  LatentStyle style_;
  float eps_;
  Sizes sizes_;
  InputProjections inputs_;
  weights::Id<Tensor> latent_norm_;
  HeadMatrices matrices_;
  OutputProjection output_;
  state::PartId cache_;
  weights::Id<Tensor> query_norm_;
  weights::Id<weights::Projections> queries_;
  SideProduct query_side_;
};

}  // namespace

int latent_head_size(const weights::Reader& reader) { return head_length(reader, "attention.key_length"); }

BlockPointer latent_attention(Layer& layer, const LatentStyle& style) {
  return std::make_shared<LatentBlock>(layer, style);
}

}  // namespace gatefuse::blocks
