#include "models/model.h"

namespace gatefuse::models {

Tensor Model::emit_layers(const blocks::Pass& step) const {
  blocks::Pass pass = step;
  const auto emit = [&](const auto& part, const auto&... rows) {
    const program::Program::Scope scope(pass.program);
    part.emit(pass, rows...);
  };
  const int64_t tokens = step.indices.ids.shape[0];
  const Tensor x = pass.program.value(tokens, hidden_size() + stream_columns);
  const auto plain = [&](const Tensor& rows) { return rows.slice(1, 0, hidden_size()); };
  emit(embedding, plain(x));
  if (layer_embeddings) {
    pass.layer_embeddings = pass.program.value(tokens, layer_embeddings->columns());
    emit(*layer_embeddings, x, pass.layer_embeddings);
  }
  size_t stateful_end = blocks.size();
  while (stateful_end != 0 && !blocks[stateful_end - 1]->has_state()) --stateful_end;
  for (const auto& block : std::span(blocks).first(stateful_end)) emit(*block, x);

  // From here on, the other tokens change nothing.
  const int64_t outputs = step.indices.output_rows.shape[0];
  if (outputs == 0) return plain(x).slice(0, 0, 0);
  const auto of_outputs = [&](const Tensor& all) {
    if (!all || outputs == tokens) return all;
    const Tensor some = pass.program.value(outputs, all.columns());
    pass.program.add(GatherRows{all, step.indices.output_rows, some});
    return some;
  };
  const Tensor rows = of_outputs(x);
  pass.layer_embeddings = of_outputs(pass.layer_embeddings);
  pass.indices = step.indices.of_outputs();
  for (const auto& block : std::span(blocks).subspan(stateful_end)) emit(*block, rows);
  return plain(rows);
}

void Model::emit_head(const blocks::Pass& pass, const Tensor& rows, const Tensor& logits) const {
  const program::Program::Scope scope(pass.program);
  head.emit(pass, rows, logits);
}

}  // namespace gatefuse::models
