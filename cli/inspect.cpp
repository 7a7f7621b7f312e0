// gatefuse inspect
#include <map>

#include "formats/formats.h"
#include "json.h"
#include "layer_text.h"
#include "models/moe_layers.h"
#include "subcommands.h"
#include "text.h"
#include "whole_model/prospects.h"

namespace gatefuse::cli {
namespace {

struct Settings {
  std::string path;
  bool json = false;
};

struct MoeSurvey {
  std::vector<int> layers;
  std::vector<MoeWeights> usable;
  std::string problem;  // of the first layer that cannot be run
};

// A file that cannot be run can still be inspected.
MoeSurvey survey_layers(const gguf::File& file) {
  MoeSurvey survey;
  try {
    survey.layers = models::moe_layers(file);
    for (const int layer : survey.layers)
      survey.usable.push_back(models::load_moe_block(file, layer).weights);
  } catch (const Error& error) {
    survey.problem = error.what();
  }
  return survey;
}

Json to_json(const gguf::Value& value) {
  if (const auto text = value.text()) return *text;
  if (value.type() == gguf::ValueType::boolean) return value.boolean().value_or(false);
  if (const auto integer = value.integer()) return *integer;
  if (const auto integer = value.unsigned_integer()) return *integer;
  if (const auto number = value.number()) return *number;
  Json elements = Json::array();
  for (const gguf::Value& element : value.elements()) elements.push_back(to_json(element));
  return elements;
}

Json to_json(const gguf::TensorInfo& tensor) {
  Json result;
  result["name"] = tensor.name;
  result["type"] = to_text(tensor.type);
  result["shape"] = std::vector(tensor.shape().begin(), tensor.shape().end());
  result["bytes"] = tensor.bytes ? Json(*tensor.bytes) : Json();
  result["part"] = tensor.part;
  result["offset"] = tensor.offset;
  result["supported"] = formats::is_decodable(tensor.type);
  return result;
}

Json to_json(const gguf::File& file, const MoeSurvey& survey) {
  Json result;
  result["version"] = file.version();
  result["alignment"] = file.alignment();
  for (const auto& part : file.parts())
    result["parts"].push_back({{"path", part.path}, {"bytes", part.bytes}});
  result["moe_layers"] = survey.layers;
  result["moe_problem"] = survey.problem.empty() ? Json() : Json(survey.problem);
  const Prospects prospects = prospects_of(file);
  result["model_problem"] = prospects.problem.empty() ? Json() : Json(prospects.problem);
  Json& devices = result["devices"] = Json::array();
  for (const auto& [name, fits, text] : prospects.devices)
    devices.push_back({{"name", name}, {"runs", fits}, {"detail", text}});
  // Keys are unique, so this skips the linear search that insertion by key makes.
  Json::object_t metadata;
  metadata.reserve(file.metadata().size());
  for (const gguf::Entry& entry : file.metadata()) metadata.emplace_back(entry.key, to_json(entry.value));
  result["metadata"] = std::move(metadata);
  Json& tensors = result["tensors"] = Json::array();
  for (const gguf::TensorInfo& tensor : file.tensors()) tensors.push_back(to_json(tensor));
  return result;
}

void print_overview(const gguf::File& file, const MoeSurvey& survey) {
  for (const auto& part : file.parts())
    print_field("file", join_text(part.path, ", ", bytes_text(part.bytes)));
  print_field("format", join_text("GGUF version ", file.version(), ", alignment ", file.alignment(), ", ",
                                  count_text(std::ssize(file.metadata()), "key"), ", ",
                                  count_text(std::ssize(file.tensors()), "tensor")));
  print_field("MoE layers", survey.layers.empty() ? "none" : models::ranges_text(survey.layers));
  if (!survey.usable.empty()) print_layers(survey.usable);
  if (!survey.problem.empty()) print_field("one layer", "cannot run alone: " + survey.problem);
  const Prospects prospects = prospects_of(file);
  if (!prospects.problem.empty()) print_field("whole model", "cannot run: " + prospects.problem);
  for (const auto& [name, fits, text] : prospects.devices)
    print_field("whole model", fits ? "runs on " + text : join_text("cannot run on ", name, ": ", text));
}

void print_types(const gguf::File& file) {
  struct Total {
    int64_t tensors = 0;
    double bytes = 0;
  };
  std::map<Type, Total> totals;
  for (const gguf::TensorInfo& tensor : file.tensors()) {
    ++totals[tensor.type].tensors;
    totals[tensor.type].bytes += static_cast<double>(tensor.bytes.value_or(0));
  }
  Table table("lrrl");
  table.add({"type", "tensors", "size"});
  for (const auto& [type, total] : totals) {
    table.add({to_text(type), to_text(total.tensors),
               find_type(type) != nullptr ? bytes_text(total.bytes) : "?",
               formats::is_decodable(type) ? "" : "not supported"});
  }
  table.print();
}

void print_contents(const gguf::File& file) {
  Table metadata("lll");
  metadata.add({"key", "type", "value"});
  for (const auto& [key, value] : file.metadata()) {
    metadata.add({std::string(key), gguf::type_name(value.type()), gguf::summary(value)});
  }
  metadata.print();
  print_line();
  Table tensors("lllr");
  tensors.add({"tensor", "type", "shape", "size"});
  for (const gguf::TensorInfo& tensor : file.tensors()) {
    tensors.add({std::string(tensor.name), to_text(tensor.type), shape_text(tensor.shape()),
                 tensor.bytes ? bytes_text(*tensor.bytes) : "?"});
  }
  tensors.print();
}

int inspect(const Settings& settings) {
  const gguf::File file(settings.path);
  const MoeSurvey survey = survey_layers(file);
  if (settings.json) {
    const Json result = to_json(file, survey);
    file.check_unchanged();
    print_json(result);
    return succeeded;
  }
  print_overview(file, survey);
  print_line();
  print_types(file);
  print_line();
  print_contents(file);
  file.check_unchanged();
  return succeeded;
}

}  // namespace

Command inspect_command() {
  const auto settings = std::make_shared<Settings>();
  return {"inspect",
          "Show the metadata, tensors and MoE layers of a GGUF file, and where it runs",
          {{.name = "FILE",
            .value = "FILE",
            .help = "A GGUF file, or any part of a split one",
            .target = &settings->path,
            .required = true},
           {"--json", "", "Print JSON", &settings->json}},
          [settings] { return inspect(*settings); }};
}

}  // namespace gatefuse::cli
