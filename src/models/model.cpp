#include "models/model.h"

#include "models/draft_model.h"

namespace gatefuse::models {
namespace {

// With fewer, a second pass through a block costs a GPU more in launches than it saves.
constexpr int fewest_prompt_tokens = 256;

void emit(const auto& part, const blocks::Pass& pass, const auto&... rows) {
  const program::Program::Scope scope(pass.program);
  part.emit(pass, rows...);
}

}  // namespace

int64_t Model::draft_vocabulary() const {
  return drafter ? std::min(vocabulary(), drafter->model.vocabulary()) : 0;
}

std::vector<size_t> Model::layer_starts() const {
  std::vector<size_t> starts;
  for (size_t index = 0; index < blocks.size(); ++index) {
    if (blocks[index]->has_state() && (index == 0 || !blocks[index - 1]->has_state()))
      starts.push_back(starts.empty() ? 0 : index);
  }
  return starts;
}

Tensor Model::take_values(blocks::Pass& pass) const {
  const int64_t tokens = pass.indices.ids.shape[0];
  const Tensor x = take_rows(pass.program, tokens);
  if (layer_embeddings) pass.layer_embeddings = pass.program.value(tokens, layer_embeddings->columns());
  return x;
}

void Model::emit_start(const blocks::Pass& pass, const Tensor& x) const {
  if (join) {
    emit(*join, pass, x);
  } else {
    emit(embedding, pass, x.slice(1, 0, hidden_size()));
  }
  if (layer_embeddings) emit(*layer_embeddings, pass, x, pass.layer_embeddings);
}

void Model::emit_blocks(const blocks::Pass& pass, const Tensor& x, size_t first, size_t end) const {
  for (size_t index = first; index < end; ++index) emit(*blocks[index], pass, x);
}

Tensor Model::emit_layers(const blocks::Pass& step) const {
  blocks::Pass pass = step;
  const Tensor x = take_values(pass);
  emit_start(pass, x);
  return emit_rest(pass, x, 0);
}

Tensor Model::emit_rest(const blocks::Pass& step, const Tensor& x, size_t first) const {
  blocks::Pass pass = step;
  const int64_t tokens = x.shape[0];
  size_t stateful_end = blocks.size();
  while (!finishes_all_tokens && stateful_end != 0 && !blocks[stateful_end - 1]->has_state()) --stateful_end;
  const int64_t outputs = step.indices.output_rows.shape[0];
  // In a prompt, the last block with state owes most tokens nothing but their state. Its second pass
  // takes other kernels, and so gives other bits.
  const bool answers_later = !finishes_all_tokens && !step.arithmetic.batch_invariant &&
                             tokens >= fewest_prompt_tokens && 2 * outputs <= tokens &&
                             first < stateful_end && blocks[stateful_end - 1]->can_answer_later();
  for (size_t index = first; index < stateful_end; ++index) {
    pass.wants_only_state = (step.wants_only_state || answers_later) && index + 1 == stateful_end;
    emit(*blocks[index], pass, x);
  }
  pass.wants_only_state = false;

  // From here on, the other tokens change nothing.
  if (outputs == 0) return x.slice(0, 0, 0);
  const auto of_outputs = [&](const Tensor& all) {
    if (!all || outputs == tokens) return all;
    const Tensor some = pass.program.value(outputs, all.columns());
    pass.program.add(GatherRows{all, step.indices.output_rows, some});
    return some;
  };
  // A copy of most rows would save little work, and add to the memory of the last layer.
  if (2 * outputs > tokens) {
    emit_blocks(pass, x, stateful_end, blocks.size());
    return of_outputs(x);
  }
  const Tensor rows = of_outputs(x);
  pass.layer_embeddings = of_outputs(pass.layer_embeddings);
  pass.indices = step.indices.of_outputs();
  pass.has_written_state = true;
  emit_blocks(pass, rows, stateful_end - (answers_later ? 1 : 0), blocks.size());
  return rows;
}

void Model::emit_head(const blocks::Pass& pass, const Tensor& rows, const Tensor& logits) const {
  emit(head, pass, rows.slice(1, 0, hidden_size()), logits);
}

}  // namespace gatefuse::models
