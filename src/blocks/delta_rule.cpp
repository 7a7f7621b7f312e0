#include "blocks/delta_rule.h"

#include <climits>

#include "blocks/derived_weights.h"
#include "blocks/projections.h"

namespace gatefuse::blocks {
namespace {

struct Heads {
  explicit Heads(const Layer& layer)
      : values(layer.reader.integer("ssm.time_step_rank", 1, INT16_MAX)),
        keys(layer.reader.integer("ssm.group_count", 1, INT16_MAX)),
        key_size(layer.reader.integer("ssm.state_size", 1, INT_MAX)),
        value_size(layer.reader.integer("ssm.inner_size", 1, INT_MAX) / values) {
    layer.require_groups("ssm.group_count", keys, values);
    layer.require_head_size("ssm.state_size", key_size, delta_head_step, largest_delta_head);
    layer.require_head_size("ssm.inner_size", value_size, delta_head_step, largest_delta_head);
  }

  int64_t key_rows() const { return keys * key_size; }
  int64_t value_rows() const { return values * value_size; }
  int64_t channels() const { return 2 * key_rows() + value_rows(); }

  int64_t values;
  int64_t keys;
  int64_t key_size;
  int64_t value_size;
};

// [Q | K | V | gate | decay | strength]. Newer converters join tensors that older ones keep apart.
weights::Projections read_inputs(Layer& layer, const Heads& heads, DeltaStyle style) {
  const auto read = [&](const char* name, int64_t rows) {
    return layer.projection(name, rows, layer.hidden_size);
  };
  const int64_t group = heads.values / heads.keys;
  weights::Projections inputs;
  if (style.grouped_heads && layer.reader.has("ssm_in.weight")) {
    const int64_t key = heads.key_size;
    const int64_t value = group * heads.value_size;
    inputs = {sort_grouped_rows(layer, read("ssm_in", heads.channels() + heads.value_rows()), heads.keys,
                                {{0, key}, {key, key}, {2 * key, value}, {2 * key + value, value}})};
  } else if (layer.reader.has("attn_qkv_gate.weight")) {
    inputs = {read("attn_qkv_gate", heads.channels() + heads.value_rows())};
  } else {
    inputs = {read("attn_qkv", heads.channels()), read("attn_gate", heads.value_rows())};
  }
  if (style.grouped_heads) {
    inputs.push_back(
        sort_grouped_rows(layer, read("ssm_ba", 2 * heads.values), heads.keys, {{group, group}, {0, group}}));
  } else if (layer.reader.has("ssm_beta_alpha.weight")) {
    const auto [weight, bias, scale] = read("ssm_beta_alpha", 2 * heads.values);
    for (const int64_t first : {heads.values, int64_t{0}})
      inputs.push_back(
          {weight.slice(0, first, heads.values), bias ? bias.slice(0, first, heads.values) : bias, scale});
  } else {
    for (const char* name : {"ssm_alpha", "ssm_beta"}) inputs.push_back(read(name, heads.values));
  }
  return inputs;
}

class DeltaBlock final : public Block {
 public:
  DeltaBlock(Layer& layer, DeltaStyle style)
      : style_(style),
        eps_(layer.eps),
        heads_(layer),
        width_(layer.reader.integer("ssm.conv_kernel", 2, widest_convolution)),
        inputs_(layer, read_inputs(layer, heads_, style)),
        convolution_(layer.floats("ssm_conv1d.weight", {heads_.channels(), width_})),
        decay_bias_(layer.floats("ssm_dt.bias", {heads_.values})),
        decay_scale_(layer.floats("ssm_a", {heads_.values})),
        norm_(layer.floats("ssm_norm.weight", {heads_.value_size})),
        output_(layer, "ssm_out", heads_.value_rows()),
        past_(layer.state.add_recurrent({width_ - 1, heads_.channels()})),
        state_(layer.state.add_recurrent({heads_.values, heads_.key_size, heads_.value_size})) {
    layer.state.counters = std::max(layer.state.counters, heads_.keys);
  }

  void emit(const Pass& pass, const Tensor& x) const override {
    const Indices& indices = pass.indices;
    const Tensor panel = inputs_.emit(pass, x);
    const Tensor mixed = pass.program.value(x.shape[0], heads_.value_rows());
    const auto key_heads = [&](int64_t first) {
      return heads_in(panel, first, heads_.keys, heads_.key_size);
    };
    const auto value_heads = [&](const Tensor& rows, int64_t first) {
      return heads_in(rows, first, heads_.values, heads_.value_size);
    };
    const int64_t decay = heads_.channels() + heads_.value_rows();
    pass.program.add(GatedDelta{
        .q = key_heads(0),
        .k = key_heads(heads_.key_rows()),
        .v = value_heads(panel, 2 * heads_.key_rows()),
        .decay = panel.slice(1, decay, heads_.values),
        .decay_bias = pass.weights[decay_bias_],
        .decay_scale = pass.weights[decay_scale_],
        .strength = panel.slice(1, decay + heads_.values, heads_.values),
        .state = pass.state[state_],
        .sequences = indices.recurrent(),
        .out = value_heads(mixed, 0),
        .tiled_heads = !style_.grouped_heads,
        .eps = eps_,
        .fusion = {.convolution = pass.weights[convolution_],
                   .past = pass.state[past_],
                   .norm_weight = pass.weights[norm_],
                   .gate = value_heads(panel, heads_.channels()),
                   .counters = pass.state.counters().slice(0, 0, indices.starts.shape[0] * heads_.keys),
                   .logistic_gate = style_.logistic_gate},
        .batch_invariant = pass.arithmetic.batch_invariant});
    output_.emit(pass, mixed, x);
  }

  bool has_state() const override { return true; }

 private:
  DeltaStyle style_;
  float eps_;
  Heads heads_;
  int64_t width_;
  InputProjections inputs_;
  weights::Id<Tensor> convolution_;
  weights::Id<Tensor> decay_bias_;
  weights::Id<Tensor> decay_scale_;
  weights::Id<Tensor> norm_;
  OutputProjection output_;
  state::PartId past_;
  state::PartId state_;
};

}  // namespace

bool has_delta_rule(const Layer& layer) {
  return layer.reader.has("ssm_a") || layer.reader.has("ssm_out.weight");
}

BlockPointer delta_rule(Layer& layer, DeltaStyle style) { return std::make_shared<DeltaBlock>(layer, style); }

}  // namespace gatefuse::blocks
