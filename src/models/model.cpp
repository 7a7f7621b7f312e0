#include "models/model.h"

#include "models/draft_model.h"

namespace gatefuse::models {

int64_t Model::draft_vocabulary() const {
  return drafter ? std::min(vocabulary(), drafter->model.vocabulary()) : 0;
}

Tensor Model::emit_layers(const blocks::Pass& step) const {
  blocks::Pass pass = step;
  const auto emit = [&](const auto& part, const auto&... rows) {
    const program::Program::Scope scope(pass.program);
    part.emit(pass, rows...);
  };
  const int64_t tokens = step.indices.ids.shape[0];
  const Tensor x = take_rows(pass.program, tokens);
  if (join) {
    emit(*join, x);
  } else {
    emit(embedding, x.slice(1, 0, hidden_size()));
  }
  if (layer_embeddings) {
    pass.layer_embeddings = pass.program.value(tokens, layer_embeddings->columns());
    emit(*layer_embeddings, x, pass.layer_embeddings);
  }
  size_t stateful_end = blocks.size();
  while (!finishes_all_tokens && stateful_end != 0 && !blocks[stateful_end - 1]->has_state()) --stateful_end;
  for (size_t index = 0; index < stateful_end; ++index) {
    pass.wants_only_state = step.wants_only_state && index + 1 == stateful_end;
    emit(*blocks[index], x);
  }

  // From here on, the other tokens change nothing.
  const int64_t outputs = step.indices.output_rows.shape[0];
  if (outputs == 0) return x.slice(0, 0, 0);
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
  return rows;
}

void Model::emit_head(const blocks::Pass& pass, const Tensor& rows, const Tensor& logits) const {
  const program::Program::Scope scope(pass.program);
  head.emit(pass, rows.slice(1, 0, hidden_size()), logits);
}

}  // namespace gatefuse::models
