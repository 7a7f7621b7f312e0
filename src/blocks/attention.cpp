#include "blocks/attention.h"

#include <array>
#include <climits>

#include "blocks/projections.h"

namespace gatefuse::blocks {
namespace {

struct Heads {
  Heads(const Layer& layer, int64_t window, bool gated = false)
      : queries(layer.reader.integer("attention.head_count", 1, INT16_MAX)),
        keys(layer.reader.integer("attention.head_count_kv", 1, static_cast<int>(queries),
                                  static_cast<int>(queries))),
        size(head_size(layer.reader, window != 0)),
        query_step(gated ? 2 * size : size) {
    const auto key_size = static_cast<int>(size);
    const bool has_own_size = window != 0 && layer.reader.find("attention.key_length_swa") != nullptr;
    layer.reader.integer(has_own_size ? "attention.value_length_swa" : "attention.value_length", key_size,
                         key_size, key_size);
    layer.require_groups("attention.head_count_kv", keys, queries);
    layer.require_head_size(has_own_size ? "attention.key_length_swa" : "attention.key_length", size,
                            head_size_step, max_head_size);
  }

  int64_t query_rows() const { return queries * query_step; }
  int64_t key_rows() const { return keys * size; }

  int64_t queries;
  int64_t keys;
  int64_t size;
  int64_t query_step;
};

// [Q | K | V]
weights::Projections read_inputs(Layer& layer, const Heads& heads, const AttentionStyle& style) {
  const auto read = [&](const char* name, int64_t rows) {
    return layer.projection(name, rows, layer.hidden_size);
  };
  if (layer.reader.has("attn_qkv.weight"))
    return {read("attn_qkv", heads.query_rows() + 2 * heads.key_rows())};
  const bool repeats_keys = style.keys_as_values && !layer.reader.has("attn_v.weight");
  return {read("attn_q", heads.query_rows()), read("attn_k", heads.key_rows()),
          read(repeats_keys ? "attn_k" : "attn_v", heads.key_rows())};
}

// Some files give a layer that reads another's cache the weights of K and V all the same. Nothing uses them.
weights::Projections read_queries(Layer& layer, const Heads& heads, const AttentionStyle& style) {
  layer.reader.floats("attn_k_norm.weight", {heads.size}, weights::Need::optional);
  if (!layer.reader.has("attn_qkv.weight") && !layer.reader.has("attn_k.weight"))
    return {layer.projection("attn_q", heads.query_rows(), layer.hidden_size)};
  Projection first = read_inputs(layer, heads, style).front();
  for (Tensor* rows : {&first.weight, &first.bias}) {
    if (*rows) *rows = rows->slice(0, 0, heads.query_rows());
  }
  return {first};
}

class AttentionBlock final : public Block {
 public:
  AttentionBlock(Layer& layer, const AttentionStyle& style)
      : style_(style),
        eps_(layer.eps),
        heads_(layer, style.window, style.gated),
        cache_(style.cache ? *style.cache : kv_cache(layer, style.window)),
        writes_cache_(cache_.layer == layer.index),
        inputs_(layer,
                writes_cache_ ? read_inputs(layer, heads_, style) : read_queries(layer, heads_, style)),
        output_(layer, "attn_output", heads_.queries * heads_.size, style.norm_after) {
    if (layer.state.parts[cache_.keys.index].shape != std::vector{heads_.keys, heads_.size}) {
      layer.reader.refuse_key("attention.head_count_kv",
                              join_text(": expected layer ", layer.index, " to have the heads of layer ",
                                        cache_.layer, ", whose cache it reads"));
    }
    if (const float scale = layer.reader.number("attention.scale", 0); scale != 0) style_.scale = scale;
    if (style.head_norms) {
      q_norm_ = layer.floats("attn_q_norm.weight", {heads_.size});
      if (writes_cache_) k_norm_ = layer.floats("attn_k_norm.weight", {heads_.size});
    }
    if (style.value_norm && writes_cache_) v_norm_ = layer.weights.add_constant(1, heads_.size);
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
    const bool only_caches = pass.wants_only_state && !style_.key_choice;
    const Tensor panel = inputs_.emit(pass, x, type, only_caches ? heads_.query_rows() : 0);
    if (style_.whole_norms) emit_whole_norms(pass, panel);
    const Tensor q = heads_in(panel, 0, heads_.queries, size, heads_.query_step);
    const Tensor page_table = pass.state.page_table(cache_.keys, indices.reach);
    emit_heads(pass, panel, q, page_table);
    if (only_caches) return;
    const Tensor mixed = pass.program.value(x.shape[0], heads_.queries * size, type);
    const CachedAttention call{
        .q = q,
        .k_cache = pass.state[cache_.keys],
        .v_cache = pass.state[cache_.values],
        .query_starts = indices.starts,
        .key_lengths = indices.lengths,
        .slots = indices.slots,
        .sinks = pass.weights[sinks_],
        .out = heads_in(mixed, 0, heads_.queries, size),
        .window = style_.window,
        .options = {style_.scale, pass.arithmetic.batch_invariant},
        .settled = true,
        .gate = style_.gated ? heads_in(panel, size, heads_.queries, size, heads_.query_step) : Tensor{},
        .page_table = page_table};
    if (style_.key_choice) {
      style_.key_choice->emit(pass, x, call);
    } else {
      pass.program.add(call);
    }
    output_.emit(pass, mixed, x);
  }

  bool has_state() const override { return writes_cache_; }
  bool can_answer_later() const override { return !style_.key_choice; }

 private:
  // Their norms and rotation, and their way into the cache.
  void emit_heads(const Pass& pass, const Tensor& panel, const Tensor& q, const Tensor& page_table) const {
    const Tensor& angles = pass.state[style_.rope.angles];
    QkNormRope call{.q = q,
                    .k = q.slice(1, 0, 0),
                    .cos = angles.select(1, 0),
                    .sin = angles.select(1, 1),
                    .positions = pass.indices.positions,
                    .interleaved = style_.rope.interleaved,
                    .norm = style_.head_norms,
                    .q_weight = pass.weights[q_norm_],
                    .k_weight = pass.weights[k_norm_],
                    .eps = eps_};
    if (writes_cache_ && !pass.has_written_state) {
      call.k = heads_in(panel, heads_.query_rows(), heads_.keys, heads_.size);
      call.v = heads_in(panel, heads_.query_rows() + heads_.key_rows(), heads_.keys, heads_.size);
      call.k_cache = pass.state[cache_.keys];
      call.v_cache = pass.state[cache_.values];
      call.slots = pass.indices.token_slots;
      call.page_table = page_table;
      call.v_weight = pass.weights[v_norm_];
    }
    pass.program.add(call);
  }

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
  KvCache cache_;
  bool writes_cache_;
  InputProjections inputs_;
  OutputProjection output_;
  weights::Id<Tensor> q_norm_;
  weights::Id<Tensor> k_norm_;
  weights::Id<Tensor> v_norm_;
  std::array<weights::Id<Tensor>, 2> whole_norms_;
  weights::Id<Tensor> sinks_;
};

}  // namespace

KvCache kv_cache(Layer& layer, int64_t window) {
  const Heads heads(layer, window);
  return {layer.state.add_paged(window, heads.keys, heads.size),
          layer.state.add_paged(window, heads.keys, heads.size), layer.index};
}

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
