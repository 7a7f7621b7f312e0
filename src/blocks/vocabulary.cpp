#include "blocks/vocabulary.h"

namespace gatefuse::blocks {
namespace {

// At this gate, whose cap is 1, all that is left of SiTU is the soft cap of its up value.
constexpr float open_gate = 32;

}  // namespace

Embedding read_embedding(Layer& whole, float scale) {
  Embedding embedding{
      whole.weights.add(whole.reader.packed("token_embd.weight", {Checker::any, whole.hidden_size}))};
  embedding.transform = whole.folding.after_lookup();
  scale *= whole.reader.multiplier("embedding_scale");
  if (scale != 1) embedding.scale = whole.weights.add_constant(scale);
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

Head read_head(Layer& whole, const Embedding& embedding, const char* norm) {
  const int64_t vocabulary = whole.weights[embedding.table].shape[0];
  const Tensor own =
      whole.reader.packed("output.weight", {vocabulary, whole.hidden_size}, weights::Need::optional);
  Head head{
      whole.is_bare ? weights::Id<Tensor>{} : whole.floats(join_text(norm, ".weight"), {whole.hidden_size}),
      own ? whole.weights.add(own) : embedding.table,
      whole.eps,
      1 / whole.reader.multiplier("logit_scale"),
      whole.folding.before(own ? own : whole.weights[embedding.table]),
      whole.reader.number("final_logit_softcapping", 0)};
  if (own) head.matrix_scale = whole.weights.add(whole.reader.scales("output"));
  if (head.cap != 0) head.open_gates = whole.weights.add_constant(open_gate, vocabulary);
  return head;
}

void Head::emit(const Pass& pass, const Tensor& x, const Tensor& logits) const {
  Linear linear{x,
                pass.weights[matrix].slice(0, 0, logits.columns()),
                {},
                logits,
                pass.arithmetic,
                {.settled = true},
                pass.weights[matrix_scale]};
  if (scale == 1) {
    linear.fusion.norm_weight = pass.weights[norm];
    linear.fusion.eps = eps;
  } else {
    linear.x = pass.program.value(x.shape[0], x.columns());
    pass.program.add(
        ResidualNorm{.x = x, .out = linear.x, .weight = pass.weights[norm], .eps = eps, .out_scale = scale});
  }
  transform.emit(pass, linear);
  if (cap == 0) return;
  pass.program.add(
      GatedActivation{.gate = pass.weights[open_gates].slice(0, 0, logits.columns()).repeat(0, x.shape[0]),
                      .up = logits,
                      .out = logits,
                      .activation = {ActivationKind::situ, 1, cap}});
}

}  // namespace gatefuse::blocks
