// An installed llama.cpp behind the whole-model benchmark's interface.
#pragma once

#include <llama-cpp.h>

#include "whole_model/engine.h"

namespace gatefuse::bench {

// On the same hardware as `ours`. The first `host_layers` keep their experts on the CPU.
llama_model_ptr load_llama_model(const std::string& path, const DeviceInfo& ours, size_t host_layers,
                                 llama_model_params parameters);

class LlamaEngine final : public cli::Engine {
 public:
  // On the same hardware as `ours`, with flash attention. The first `host_layers` keep their experts on the
  // CPU, as with its --n-cpu-moe. With `pins`, they are read into pinned memory, which its cache needs to be
  // fast.
  LlamaEngine(const std::string& path, const DeviceInfo& ours, int threads, size_t host_layers,
              int micro_batch, Type kv_type, bool pins);

  // Its --moe-cache-mib and --moe-cache-cpu-share, from the next reserve() on.
  void set_expert_cache(size_t bytes, float cpu_share);

  void reserve(int context, int sequences) override;
  bool rewind(int length) override;
  std::span<const float> step(std::span<const int32_t> ids, int sequences, int logit_rows) override;

 private:
  llama_model_ptr model_;
  llama_context_ptr context_;
  int threads_;
  int micro_batch_;
  Type kv_type_;
  size_t cache_bytes_ = 0;
  float cpu_share_ = 0;
  std::vector<int> lengths_;
  std::vector<float> logits_;
};

}  // namespace gatefuse::bench
