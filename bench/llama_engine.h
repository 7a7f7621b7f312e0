// An installed llama.cpp behind the whole-model benchmark's interface.
#pragma once

#include <llama-cpp.h>

#include "whole_model/engine.h"

namespace gatefuse::bench {

class LlamaEngine final : public cli::Engine {
 public:
  // On the same hardware as `ours`, with flash attention. The first `host_layers` keep their experts on the
  // CPU, as with its --n-cpu-moe.
  LlamaEngine(const std::string& path, const DeviceInfo& ours, int threads, size_t host_layers,
              int micro_batch, Type kv_type);

  void reserve(int context, int sequences) override;
  bool rewind(int length) override;
  std::span<const float> step(std::span<const int32_t> ids, int sequences, int logit_rows) override;

 private:
  llama_model_ptr model_;
  llama_context_ptr context_;
  int threads_;
  int micro_batch_;
  Type kv_type_;
  std::vector<int> lengths_;
  std::vector<float> logits_;
};

}  // namespace gatefuse::bench
