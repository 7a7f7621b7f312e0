#include "models/model.h"

namespace gatefuse::models {

Tensor Model::emit_layers(const blocks::Pass& pass) const {
  const auto emit = [&](const auto& part, const Tensor& rows) {
    const program::Program::Scope scope(pass.program);
    part.emit(pass, rows);
  };
  const Tensor x = pass.program.value(pass.indices.ids.shape[0], hidden_size());
  emit(embedding, x);
  size_t stateful_end = blocks.size();
  while (stateful_end != 0 && !blocks[stateful_end - 1]->has_state()) --stateful_end;
  for (const auto& block : std::span(blocks).first(stateful_end)) emit(*block, x);

  // From here on, the other tokens change nothing.
  const int64_t outputs = pass.indices.output_rows.shape[0];
  const Tensor rows = outputs == x.shape[0] ? x : pass.program.value(outputs, hidden_size());
  if (outputs == 0) return rows;
  if (outputs != x.shape[0]) pass.program.add(GatherRows{x, pass.indices.output_rows, rows});
  for (const auto& block : std::span(blocks).subspan(stateful_end)) emit(*block, rows);
  return rows;
}

void Model::emit_head(const blocks::Pass& pass, const Tensor& rows, const Tensor& logits) const {
  const program::Program::Scope scope(pass.program);
  head.emit(pass, rows, logits);
}

}  // namespace gatefuse::models
