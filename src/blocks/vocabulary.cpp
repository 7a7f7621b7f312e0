#include "blocks/vocabulary.h"

namespace gatefuse::blocks {

Embedding read_embedding(Layer& whole, float scale) {
  Embedding embedding{
      whole.weights.add(whole.reader.packed("token_embd.weight", {Checker::any, whole.hidden_size}))};
  embedding.transform = whole.folding.after_lookup();
  scale *= whole.reader.multiplier("embedding_scale");
  if (scale != 1) embedding.scale = whole.weights.add_constant({scale});
  return embedding;
}

void Embedding::emit(const Pass& pass, const Tensor& x) const {
  const Tensor& factor = pass.weights[scale];
  const Tensor rows = factor ? pass.program.value(x.shape[0], x.columns()) : x;
  pass.program.add(GatherRows{pass.weights[table], pass.indices.ids, rows});
  transform.emit_inverse(pass, rows);
  if (factor)
    pass.program.add(Combine{.slots = rows.repeat(1, 1), .weights = factor.repeat(0, x.shape[0]), .out = x});
}

Head read_head(Layer& whole, const Embedding& embedding) {
  const int64_t vocabulary = whole.weights[embedding.table].shape[0];
  const Tensor own =
      whole.reader.packed("output.weight", {vocabulary, whole.hidden_size}, weights::Need::optional);
  return {whole.floats("output_norm.weight", {whole.hidden_size}),
          own ? whole.weights.add(own) : embedding.table, whole.eps,
          1 / whole.reader.multiplier("logit_scale"),
          whole.folding.before(own ? own : whole.weights[embedding.table])};
}

void Head::emit(const Pass& pass, const Tensor& x, const Tensor& logits) const {
  Linear linear{x, pass.weights[matrix], {}, logits, pass.arithmetic, {.settled = true}};
  if (scale == 1) {
    linear.fusion.norm_weight = pass.weights[norm];
    linear.fusion.eps = eps;
  } else {
    linear.x = pass.program.value(x.shape[0], x.columns());
    pass.program.add(
        ResidualNorm{.x = x, .out = linear.x, .weight = pass.weights[norm], .eps = eps, .out_scale = scale});
  }
  transform.emit(pass, linear);
}

}  // namespace gatefuse::blocks
