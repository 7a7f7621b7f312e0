#include "models/draft_model.h"

#include <filesystem>

#include "models/architectures/gemma4.h"
#include "models/draft_match.h"
#include "models/registry.h"
#include "models/variants.h"

namespace gatefuse::models {
namespace {

bool is_assistant(const gguf::File& file) { return file.text("general.architecture") == gemma4_assistant; }

double bytes_a_token(const weights::Catalog& catalog) {
  double bytes = 0;
  for (const weights::Projections& group : catalog.projections) {
    for (const Projection& projection : group) bytes += static_cast<double>(projection.weight.bytes());
  }
  for (const weights::MoeBlock& block : catalog.feed_forwards) {
    bytes += static_cast<double>(block.bytes()) * block.weights.routing.top_k /
             static_cast<double>(block.weights.experts.down.shape[0]);
  }
  return bytes;
}

Model with_composed(const Model& model, const gguf::File& file, Composer::Part part,
                    std::shared_ptr<const gguf::File> owner) {
  file.check_unchanged();
  if (part != Composer::Part::assistant) refuse_model_variants(file);
  Composer composer(file, &model, part);
  if (part == Composer::Part::assistant) {
    refuse_weight_variants(file);
    compose_gemma4_assistant(composer, model);
  } else {
    architecture_of(file, Use::whole).compose(composer);
  }
  DraftModel drafter{part, part == Composer::Part::head ? composer.finish_head(model) : composer.finish(),
                     std::move(owner)};
  const state::Layout& layout = drafter.model.state;
  drafter.is_recurrent =
      std::ranges::any_of(std::span(layout.parts).subspan(model.state.parts.size()),
                          [&](const state::Part& own) { return layout.pools[own.pool].is_recurrent; });
  drafter.relative_size = bytes_a_token(drafter.model.weights) / bytes_a_token(model.weights) - 1;

  Model both = model;
  both.weights = drafter.model.weights;
  both.weights.draft_feed_forwards = both.weights.feed_forwards.size() - model.weights.feed_forwards.size();
  both.state = layout;
  both.finishes_all_tokens = drafter.reads_all_rows();
  both.drafter = std::make_shared<const DraftModel>(std::move(drafter));
  return both;
}

}  // namespace

bool has_head(const gguf::File& file) {
  return std::ranges::any_of(file.tensors(), [](const gguf::TensorInfo& tensor) {
    return tensor.name.ends_with(".nextn.eh_proj.weight");
  });
}

bool is_only_a_head(const gguf::File& file) {
  return is_assistant(file) || (has_head(file) && file.tensors_with("blk.0.").empty());
}

std::vector<std::string> heads_beside(const gguf::File& file) {
  namespace fs = std::filesystem;
  std::error_code error;  // a folder that cannot be listed has none
  const fs::path path = fs::absolute(file.has_data() ? file.parts().front().path : file.label(), error);
  if (!fs::is_regular_file(path, error)) return {};
  std::vector<std::string> found;
  for (fs::directory_iterator entry(path.parent_path(), error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (name.starts_with("mtp-") && name.ends_with(".gguf") && entry->is_regular_file(error))
      found.push_back(entry->path().string());
  }
  const std::string expected = "mtp-" + path.filename().string();
  std::ranges::sort(found, {}, [&](const std::string& one) {
    const std::string name = fs::path(one).filename().string();
    return std::pair(expected.end() - std::ranges::mismatch(expected, name).in1, name);
  });
  return found;
}

Model with_own_head(const Model& model) {
  return with_composed(model, *model.file, Composer::Part::head, nullptr);
}

Model with_drafter(const Model& model, std::shared_ptr<const gguf::File> file) {
  const gguf::File& source = *file;
  Composer::Part part = Composer::Part::whole;
  if (is_assistant(source)) {
    part = Composer::Part::assistant;
    require_assistant_of(*model.file, source);
  } else if (is_only_a_head(source)) {
    part = Composer::Part::head;
    require_head_of(*model.file, source);
  }
  require_same_vocabulary(*model.file, source);
  return with_composed(model, source, part, std::move(file));
}

}  // namespace gatefuse::models
