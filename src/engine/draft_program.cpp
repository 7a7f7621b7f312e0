#include "engine/draft_program.h"

#include <numeric>

#include "models/draft_model.h"

namespace gatefuse::engine {
namespace {

using Part = models::Composer::Part;

bool penalizes(const Output& output) { return output.sampling != nullptr && output.sampling->penalizes(); }

}  // namespace

DraftProgram::DraftProgram(const models::Model& model, const Buffers& buffers, const Step& step,
                           const StepShape& shape, Packer& packer)
    : model_(&model),
      buffers_(&buffers),
      shape_{shape, step.chains().depth, step.chains().shortlist, step.draws_all(),
             shape.has_drafts && std::ranges::any_of(step.outputs(), penalizes)} {
  if (model.drafter && model.drafter->reads_all_rows() && !shape_.draws_all)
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

bool DraftProgram::is_empty() const {
  const bool keeps_cache = model_->drafter && model_->drafter->part != Part::assistant;
  return !keeps_cache && !shape_.counts && shape_.depth == 0;
}

Tensor DraftProgram::drafts() const {
  return Tensor::dense(buffers_->drafts, Type::i32, {shape_.depth, shape_.step.sequences});
}

Tensor DraftProgram::logits(int depth) const {
  const int64_t sequences = shape_.step.sequences;
  return buffers_->logits.slice(0, depth * sequences, sequences).slice(1, 0, shape_.shortlist);
}

// A head takes a token at the position of the row that drew it, so it is one position behind a draft model,
// and has its first draft from the step's own tokens. An assistant stays where it starts, and sees only its
// model's cache.
blocks::Indices DraftProgram::chain_indices(const blocks::Indices& step, const Tensor& chosen,
                                            int depth) const {
  const Part part = model_->drafter->part;
  const int ahead = part == Part::head ? depth : part == Part::whole ? depth + 1 : 1;
  const Tensor positions = chosen.select(0, 1 + ahead);
  return {.positions = positions,
          .token_slots = step.slots,
          .starts = counting_,
          .lengths = part == Part::assistant ? positions : chosen.select(0, 2 + ahead),
          .slots = step.slots,
          // A chain leaves the state that it starts from as it is.
          .recurrent_states = ahead == 1 ? chosen.select(0, 0) : chain_states_,
          .output_starts = counting_,
          .output_rows = counting_,
          .output_positions = positions,
          .reach = step.reach,
          .token_states = ahead == 1 ? chain_states_ : Tensor{}};
}

// Shows the drafter the step's own tokens. For a head, it gives a row of each sequence to draft from.
Tensor DraftProgram::emit_step(blocks::Pass pass, const Tensor& final_rows,
                               const AcceptDrafts& accept) const {
  const Part part = model_->drafter->part;
  if (part == Part::assistant) {
    const Tensor rows =
        pass.program.value(shape_.depth != 0 ? shape_.step.sequences : 0, final_rows.columns());
    if (shape_.depth != 0) pass.program.add(GatherRows{final_rows, accept.rows, rows});
    return rows;
  }
  if (part == Part::head) {
    pass.indices.ids = followers_ ? followers_ : accept.draws;
    pass.source = {final_rows, model_->head.norm};
  }
  pass.wants_only_state = part == Part::whole || shape_.depth == 0;
  pass.indices.output_rows = pass.wants_only_state ? accept.rows.slice(0, 0, 0) : accept.rows;
  return model_->drafter->model.emit_layers(pass);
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
  Tensor rows = emit_step(pass, final_rows, accept);
  for (int depth = 0; depth < shape_.depth; ++depth) {
    // So each link of the chain finds the rows of the one before in place of its own.
    const program::Program::Scope scope(program);
    if (depth != 0 || !model_->drafter->reads_all_rows()) {
      pass.indices = chain_indices(step, accept.chosen, depth);
      pass.indices.ids = depth == 0 ? accept.next_tokens : drafts().select(0, depth - 1);
      pass.source = {rows, depth == 0 ? model_->head.norm : own.head.norm, depth != 0};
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
