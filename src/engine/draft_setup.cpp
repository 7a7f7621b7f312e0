#include "engine/draft_setup.h"

#include "engine/drafter.h"
#include "engine/setup.h"
#include "models/draft_model.h"

namespace gatefuse::engine {
namespace {

// Empty if there is none. Throws if none of those that are there suits.
std::optional<models::Model> with_a_head(const models::Model& model) {
  if (models::has_head(*model.file)) return models::with_own_head(model);
  std::exception_ptr first_refusal;
  for (const std::string& path : models::heads_beside(*model.file)) {
    try {
      const auto file = std::make_shared<gguf::File>(path);
      if (models::is_only_a_head(*file)) return models::with_drafter(model, file);
    } catch (const Error&) {
      if (!first_refusal) first_refusal = std::current_exception();
    }
  }
  if (first_refusal) std::rethrow_exception(first_refusal);
  return {};
}

models::Model with_named_drafter(const models::Model& model, const Options& options) {
  if (options.draft_file) return models::with_drafter(model, options.draft_file);
  if (options.draft == "none" || options.draft == "lookup") return model;
  if (options.draft == "head") {
    if (std::optional<models::Model> both = with_a_head(model)) return *both;
    fail(Status::invalid_argument, "draft: ", model.file->label(),
         " has no MTP head, and there is no mtp-*.gguf beside it; take a file with one, or another drafter");
  }
  std::shared_ptr<const gguf::File> file;
  try {
    file = std::make_shared<gguf::File>(options.draft);
  } catch (const Error& error) {
    fail(error.status(), "draft: expected auto, none, lookup, head or a GGUF file: ", error.what());
  }
  return models::with_drafter(model, file);
}

bool holds_all_experts(const Setup& setup) { return setup.host_layers() == 0 && setup.cache_slots() == 0; }

// Those of each token and of several, as `gatefuse bench drafts` gives them. Tokens share all weights but
// their experts.
std::pair<double, double> step_costs(const models::Model& model, const Setup& setup,
                                     const DeviceInfo& device) {
  const bool has_experts = std::ranges::any_of(
      model.weights.feed_forwards,
      [](const weights::MoeBlock& block) { return block.weights.experts.down.shape[0] > 1; });
  if (!holds_all_experts(setup)) return {has_experts ? 0.45 : 0.2, 0.1};
  if (device.name.starts_with("cuda")) return {has_experts ? 0.15 : 0.05, has_experts ? 0.2 : 0.1};
  return {has_experts ? 0.27 : 0.2, 0.1};
}

double chain_cost(const models::Model& model, const DeviceInfo& device) {
  const models::DraftModel& drafter = *model.drafter;
  // A head also joins its two inputs, and goes through a shortlist of the vocabulary.
  if (drafter.reads_all_rows()) return 2 * drafter.relative_size;
  // On a GPU, a small layer takes about half as long as a large one.
  return std::max(drafter.relative_size, device.host_memory ? 0 : 0.5 * drafter.model.layers / model.layers);
}

Prepared fit(models::Model model, const Device& device, const Options& options) {
  Setup setup = plan_setup(model, device, options, Keeper::scheduler);
  DraftSetup& drafts = setup.drafts;
  drafts = {.looks_up = options.draft != "none" && options.draft != "head",
            .length = options.draft_tokens,
            .takes_states = model.is_recurrent()};
  std::tie(drafts.token_cost, drafts.several_cost) = step_costs(model, setup, device.info());
  if (const models::DraftModel* drafter = model.drafter.get()) {
    drafts.vocabulary = static_cast<int>(model.draft_vocabulary());
    drafts.chain_takes_state = drafter->is_recurrent;
    drafts.chain_cost = chain_cost(model, device.info());
    drafts.text = drafter->is_head() ? "the MTP head" : "the model";
    if (drafter->file) drafts.text += join_text(" in ", drafter->file->label());
    if (drafts.looks_up) drafts.text += " and lookup";
    setup.text += join_text("; drafts by ", drafts.text);
  } else if (drafts.looks_up) {
    drafts.text = "lookup";
  }
  return {std::move(model), std::move(setup)};
}

}  // namespace

Prepared prepare_with_drafts(const models::Model& model, const Device& device, const Options& options) {
  Checker("model", Scrutiny::shapes)
      .require(options.draft_tokens >= 0 && options.draft_tokens <= most_drafts, "draft_tokens",
               "expected 1 to ", most_drafts, ", or 0 to follow the acceptance, got ", options.draft_tokens);
  if (options.draft != "auto" || options.draft_file)
    return fit(with_named_drafter(model, options), device, options);

  Prepared plain = fit(model, device, options);
  try {
    std::optional<models::Model> both = with_a_head(model);
    if (!both) return plain;
    Prepared drafting = fit(std::move(*both), device, options);
    if (holds_all_experts(drafting.setup) || !holds_all_experts(plain.setup)) return drafting;
    plain.setup.text += "; no MTP head, since experts would have to make room for it";
  } catch (const Error& error) {
    const bool lacks_room = error.status() == Status::out_of_memory;
    plain.setup.text +=
        join_text("; no MTP head: ", lacks_room ? "the memory has no room for it" : error.what());
  }
  return plain;
}

}  // namespace gatefuse::engine
