#include "llama_engine.h"

#include "ggml_model.h"

// llama_decode is the call that every release has.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace gatefuse::bench {
namespace {

// These two also compile with a llama.cpp from before its expert cache.
template <class Parameters>
void read_without_mapping(Parameters& parameters) {
  if constexpr (requires { parameters.load_mode; }) {
    parameters.load_mode = decltype(parameters.load_mode)::LLAMA_LOAD_MODE_NONE;
  } else {
    parameters.use_mmap = false;
  }
}

template <class Parameters>
void ask_for_cache(Parameters& parameters, size_t bytes, float cpu_share) {
  if constexpr (requires { parameters.moe_cache_cpu_share; }) {
    parameters.moe_cache_size = bytes;
    parameters.moe_cache_cpu_share = cpu_share;
  } else if (bytes != 0) {
    fail(Status::unsupported, "this llama.cpp has no expert cache; take a newer one, or give --cpu-experts");
  }
}

}  // namespace

llama_model_ptr load_llama_model(const std::string& path, const DeviceInfo& ours, size_t host_layers,
                                 llama_model_params parameters) {
  std::array<ggml_backend_dev_t, 2> devices{find_ggml_device(ours)};
  if (ours.host_memory) devices[0] = nullptr;
  llama_log_set(
      [](ggml_log_level level, const char* text, void* /*state*/) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
      },
      nullptr);
  std::string pattern = "blk\\.(";
  for (size_t layer = 0; layer < host_layers; ++layer) pattern += join_text(layer == 0 ? "" : "|", layer);
  pattern += ")\\.ffn_.*_exps";
  const std::array<llama_model_tensor_buft_override, 2> overrides{
      {{pattern.c_str(), ggml_backend_cpu_buffer_type()}}};

  parameters.devices = devices.data();
  parameters.n_gpu_layers = ours.host_memory ? 0 : INT16_MAX;
  if (host_layers != 0) parameters.tensor_buft_overrides = overrides.data();
  llama_model_ptr model(llama_model_load_from_file(path.c_str(), parameters));
  if (!model) fail(Status::bad_file, "llama.cpp cannot load ", path);
  return model;
}

LlamaEngine::LlamaEngine(const std::string& path, const DeviceInfo& ours, int threads, size_t host_layers,
                         int micro_batch, Type kv_type, bool pins)
    : threads_(threads), micro_batch_(micro_batch), kv_type_(kv_type) {
  llama_model_params parameters = llama_model_default_params();
  if (pins) read_without_mapping(parameters);
  model_ = load_llama_model(path, ours, host_layers, parameters);
}

void LlamaEngine::set_expert_cache(size_t bytes, float cpu_share) {
  cache_bytes_ = bytes;
  cpu_share_ = cpu_share;
}

void LlamaEngine::reserve(int context, int sequences) {
  llama_context_params parameters = llama_context_default_params();
  parameters.n_ctx = round_up(context, 256) * sequences;
  parameters.n_batch = parameters.n_ctx;
  parameters.n_ubatch = micro_batch_;
  parameters.n_seq_max = sequences;
  parameters.n_threads = parameters.n_threads_batch = threads_;
  parameters.type_k = parameters.type_v = static_cast<ggml_type>(kv_type_);
  parameters.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  ask_for_cache(parameters, cache_bytes_, cpu_share_);
  context_.reset();
  context_.reset(llama_init_from_model(model_.get(), parameters));
  if (!context_)
    fail(Status::out_of_memory, "llama.cpp cannot make a context of ", parameters.n_ctx, " tokens");
  lengths_.assign(sequences, 0);
}

bool LlamaEngine::rewind(int length) {
  for (int sequence = 0; sequence < std::ssize(lengths_); ++sequence) {
    if (!llama_memory_seq_rm(llama_get_memory(context_.get()), sequence, length, -1)) return false;
    lengths_[sequence] = std::min(lengths_[sequence], length);
  }
  return true;
}

std::span<const float> LlamaEngine::step(std::span<const int32_t> ids, int sequences, int logit_rows) {
  const int count = static_cast<int>(ids.size());
  const int share = count / sequences;
  llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int i = 0; i < count; ++i) {
    batch.token[i] = ids[i];
    batch.pos[i] = lengths_[i / share]++;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = i / share;
    batch.logits[i] = static_cast<int8_t>(i % share >= share - logit_rows);
  }
  const int status = llama_decode(context_.get(), batch);
  llama_batch_free(batch);
  if (status != 0) fail(Status::device_error, "llama_decode gave ", status);
  llama_synchronize(context_.get());
  // A copy, as our side makes one too.
  const size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model_.get()));
  logits_.resize(vocabulary * sequences * logit_rows);
  if (!logits_.empty()) std::copy_n(llama_get_logits(context_.get()), logits_.size(), logits_.begin());
  return logits_;
}

}  // namespace gatefuse::bench
