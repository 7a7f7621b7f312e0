#include "blocks/attention.h"

#include <array>
#include <climits>

#include "blocks/projections.h"

namespace gatefuse::blocks {
namespace {

struct Heads {
  Heads(const Layer& layer, bool gated)
      : queries(layer.reader.integer("attention.head_count", 1, INT16_MAX)),
        keys(layer.reader.integer("attention.head_count_kv", 1, static_cast<int>(queries),
                                  static_cast<int>(queries))),
        size(layer.reader.head_size()),
        query_step(gated ? 2 * size : size) {
    const auto key_size = static_cast<int>(size);
    layer.reader.integer("attention.value_length", key_size, key_size, key_size);
    layer.require_groups("attention.head_count_kv", keys, queries);
    layer.require_head_size("attention.key_length", size, head_size_step, max_head_size);
  }

  int64_t query_rows() const { return queries * query_step; }
  int64_t key_rows() const { return keys * size; }

  int64_t queries;
  int64_t keys;
  int64_t size;
  int64_t query_step;
};

// [Q | K | V]
weights::Projections read_inputs(Layer& layer, const Heads& heads) {
  const auto read = [&](const char* name, int64_t rows) {
    return layer.projection(name, rows, layer.hidden_size);
  };
  if (layer.reader.has("attn_qkv.weight"))
    return {read("attn_qkv", heads.query_rows() + 2 * heads.key_rows())};
  return {read("attn_q", heads.query_rows()), read("attn_k", heads.key_rows()),
          read("attn_v", heads.key_rows())};
}

class AttentionBlock final : public Block {
 public:
  AttentionBlock(Layer& layer, const AttentionStyle& style)
      : style_(style),
        eps_(layer.eps),
        heads_(layer, style.gated),
        inputs_(layer, read_inputs(layer, heads_)),
        output_(layer, "attn_output", heads_.queries * heads_.size, style.norm_after),
        keys_(layer.state.add_paged(style.window, heads_.keys, heads_.size)),
        values_(layer.state.add_paged(style.window, heads_.keys, heads_.size)) {
    if (const float scale = layer.reader.number("attention.scale", 0); scale != 0) style_.scale = scale;
    if (style.head_norms) {
      q_norm_ = layer.floats("attn_q_norm.weight", {heads_.size});
      k_norm_ = layer.floats("attn_k_norm.weight", {heads_.size});
    }
    if (style.whole_norms) {
      whole_norms_ = {layer.floats("attn_q_norm.weight", {heads_.query_rows()}),
                      layer.floats("attn_k_norm.weight", {heads_.key_rows()})};
    }
    if (style.sinks) sinks_ = layer.floats("attn_sinks.weight", {heads_.queries});
  }

  void emit(const Pass& pass, const Tensor& x) const override {
    const Indices& indices = pass.indices;
    const int64_t size = heads_.size;
    const Type type = style_.gated ? Type::f32 : pass.head_type;  // the fused gate takes only F32
    const Tensor panel = inputs_.emit(pass, x, type);
    if (style_.whole_norms) emit_whole_norms(pass, panel);
    const Tensor q = heads_in(panel, 0, heads_.queries, size, heads_.query_step);
    const Tensor page_table = pass.state.page_table(keys_, indices.reach);
    const Tensor& angles = pass.state[style_.rope.angles];
    pass.program.add(
        QkNormRope{.q = q,
                   .k = heads_in(panel, heads_.query_rows(), heads_.keys, size),
                   .v = heads_in(panel, heads_.query_rows() + heads_.key_rows(), heads_.keys, size),
                   .cos = angles.select(1, 0),
                   .sin = angles.select(1, 1),
                   .positions = indices.positions,
                   .interleaved = style_.rope.interleaved,
                   .norm = style_.head_norms,
                   .q_weight = pass.weights[q_norm_],
                   .k_weight = pass.weights[k_norm_],
                   .eps = eps_,
                   .k_cache = pass.state[keys_],
                   .v_cache = pass.state[values_],
                   .slots = indices.token_slots,
                   .page_table = page_table});
    const Tensor mixed = pass.program.value(x.shape[0], heads_.queries * size, type);
    pass.program.add(CachedAttention{
        .q = q,
        .k_cache = pass.state[keys_],
        .v_cache = pass.state[values_],
        .query_starts = indices.starts,
        .key_lengths = indices.lengths,
        .slots = indices.slots,
        .sinks = pass.weights[sinks_],
        .out = heads_in(mixed, 0, heads_.queries, size),
        .window = style_.window,
        .options = {style_.scale, pass.arithmetic.batch_invariant},
        .settled = true,
        .gate = style_.gated ? heads_in(panel, size, heads_.queries, size, heads_.query_step) : Tensor{},
        .page_table = page_table});
    output_.emit(pass, mixed, x);
  }

  bool has_state() const override { return true; }

 private:
  void emit_whole_norms(const Pass& pass, const Tensor& panel) const {
    int64_t first = 0;
    for (const weights::Id<Tensor> id : whole_norms_) {
      const Tensor& weight = pass.weights[id];
      const Tensor rows = panel.slice(1, first, weight.columns());
      pass.program.add(ResidualNorm{.x = rows, .out = rows, .weight = weight, .eps = eps_});
      first += weight.columns();
    }
  }

  AttentionStyle style_;
  float eps_;
  Heads heads_;
  InputProjections inputs_;
  OutputProjection output_;
  state::PartId keys_;
  state::PartId values_;
  weights::Id<Tensor> q_norm_;
  weights::Id<Tensor> k_norm_;
  std::array<weights::Id<Tensor>, 2> whole_norms_;
  weights::Id<Tensor> sinks_;
};

}  // namespace

BlockPointer attention(Layer& layer, const AttentionStyle& style) {
  return std::make_shared<AttentionBlock>(layer, style);
}

bool is_windowed(const weights::Reader& reader, int layer, int period) {
  constexpr const char* key = "attention.sliding_window_pattern";
  const gguf::Value* pattern = reader.find(key);
  if (pattern == nullptr || pattern->type() != gguf::ValueType::array) {
    period = reader.integer(key, 0, INT_MAX, period);
    return period == 0 || layer % period != period - 1;
  }
  for (const gguf::Value& own : pattern->elements(layer, 1)) {
    if (const auto flag = own.boolean()) return *flag;
    if (const auto number = own.integer()) return *number != 0;
  }
  reader.refuse_key(key, join_text(": expected a flag for layer ", layer, ", got ", summary(*pattern)));
}

}  // namespace gatefuse::blocks
