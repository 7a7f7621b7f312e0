#include "capi/model_options.h"

#include "backends/devices.h"
#include "capi/boundary.h"

namespace gatefuse::capi {

engine::Options options_of(const gf_model_options* pointer, const gf_device& device) {
  const auto given = read_options(pointer, offsetof(gf_model_options, kv_type), "options");
  if (given.cpu_expert_layers < GF_CPU_EXPERTS_NONE) {
    fail(Status::invalid_argument, "cpu_expert_layers: expected a count or one of GF_CPU_EXPERTS_*, got ",
         given.cpu_expert_layers);
  }
  engine::Options options{
      .context = given.context,
      .sequences = given.sequences,
      .cache_tokens = given.cache_tokens,
      .chunk_tokens = given.chunk_tokens,
      .kv_type = given.kv_type != 0 ? static_cast<Type>(given.kv_type) : Type::f16,
      .device_budget = given.device_bytes,
      .threads = given.threads,
      .arithmetic = {static_cast<Precision>(given.precision), given.batch_invariant != 0}};
  if (given.draft != nullptr) options.draft = given.draft;
  options.draft_tokens = static_cast<int>(std::clamp<int64_t>(given.draft_tokens, INT32_MIN, INT32_MAX));
  if (given.cpu_expert_layers != GF_CPU_EXPERTS_AUTO)
    options.host_layers = std::max(given.cpu_expert_layers, 0);
  if (device.is_automatic)
    options.further_gpus = [first = device.device] { return open_further_gpus(*first); };
  if (given.progress == nullptr) return options;
  options.progress = [given](size_t done, size_t total) {
    if (given.progress(given.user, done, total) != 0) fail(Status::invalid_argument, "progress: cancelled");
  };
  return options;
}

void describe(const models::Model& model, const engine::Setup& setup, gf_model_info* info) {
  const uint32_t size = required(info, "info").size;
  write_sized(info,
              {.size = size,
               .vocabulary = static_cast<int32_t>(model.vocabulary()),
               .layers = model.layers,
               .trained_context = model.trained_context,
               .context = setup.context,
               .sequences = setup.sequences,
               .cpu_expert_layers = static_cast<int32_t>(setup.host_layers()),
               .recurrent = model.is_recurrent() ? 1 : 0,
               .device_bytes = setup.bytes_on_devices(),
               .architecture = model.architecture.c_str(),
               .placement = setup.text.c_str(),
               .cache_tokens = setup.cache_tokens,
               .kv_type = static_cast<gf_type>(setup.kv_type),
               .chunk_tokens = setup.chunk_tokens,
               .drafters = setup.drafts.text.c_str()},
              size, "info");
}

}  // namespace gatefuse::capi
