#include "engine/footprint.h"

#include <cmath>
#include <set>

#include "engine/draft_program.h"

namespace gatefuse::engine {
namespace {

std::string cache_text(const weights::CacheLayout& cache) {
  return cache ? join_text(size_text(cache.bytes()), " for ", cache.slots(), " of ", cache.experts,
                           " experts, ")
               : "";
}

}  // namespace

void plan_working_memory(const models::Model& model, const Device& device, Setup& setup) {
  const auto nothing = [](size_t) { return nullptr; };
  const Buffers buffers(model, setup, nothing, nothing);
  Packer packer(nullptr);
  setup.activation_bytes = setup.workspace_bytes = 0;
  const auto plan = [&](const Operation& operation) {
    setup.workspace_bytes = std::max(setup.workspace_bytes, device.plan(operation).workspace_bytes);
  };
  std::vector<StepShape> shapes;
  // A shorter step has wider values.
  for (const int tokens :
       std::set{setup.chunk_tokens, std::min(setup.chunk_tokens, blocks::fewest_tokens_in_halves - 1)}) {
    shapes.push_back({tokens, 1, tokens});
    // With one output fewer than tokens, the others are copied out.
    shapes.push_back({tokens, std::min(setup.sequences, tokens), std::max(tokens - 1, 1)});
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
    emit(blocks::Pass{program, model.weights, buffers.state, step.pack(packer), setup.arithmetic,
                      blocks::head_type_for(device.info(), setup.arithmetic, step.shape().tokens)});
    for (const Operation& operation : program.operations()) plan(operation);
    setup.activation_bytes = std::max(setup.activation_bytes, program.activation_bytes());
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
  plan(buffers.sampler
           .operations(
               outputs, buffers.logits, Draws(outputs, model.vocabulary()), packer,
               setup.table_rows != 0 ? packer.add(Type::i32, std::vector<int32_t>(outputs.size())) : Tensor{})
           .front());
}

size_t count_bytes(const models::Model& model, Setup& setup) {
  size_t largest = 0;
  const auto counter = [&largest](size_t& sum) {
    sum = 0;
    return [&largest, &sum](size_t bytes) {
      sum += bytes;
      largest = std::max(largest, bytes);
      return nullptr;
    };
  };
  const Buffers buffers(model, setup, counter(setup.state_bytes), counter(setup.working_bytes));
  return largest;
}

std::string size_text(size_t bytes) {
  const bool large = bytes >= 1'000'000'000;
  const auto hundredths = std::llround(static_cast<double>(bytes) / (large ? 1e7 : 1e4));
  return join_text(hundredths / 100, ".", hundredths / 10 % 10, hundredths % 10, large ? " GB" : " MB");
}

std::string setup_text(const models::Model& model, const Device& main, const Setup& setup) {
  const DeviceInfo& device = main.info();
  const weights::Placement& placement = setup.placement;
  std::string text = join_text(
      device.name, ": ", size_text(placement.device_weight_bytes), " of weights, ",
      cache_text(placement.own.cache), device.host_memory ? "up to " : "", size_text(setup.state_bytes),
      " of cache and ", size_text(setup.working_bytes + placement.own.working_bytes + placement.visit_bytes),
      " of working memory");
  for (size_t index = 0; index < placement.companions.size(); ++index) {
    const weights::Share& share = placement.companions[index];
    text += join_text("; ", main.companions[index]->info().name, ": the feed-forward parts of ",
                      share.end_layer - share.first_layer, " of ", model.layers, " layers, with ",
                      size_text(share.weight_bytes), " of weights, ", cache_text(share.cache), "and ",
                      size_text(share.working_bytes), " of working memory");
  }
  if (const size_t bytes = placement.cached_file_bytes(); bytes != 0)
    text += join_text("; in the file: ", size_text(bytes), " of experts");
  if (placement.host_layers != 0) {
    text += join_text("; cpu: the experts of ", placement.host_layers, " of ", model.layers, " layers, ",
                      size_text(placement.host_weight_bytes));
  }
  for (const weights::HostTable& table : model.weights.host_tables)
    text += join_text("; in the file: a table of ", size_text(table.rows.bytes()));
  text += join_text("; a context of ", setup.context, " tokens");
  if (setup.context < model.trained_context) text += join_text(", of the trained ", model.trained_context);
  return device.passed_over.empty() ? text : join_text(text, "; ", device.passed_over);
}

}  // namespace gatefuse::engine
