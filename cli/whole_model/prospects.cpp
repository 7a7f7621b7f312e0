#include "whole_model/prospects.h"

#include "backends/devices.h"
#include "engine/engine.h"
#include "models/registry.h"

namespace gatefuse::cli {
namespace {

Prospects::OnDevice try_device(const models::Model& model, const std::string& name) {
  try {
    const std::unique_ptr<Device> device = open_device(name);
    const DeviceInfo& info = device->info();
    return {info.name, true, engine::Engine::plan(model, *device, {.sequences = 1}).text};
  } catch (const Error& error) {
    return {name, false, error.what()};
  }
}

}  // namespace

Prospects prospects_of(const gguf::File& file) {
  models::Model model;
  try {
    model = models::read_model(file);
  } catch (const Error& error) {
    return {error.what()};
  }
  Prospects prospects;
  for (const auto& [backend, census] : survey_backends()) {
    if (backend == "reference") continue;
    for (int index = 0; index < census.devices; ++index)
      prospects.devices.push_back(
          try_device(model, backend == "cpu" ? backend : join_text(backend, ":", index)));
  }
  return prospects;
}

}  // namespace gatefuse::cli
