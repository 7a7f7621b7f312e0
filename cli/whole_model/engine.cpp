#include "whole_model/engine.h"

#include "text.h"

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

weights::CacheCounts ExpertTally::counts() const {
  const weights::CacheCounts now = runner_.expert_counts();
  return {now.hits - before_.hits, now.copied - before_.copied, now.computed - before_.computed};
}

std::string ExpertTally::text() const {
  const auto [hits, copied, computed] = counts();
  const auto all = static_cast<double>(hits + copied + computed);
  if (all == 0) return "";
  const auto share = [all](int64_t count) { return share_text(static_cast<double>(count) / all); };
  return join_text(share(hits), " hits, ", share(copied), " copied, ", share(computed), " on the CPU");
}

}  // namespace gatefuse::cli
