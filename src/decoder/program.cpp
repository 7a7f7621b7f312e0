#include "decoder/program.h"

namespace gatefuse::decoder {

Tensor heads_in(const Tensor& panel, int64_t first, int64_t heads, int64_t size, int64_t step) {
  Tensor view = panel.slice(1, first, size).repeat(1, heads);
  view.strides[1] = row_bytes(panel.type, step);
  return view;
}

Program::Program(const Model& model, const Buffers& buffers, const Device& device, Arithmetic arithmetic,
                 StepShape shape)
    : x(buffers.x.slice(0, 0, shape.tokens)),
      model_(model),
      buffers_(buffers),
      fuses_(device.info().fuses),
      fuses_gates_(device.info().fuses_gates),
      arithmetic_(arithmetic),
      shape_(shape),
      normed_(buffers.normed.slice(0, 0, shape.tokens)) {}

Tensor Program::indices(Index index) const {
  return buffers_.indices.slice(0, shape_.offset(index), shape_.count(index));
}

Tensor Program::rows_of(const Tensor& buffer, int64_t columns) const {
  return Tensor::dense(buffer.data, buffer.type, {shape_.tokens, columns});
}

void Program::embed() {
  const bool scaled = model_.embedding_scale != 1;
  operations.emplace_back(GatherRows{model_.embedding, indices(Index::ids), scaled ? normed_ : x});
  if (!scaled) return;
  operations.emplace_back(Combine{
      .slots = normed_.repeat(1, 1), .weights = buffers_.embedding_scale.repeat(0, shape_.tokens), .out = x});
}

void Program::project_normed(const Tensor& rows, const Tensor& norm, std::span<const Projection> projections,
                             const Tensor& out) {
  if (fuses_) {
    Linear::Fusion fusion{.norm_weight = norm, .eps = model_.eps, .settled = true};
    for (size_t i = 1; i < projections.size(); ++i) fusion.others.at(i - 1) = projections[i];
    operations.emplace_back(
        Linear{rows, projections[0].weight, projections[0].bias, out, arithmetic_, fusion});
    return;
  }
  const Tensor normed = normed_.slice(0, 0, rows.shape[0]);
  operations.emplace_back(ResidualNorm{.x = rows, .out = normed, .weight = norm, .eps = model_.eps});
  int64_t first = 0;
  for (const auto& [weight, bias] : projections) {
    operations.emplace_back(Linear{normed, weight, bias, out.slice(1, first, weight.shape[0]), arithmetic_});
    first += weight.shape[0];
  }
}

void Program::mix(size_t layer) {
  const Layer& own = model_.layers[layer];
  const Tensor panel = rows_of(buffers_.panel, own.panel_width());
  project_normed(x, own.norm, own.inputs, panel);
  const auto* delta = std::get_if<DeltaMixer>(&own.mixer);
  const Tensor mixed = delta != nullptr
                           ? recall(*delta, buffers_.states[layer], panel)
                           : attend(std::get<AttentionMixer>(own.mixer), buffers_.states[layer], panel);
  if (fuses_) {
    operations.emplace_back(Linear{mixed,
                                   own.output.weight,
                                   own.output.bias,
                                   x,
                                   arithmetic_,
                                   {.residual = x, .scale = model_.residual_scale, .settled = true}});
    return;
  }
  operations.emplace_back(Linear{mixed, own.output.weight, own.output.bias, normed_, arithmetic_});
  operations.emplace_back(ResidualNorm{
      .x = x, .y = normed_, .layer_scale = model_.residual_scale != 1 ? buffers_.residual_scale : Tensor{}});
}

Tensor Program::attend(const AttentionMixer& mixer, const LayerState& caches, const Tensor& panel) {
  const int64_t size = mixer.size;
  const int64_t q_step = mixer.gated ? 2 * size : size;
  const Tensor q = heads_in(panel, 0, mixer.heads, size, q_step);
  const Tensor k = heads_in(panel, mixer.heads * q_step, mixer.kv_heads, size, size);
  const Tensor v = heads_in(panel, mixer.heads * q_step + mixer.kv_heads * size, mixer.kv_heads, size, size);
  QkNormRope rotation{.q = q,
                      .k = k,
                      .cos = buffers_.angles.select(1, 0),
                      .sin = buffers_.angles.select(1, 1),
                      .positions = indices(Index::positions),
                      .interleaved = model_.rotation.interleaved,
                      .norm = static_cast<bool>(mixer.q_norm),
                      .q_weight = mixer.q_norm,
                      .k_weight = mixer.k_norm,
                      .eps = model_.eps};
  const KvAppend append{caches[0], caches[1], k, v, indices(Index::token_slots), rotation.positions};
  if (fuses_) {
    rotation.v = v;
    rotation.k_cache = append.k_cache;
    rotation.v_cache = append.v_cache;
    rotation.slots = append.slots;
  }
  operations.emplace_back(rotation);
  if (!fuses_) operations.emplace_back(append);

  CachedAttention attention{q,
                            caches[0],
                            caches[1],
                            indices(Index::starts),
                            indices(Index::lengths),
                            indices(Index::slots),
                            mixer.sinks,
                            {},
                            mixer.window,
                            {mixer.scale, arithmetic_.batch_invariant},
                            true};
  if (mixer.gated) return attend_gated(attention, panel);
  const Tensor mixed = rows_of(buffers_.mixed, mixer.heads * size);
  attention.out = heads_in(mixed, 0, mixer.heads, size, size);
  operations.emplace_back(attention);
  return mixed;
}

void Program::feed_forward(size_t layer) {
  MoeLayer block = model_.layers[layer].block.block(x, x, arithmetic_);
  block.settled = true;
  operations.emplace_back(block);
}

void Program::predict(int first, int count) {
  const Tensor normed = normed_.slice(0, 0, count);
  Tensor picked = x.slice(0, first, count);
  if (shape_.outputs != shape_.tokens) {
    operations.emplace_back(GatherRows{x, indices(Index::output_rows).slice(0, first, count), normed});
    picked = normed;
  }
  const Tensor logits = buffers_.logits.slice(0, 0, count);
  if (model_.logit_scale == 1)
    return project_normed(picked, model_.output_norm, std::array{Projection{model_.output}}, logits);
  operations.emplace_back(ResidualNorm{.x = picked,
                                       .out = normed,
                                       .weight = model_.output_norm,
                                       .eps = model_.eps,
                                       .out_scale = model_.logit_scale});
  operations.emplace_back(Linear{normed, model_.output, {}, logits, arithmetic_, {.settled = true}});
}

}  // namespace gatefuse::decoder
