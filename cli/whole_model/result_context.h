// The fields that every JSON result of a whole model has.
#pragma once

#include "engine/options.h"
#include "json.h"
#include "models/model.h"

namespace gatefuse::cli {

inline Json result_context(const gguf::File& file, const models::Model& model, const engine::Setup& setup,
                           const DeviceInfo& device) {
  return {{"model", file.label()},
          {"layers", model.layers},
          {"cpu_expert_layers", setup.host_layers()},
          {"expert_cache_bytes", setup.placement.cache.bytes()},
          {"kv_type", type_info(setup.kv_type).name},
          {"device_bytes", setup.bytes_on_devices()},
          {"device", device.name},
          {"hardware", device.description},
          {"kernels", device.kernel_set}};
}

}  // namespace gatefuse::cli
