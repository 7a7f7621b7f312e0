#include "whole_model/engine.h"

namespace gatefuse::cli {

void OwnEngine::reserve(int context, int sequences) {
  if (!decoder_ || context > options_.context || sequences > options_.sequences) {
    options_.context = context;
    options_.sequences = sequences;
    decoder_.reset();
    decoder_ = std::make_unique<engine::Decoder>(model_, device_, options_);
  }
  rewind(0);
}

bool OwnEngine::rewind(int length) {
  if (length != 0 && model_.is_recurrent()) return false;
  for (int sequence = 0; sequence < options_.sequences; ++sequence)
    decoder_->truncate(sequence, std::min(length, decoder_->length(sequence)));
  return true;
}

std::span<const float> OwnEngine::step(std::span<const int32_t> ids, int sequences, int logit_rows) {
  const size_t share = ids.size() / sequences;
  const size_t values = logit_rows * vocabulary();
  logits_.resize(sequences * values);
  std::vector<engine::Feed> feeds;
  feeds.reserve(sequences);
  for (int sequence = 0; sequence < sequences; ++sequence)
    feeds.push_back(
        {sequence, ids.subspan(sequence * share, share), logit_rows, logits_.data() + sequence * values});
  decoder_->step(feeds);
  return logits_;
}

}  // namespace gatefuse::cli
