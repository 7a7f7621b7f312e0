// An installed llama.cpp with its MTP head, through the calls that its own speculative decoding makes.
#pragma once

#include <llama-cpp.h>

#include "whole_model/rounds.h"

namespace gatefuse::bench {

class LlamaRounds final : public cli::Rounds {
 public:
  // On the same hardware as `ours`. A round may take back up to `drafts` tokens.
  // The head lies in the model's file, unless it has a path of its own.
  LlamaRounds(const std::string& path, const std::optional<std::string>& head_path, const DeviceInfo& ours,
              int threads, int context, int drafts);

  void start(std::span<const int32_t> tokens) override;
  void plain_step(int32_t token) override;
  void round(const cli::Round& round) override;
  void finish() override;

  // After this text: the logits of the first draft, and of the one after each of these but the last.
  std::vector<std::vector<float>> chain_logits(std::span<const int32_t> text,
                                               std::span<const int32_t> drafts);

 private:
  llama_context_ptr make_context(llama_model* model, llama_context_type type, int rollbacks);
  void run_model(llama_context* context, std::span<const int32_t> tokens, int position, bool wants_all);
  void show_head(std::span<const int32_t> tokens, int position);
  void keep_row(int row);
  void draft(int32_t token, int depth);

  llama_model_ptr model_;
  llama_model_ptr head_model_;
  int threads_;
  int context_;
  llama_sampler_ptr sampler_;
  llama_context_ptr plain_;
  llama_context_ptr target_;
  llama_context_ptr head_;
  bool shares_cache_ = false;  // as Gemma 4's assistant does
  bool has_device_rows_ = false;
  int length_ = 0;
  std::vector<float> row_;  // that the next token was drawn from
};

}  // namespace gatefuse::bench
