#include "engine/footprint.h"

#include <cmath>
#include <set>

#include "device/arena.h"
#include "engine/draft_program.h"

namespace gatefuse::engine {
namespace {

std::string cache_text(const weights::CacheLayout& cache) {
  return cache ? join_text(size_text(cache.bytes()), " for ", cache.slots(), " of ", cache.experts,
                           " experts, ")
               : "";
}

std::string layers_text(const Portion* portion) {
  if (portion == nullptr) return "";
  const int last = portion->end_layer - 1;
  return portion->first_layer == last ? join_text("layer ", last, ", with ")
                                      : join_text("layers ", portion->first_layer, " to ", last, ", with ");
}

std::string share_text(const Share& share, const DeviceInfo& device) {
  const weights::Placement& placement = share.placement;
  return join_text(device.name, ": ", layers_text(share.portion.get()),
                   size_text(placement.device_weight_bytes), " of weights, ", cache_text(placement.cache),
                   device.host_memory ? "up to " : "", size_text(share.state_bytes), " of cache and ",
                   size_text(share.working_bytes + placement.exchange_bytes + placement.visit_bytes),
                   " of working memory");
}

}  // namespace

size_t scratch_bytes_of(const models::Model& model, const Device& device, const Setup& setup) {
  const auto nothing = [](size_t) { return nullptr; };
  const Buffers buffers(model, setup, nothing, nothing);
  Packer packer(nullptr);
  const state::Memory state(model.state, setup, nothing);
  const auto workspace_of = [&](const Operation& operation) {
    return device.plan(operation).workspace_bytes;
  };
  size_t bytes = 0;
  size_t value_bytes = 0;
  std::vector<StepShape> shapes;
  // A shorter step has wider values.
  for (const int tokens :
       std::set{setup.chunk_tokens, std::min(setup.chunk_tokens, blocks::fewest_tokens_in_halves - 1)}) {
    shapes.push_back({tokens, 1, tokens});
    // Up to half of the rows are copied out before the last blocks, and more of them after those.
    for (const int outputs : {tokens / 2, tokens - 1})
      shapes.push_back({tokens, std::min(setup.sequences, tokens), std::max(outputs, 1)});
  }
  const int round = std::min(setup.logit_rows(), most_round_tokens);
  const int requests = std::min({setup.sequences, most_round_requests, std::max(round / 2, 1)});
  if (setup.table_rows != 0) shapes.push_back({round, requests, round, INT32_MAX, true});
  if (const int dense = model.state.dense_tokens; dense != 0) {
    for (const StepShape& shape : std::vector(shapes))
      shapes.push_back({shape.tokens, shape.sequences, shape.outputs, dense, shape.has_drafts});
  }
  const auto plan_program = [&](const Step& step, const auto& emit) {
    program::Program program;
    emit(blocks::Pass{program, model.weights, state, step.pack(packer), setup.arithmetic,
                      blocks::head_type_for(device.info(), setup.arithmetic, step.shape().tokens)});
    bytes = std::max(bytes, program.scratch_bytes(workspace_of));
    value_bytes = std::max(value_bytes, program.value_bytes());
  };
  for (const StepShape& shape : shapes) {
    const int rows = std::min(setup.logit_rows(), shape.outputs);
    plan_program(Step::of_shape(shape), [&](const blocks::Pass& pass) {
      model.emit_head(pass, model.emit_layers(pass).slice(0, 0, rows), buffers.logits.slice(0, 0, rows));
    });
    if (!model.drafter) continue;
    const DraftSetup drafts{.vocabulary = static_cast<int>(model.draft_vocabulary())};
    std::vector<Chains> all{{}};
    // All links of a chain after the second take the same memory.
    for (const int parts : shape.has_drafts ? std::span(shortlist_parts) : std::span<const int>())
      all.push_back({2, drafts.shortlist(parts), std::vector<int32_t>(shape.sequences)});
    for (const Chains& chains : all) {
      const Step step = Step::of_shape(shape, chains);
      plan_program(step, [&](const blocks::Pass& pass) {
        DraftProgram(model, buffers, step, shape, packer).emit(pass);
      });
    }
  }
  const Sampling everything{.temperature = 1, .repetition_penalty = 2, .biases = {{}}};
  const std::vector outputs(setup.logit_rows(), Output{0, 0, &everything, true, most_top_tokens});
  const size_t for_sampling = workspace_of(
      buffers.sampler
          .operations(
              outputs, buffers.logits, Draws(outputs, model.vocabulary()), packer,
              setup.table_rows != 0 ? packer.add(Type::i32, std::vector<int32_t>(outputs.size())) : Tensor{})
          .front());
  // The rows outlast the sampling, for further passes through the head and for the drafter.
  return round_up(std::max(bytes, value_bytes + for_sampling), Arena::alignment);
}

void count_bytes(const models::Model& model, Setup& setup) {
  for (Share* share : setup.shares()) {
    share->largest_piece = 0;
    const auto counter = [share](size_t& sum) {
      sum = 0;
      return [share, &sum](size_t bytes) {
        sum += bytes;
        share->largest_piece = std::max(share->largest_piece, bytes);
        return nullptr;
      };
    };
    const Allocate for_state = counter(share->state_bytes);
    const Allocate for_work = counter(share->working_bytes);
    const LayerBuffers for_layers(model, setup, *share, for_state, for_work);
    if (share != &setup) continue;
    const Buffers for_head(model, setup, for_state, for_work);
  }
}

std::string size_text(size_t bytes) {
  const bool large = bytes >= 1'000'000'000;
  const auto hundredths = std::llround(static_cast<double>(bytes) / (large ? 1e7 : 1e4));
  return join_text(hundredths / 100, ".", hundredths / 10 % 10, hundredths % 10, large ? " GB" : " MB");
}

std::string setup_text(const models::Model& model, const Device& main, const Setup& setup) {
  const DeviceInfo& device = main.info();
  std::string text;
  size_t host_weight_bytes = 0;
  for (const Share* share : setup.shares()) {
    text += join_text(text.empty() ? "" : "; ",
                      share_text(*share, share->companion ? share->companion->info() : device));
    host_weight_bytes += share->placement.host_weight_bytes;
  }
  if (const size_t bytes = setup.cached_file_bytes(); bytes != 0)
    text += join_text("; in the file: ", size_text(bytes), " of experts");
  if (const size_t layers = setup.host_layers(); layers != 0)
    text += join_text("; cpu: the experts of ", layers, " of ", model.layers, " layers, ",
                      size_text(host_weight_bytes));
  for (const weights::HostTable& table : model.weights.host_tables)
    text += join_text("; in the file: a table of ", size_text(table.rows.bytes()));
  text += join_text("; a context of ", setup.context, " tokens");
  if (setup.context < model.trained_context) text += join_text(", of the trained ", model.trained_context);
  return device.passed_over.empty() ? text : join_text(text, "; ", device.passed_over);
}

}  // namespace gatefuse::engine
