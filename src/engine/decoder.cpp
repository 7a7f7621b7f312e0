#include "engine/decoder.h"

#include "engine/setup.h"

namespace gatefuse::engine {

// The parts of the feeds that one step of the runner takes.
struct Decoder::Chunk {
  Step step;
  std::vector<int32_t*> sampled;  // where each output's token goes, if anywhere
};

Setup Decoder::plan(const models::Model& model, const Device& device, const Options& options) {
  return plan_setup(model, device, options, Keeper::caller);
}

Decoder::Decoder(const models::Model& model, Device& device, const Options& options)
    : runner_(model, device, plan(model, device, options), options.progress),
      sequences_(model.state, setup()),
      saved_{runner_.model().state, setup(), runner_.state_parts(), sequences_,
             state::Fingerprints(*model.file)} {
  model.file->check_unchanged();
}

int Decoder::checked(int sequence) const {
  if (sequence < 0 || sequence >= setup().sequences)
    fail(Status::invalid_argument, "sequence: expected 0 to ", setup().sequences - 1, ", got ", sequence);
  return sequence;
}

int Decoder::length(int sequence) const { return sequences_.length(checked(sequence)); }

void Decoder::truncate(int sequence, int length) {
  const int old_length = this->length(sequence);
  if (length < 0 || length > old_length)
    fail(Status::invalid_argument, "length: expected 0 to the sequence's ", old_length, ", got ", length);
  if (length != 0 && length != old_length && model().is_recurrent()) {
    fail(Status::unsupported, "length: a recurrent state cannot go back from ", old_length, " tokens to ",
         length, "; restore a saved state, or start again from 0");
  }
  sequences_.truncate(sequence, length);
}

void Decoder::check(std::span<const Feed> feeds) const {
  const Checker checker("step", Scrutiny::addresses);
  const int context = setup().context;
  std::vector<bool> fed(setup().sequences);
  for (const Feed& feed : feeds) {
    const int64_t held = length(feed.sequence);
    const int64_t count = std::ssize(feed.tokens);
    checker.require(!fed[feed.sequence], "sequence", "expected each one once, got ", feed.sequence, " twice");
    fed[feed.sequence] = true;
    checker.require(held + count <= context, "tokens", "expected at most ", context - held,
                    ", since the sequence holds ", held, " and the context ", context, ", got ", count,
                    "; shorten the text, or load the model with a larger context");
    check_tokens(checker, "tokens", feed.tokens, model().vocabulary());
    checker.require(feed.logit_rows >= 0 && feed.logit_rows <= count, "logit_rows", "expected 0 to the ",
                    count, " tokens, got ", feed.logit_rows);
    checker.require(feed.logit_rows == 0 || feed.logits != nullptr, "logits", "expected a pointer, got null");
    if (feed.sampled == nullptr) continue;
    checker.require(count != 0, "tokens", "expected at least one to sample from, got none");
    feed.sampling.check(checker, model().vocabulary());
    checker.require(!feed.sampling.penalizes() && feed.sampling.biases.empty(), "sampling",
                    "expected no penalty and no bias, which only an engine applies");
  }
}

void Decoder::add(Chunk& chunk, const Feed& feed, int first, int count) {
  const int slot = feed.sequence;
  const int start = sequences_.length(slot);
  if (!sequences_.grow(slot, start + count)) fail(Status::internal, "step: the cache has no room");
  chunk.step.add(slot, sequences_.recurrent_state(slot), start, feed.tokens.subspan(first, count));
  for (int token = first; token < first + count; ++token) {
    const int64_t later = std::ssize(feed.tokens) - 1 - token;
    const int64_t row = feed.logit_rows - 1 - later;
    const bool samples = later == 0 && feed.sampled != nullptr;
    if (row < 0 && !samples) continue;
    chunk.step.want({.slot = slot,
                     .position = start + token - first,
                     .sampling = samples ? &feed.sampling : nullptr,
                     .logits = row >= 0 ? feed.logits + row * model().vocabulary() : nullptr});
    chunk.sampled.push_back(samples ? feed.sampled : nullptr);
  }
}

std::optional<int> Decoder::run(const Chunk& chunk) {
  runner_.queue_pass(chunk.step, sequences_.take_changes());
  const Results results = runner_.queue_draws(chunk.step);
  results.ready();
  runner_.check_file();
  std::optional<int> spoiled;
  for (int output = 0; output < std::ssize(chunk.sampled); ++output) {
    const int32_t token = results.draws.token(output).id;
    if (chunk.sampled[output] != nullptr) *chunk.sampled[output] = token;
    if (token < 0) spoiled = chunk.step.outputs()[output].slot;
  }
  return spoiled;
}

void Decoder::step(std::span<const Feed> feeds) {
  check(feeds);
  std::optional<int> spoiled;
  try {
    Chunk chunk;
    const auto flush = [&] {
      if (const std::optional<int> sequence = run(std::exchange(chunk, {}))) spoiled = sequence;
    };
    for (const Feed& feed : feeds) {
      for (int first = 0; first < std::ssize(feed.tokens);) {
        const int room = setup().chunk_tokens - chunk.step.shape().tokens;
        const int count = std::min(room, static_cast<int>(feed.tokens.size()) - first);
        add(chunk, feed, first, count);
        first += count;
        if (count == room) flush();
      }
    }
    if (chunk.step.shape().tokens != 0) flush();
  } catch (...) {
    for (const Feed& feed : feeds) sequences_.truncate(feed.sequence, 0);
    throw;
  }
  if (spoiled) fail(Status::bad_file, "sequence ", *spoiled, ": ", unusable_logits_text);
}

}  // namespace gatefuse::engine
