#include "llama_rounds.h"

#include "llama_engine.h"

namespace gatefuse::bench {
namespace {

class Batch {
 public:
  explicit Batch(llama_context* context)
      : context_(context), batch_(llama_batch_ext_init(context), llama_batch_ext_free) {}

  int add(int32_t token, llama_pos position, bool is_output) {
    const int index = llama_batch_ext_add_token(batch_.get(), 0, token);
    const std::array<llama_pos, 4> positions{position, position, position, 0};
    llama_batch_ext_set_pos(batch_.get(), index, positions.data());
    llama_batch_ext_set_output_logits(batch_.get(), index, is_output);
    return index;
  }
  void set_row(int index, std::span<const float> row) {
    llama_batch_ext_set_embd_state(batch_.get(), index, {row.data(), 1, row.size()});
  }
  void set_device_row(int index, int row) { llama_batch_ext_set_embd_state_row(batch_.get(), index, row); }
  void run() {
    if (const int status = llama_process(context_, LLAMA_PROCESS_TYPE_DECODE, batch_.get()); status != 0)
      fail(Status::device_error, "llama_process gave ", status);
  }

 private:
  llama_context* context_;
  std::unique_ptr<llama_batch_ext, void (*)(llama_batch_ext*)> batch_;
};

void truncate(llama_context* context, int length) {
  if (!llama_memory_seq_rm(llama_get_memory(context), 0, length, -1))
    fail(Status::device_error, "llama.cpp cannot go back to ", length, " tokens");
}

}  // namespace

LlamaRounds::LlamaRounds(const std::string& path, const std::optional<std::string>& head_path,
                         const DeviceInfo& ours, int threads, int context, int drafts)
    : threads_(threads), context_(round_up(context, 256)) {
  llama_model_params parameters = llama_model_default_params();
  parameters.load_mtp = true;
  model_ = load_llama_model(path, ours, 0, parameters);
  if (head_path) head_model_ = load_llama_model(*head_path, ours, 0, parameters);
  plain_ = make_context(model_.get(), LLAMA_CONTEXT_TYPE_DEFAULT, 0);
  target_ = make_context(model_.get(), LLAMA_CONTEXT_TYPE_DEFAULT, drafts);
  head_ = make_context((head_model_ ? head_model_ : model_).get(), LLAMA_CONTEXT_TYPE_MTP, 0);
  shares_cache_ = llama_get_ctx_other(head_.get()) == target_.get();
  row_.resize(llama_model_n_embd_out(model_.get()));
  llama_set_embeddings_nextn(target_.get(), true, false);
  llama_set_embeddings_nextn(head_.get(), true, true);
  has_device_rows_ = !shares_cache_ && llama_set_embeddings_nextn_dev(target_.get(), true) &&
                     llama_set_ctx_state_src(head_.get(), target_.get());
  if (!has_device_rows_) llama_set_embeddings_nextn_dev(target_.get(), false);
  sampler_.reset(llama_sampler_chain_init(llama_sampler_chain_default_params()));
  llama_sampler_chain_add(sampler_.get(), llama_sampler_init_greedy());
  llama_set_sampler(head_.get(), 0, sampler_.get());
}

llama_context_ptr LlamaRounds::make_context(llama_model* model, llama_context_type type, int rollbacks) {
  llama_context_params parameters = llama_context_default_params();
  parameters.n_ctx = parameters.n_batch = context_;
  parameters.n_threads = parameters.n_threads_batch = threads_;
  parameters.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  parameters.ctx_type = type;
  if (type == LLAMA_CONTEXT_TYPE_MTP) parameters.ctx_other = target_.get();
  parameters.n_rs_seq = rollbacks;
  llama_context_ptr context(llama_init_from_model(model, parameters));
  if (!context) fail(Status::out_of_memory, "llama.cpp cannot make a context of ", context_, " tokens");
  return context;
}

void LlamaRounds::run_model(llama_context* context, std::span<const int32_t> tokens, int position,
                            bool wants_all) {
  Batch batch(context);
  for (const int32_t& token : tokens) batch.add(token, position++, wants_all || &token == &tokens.back());
  batch.run();
  llama_synchronize(context);
}

// Each token goes with the row before it. The first of a text has none, and a head is trained without it.
void LlamaRounds::show_head(std::span<const int32_t> tokens, int position) {
  if (shares_cache_) return;
  const auto spare_row = static_cast<int>(llama_n_batch(target_.get()));
  if (has_device_rows_) llama_set_embeddings_nextn_rows(target_.get(), spare_row, 1, row_.data());
  Batch batch(head_.get());
  for (int index = position == 0 ? 1 : 0; index < std::ssize(tokens); ++index) {
    const int entry = batch.add(tokens[index], position + index, false);
    if (has_device_rows_) {
      batch.set_device_row(entry, index == 0 ? spare_row : index - 1);
    } else {
      batch.set_row(
          entry,
          {index == 0 ? row_.data() : llama_get_embeddings_nextn_ith(target_.get(), index - 1), row_.size()});
    }
  }
  if (position != 0 || tokens.size() > 1) batch.run();
}

void LlamaRounds::keep_row(int row) {
  if (has_device_rows_) {
    llama_get_embeddings_nextn_rows(target_.get(), row, 1, row_.data());
  } else {
    std::copy_n(llama_get_embeddings_nextn_ith(target_.get(), row), row_.size(), row_.begin());
  }
}

// Its logits are then those of entry 0, and its row is that of the next draft.
void LlamaRounds::draft(int32_t token, int depth) {
  Batch batch(head_.get());
  batch.set_row(batch.add(token, length_ + (shares_cache_ ? 0 : depth), true), row_);
  batch.run();
  std::copy_n(llama_get_embeddings_nextn_ith(head_.get(), 0), row_.size(), row_.begin());
}

void LlamaRounds::start(std::span<const int32_t> tokens) {
  tokens = tokens.first(tokens.size() - 1);
  for (llama_context* context : {plain_.get(), target_.get(), head_.get()})
    llama_memory_clear(llama_get_memory(context), false);
  for (llama_context* context : {plain_.get(), target_.get()}) run_model(context, tokens, 0, false);
  show_head(tokens, 0);
  length_ = static_cast<int>(tokens.size());
  keep_row(length_ - 1);
  finish();
}

void LlamaRounds::plain_step(int32_t token) { run_model(plain_.get(), {&token, 1}, length_++, false); }

// It draws nothing from the model's own logits, in a plain step or here, which its server would do on the
// host.
void LlamaRounds::round(const cli::Round& round) {
  run_model(target_.get(), round.tokens, length_, true);
  show_head(round.tokens, length_);
  keep_row(round.kept - 1);
  length_ += round.kept;
  truncate(target_.get(), length_);
  truncate(head_.get(), length_);
  const std::vector<float> kept_row = row_;
  int32_t token = round.next;
  for (int depth = 0; depth < round.depth; ++depth) {
    draft(token, depth);
    token = std::max(llama_get_sampled_token_ith(head_.get(), 0), 0);
  }
  truncate(head_.get(), length_);
  row_ = kept_row;
}

void LlamaRounds::finish() {
  for (llama_context* context : {plain_.get(), target_.get(), head_.get()}) llama_synchronize(context);
}

std::vector<std::vector<float>> LlamaRounds::chain_logits(std::span<const int32_t> text,
                                                          std::span<const int32_t> drafts) {
  llama_set_sampler(head_.get(), 0, nullptr);
  start(text);
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model_.get()));
  std::vector<std::vector<float>> all;
  for (int depth = 0; depth < std::ssize(drafts); ++depth) {
    draft(depth == 0 ? text.back() : drafts[depth - 1], depth);
    const float* logits = llama_get_logits_ith(head_.get(), 0);
    all.emplace_back(logits, logits + vocabulary);
  }
  return all;
}

}  // namespace gatefuse::bench
