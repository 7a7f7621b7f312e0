#include "engine/draft_program.h"

#include <numeric>

#include "models/draft_model.h"

namespace gatefuse::engine {
namespace {

bool penalizes(const Output& output) { return output.sampling != nullptr && output.sampling->penalizes(); }

}  // namespace

DraftProgram::DraftProgram(const models::Model& model, const Buffers& buffers, const Step& step,
                           const StepShape& shape, Packer& packer)
    : model_(&model),
      buffers_(&buffers),
      shape_{shape, step.chains().depth, step.chains().shortlist, step.draws_all(),
             shape.has_drafts && std::ranges::any_of(step.outputs(), penalizes)} {
  if (model.drafter && model.drafter->is_head() && !shape_.draws_all)
    followers_ = packer.add(Type::i32, step.followers());
  if (shape_.depth == 0 && !shape_.counts) return;
  sample_ = buffers.sampler.for_drafts(step.first_outputs(), packer);
  if (shape_.depth == 0) return;

  std::vector<int32_t> table = step.token_states();
  for (int ahead = 0; ahead <= shape_.depth + 1; ++ahead) {
    for (const int32_t position : step.positions()) table.push_back(position + ahead);
  }
  table_ = Tensor::dense(packer.add(Type::i32, table).data, Type::i32, {shape_.depth + 3, shape.tokens});
  std::vector<int32_t> counting(shape.sequences);
  std::iota(counting.begin(), counting.end(), 0);
  counting_ = packer.add(Type::i32, counting);
  if (model.drafter->is_recurrent) chain_states_ = packer.add(Type::i32, step.chains().states);
}

Tensor DraftProgram::drafts() const {
  return Tensor::dense(buffers_->drafts, Type::i32, {shape_.depth, shape_.step.sequences});
}

Tensor DraftProgram::logits(int depth) const {
  const int64_t sequences = shape_.step.sequences;
  return buffers_->logits.slice(0, depth * sequences, sequences).slice(1, 0, shape_.shortlist);
}

// A head takes a token at the position of the row that drew it, so it is one position behind a draft model,
// and has its first draft from the step's own tokens.
blocks::Indices DraftProgram::chain_indices(const blocks::Indices& step, const Tensor& chosen,
                                            int depth) const {
  const int ahead = model_->drafter->is_head() ? depth : depth + 1;
  const Tensor positions = chosen.select(0, 1 + ahead);
  return {.positions = positions,
          .token_slots = step.slots,
          .starts = counting_,
          .lengths = chosen.select(0, 2 + ahead),
          .slots = step.slots,
          // A chain leaves the state that it starts from as it is.
          .recurrent_states = ahead == 1 ? chosen.select(0, 0) : chain_states_,
          .output_starts = counting_,
          .output_rows = counting_,
          .output_positions = positions,
          .reach = step.reach,
          .token_states = ahead == 1 ? chain_states_ : Tensor{}};
}

void DraftProgram::emit(blocks::Pass pass) const {
  program::Program& program = pass.program;
  const blocks::Indices step = pass.indices;
  const Tensor final_rows = model_->take_rows(program, shape_.step.tokens);
  const auto integers = [&](int64_t rows) { return program.value(rows, shape_.step.sequences, Type::i32); };
  AcceptDrafts accept{.tokens = step.ids,
                      .draws = Tensor::dense(buffers_->draws, Type::i32, {shape_.step.tokens}),
                      .starts = step.starts,
                      .rows = integers(1).select(0, 0),
                      .next_tokens = integers(1).select(0, 0),
                      .table = table_,
                      .chosen = table_ ? integers(most_drafts + 3).slice(0, 0, table_.shape[0]) : Tensor{}};
  if (shape_.counts) {
    accept.counts = sample_.counts;
    accept.count_rows = sample_.count_rows;
  }
  if (shape_.counts || shape_.depth != 0) program.add(accept);
  if (!model_->drafter) return;

  const models::Model& own = model_->drafter->model;
  const bool is_head = model_->drafter->is_head();
  if (is_head) {
    pass.indices.ids = followers_ ? followers_ : accept.draws;
    pass.source = {final_rows, model_->head.norm};
  }
  pass.wants_only_state = !is_head || shape_.depth == 0;
  pass.indices.output_rows = pass.wants_only_state ? accept.rows.slice(0, 0, 0) : accept.rows;
  Tensor rows = own.emit_layers(pass);
  pass.wants_only_state = false;
  for (int depth = 0; depth < shape_.depth; ++depth) {
    // So each link of the chain finds the rows of the one before in place of its own.
    const program::Program::Scope scope(program);
    if (depth != 0 || !is_head) {
      pass.indices = chain_indices(step, accept.chosen, depth);
      pass.indices.ids = depth == 0 ? accept.next_tokens : drafts().select(0, depth - 1);
      pass.source = {rows, own.head.norm};
      rows = own.emit_layers(pass);
    }
    own.emit_head(pass, rows, logits(depth));
    // With the noise of the draw that will check it, a draft is right far more often than the likeliest token
    // is.
    Sample sample = sample_;
    sample.logits = logits(depth);
    sample.tokens = drafts().select(0, depth);
    sample.positions = accept.chosen.select(0, 2 + depth);
    for (Tensor* table : {&sample.bias, &sample.counts}) *table = table->slice(1, 0, shape_.shortlist);
    program.add(sample);
  }
}

}  // namespace gatefuse::engine
