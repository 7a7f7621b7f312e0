#include "decoder/decoder.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/cgroup.h"
#include "base/cpu_allowance.h"
#include "base/host.h"

namespace gatefuse::decoder {

Capacity capacity_of(const Model& model, const DeviceInfo& device, const Options& options) {
  const Checker checker("model", Scrutiny::shapes);
  const auto setting = [&](const char* name, int given, int most, int fallback) {
    checker.require(given >= 0 && given <= most, name, "expected 1 to ", most, ", or 0 for the default, got ",
                    given);
    return given != 0 ? given : fallback;
  };
  options.arithmetic.check(checker);
  setting("threads", options.threads, ThreadPool::most_threads, 0);
  Capacity capacity{setting("context", options.context, 1 << 24, std::min(model.trained_context, 8192)),
                    setting("sequences", options.sequences, 4096, 1)};
  // An expert's weights are read once for each chunk. Caches and memory set the upper end.
  const int chunk = setting("chunk_tokens", options.chunk_tokens, 1 << 16, device.host_memory ? 1024 : 4096);
  capacity.chunk_tokens =
      static_cast<int>(std::min<int64_t>(chunk, int64_t{capacity.context} * capacity.sequences));
  capacity.fused = device.fuses && device.fuses_gates && !options.arithmetic.batch_invariant;
  return capacity;
}

namespace {

int threads_of(const Options& options) { return options.threads != 0 ? options.threads : cpu_allowance(); }

// A CPU's own threads would compete with these.
int sampler_threads(const DeviceInfo& device, const Capacity& capacity, int threads) {
  return device.host_memory ? 1 : std::min({threads, capacity.sequences, 8});
}

// Names only settings that are enough.
std::string way_to_fit(Options options, const DeviceInfo& device,
                       const std::function<bool(const Options&)>& fits) {
  constexpr int shortest_useful_context = 256;
  if (std::exchange(options.host_layers, std::nullopt) && fits(options))
    return "leave it to gatefuse how many experts stay on the CPU, or take a smaller quantization";
  const bool several = std::exchange(options.sequences, 1) > 1;
  options.context = shortest_useful_context;
  if (fits(options))
    return join_text("choose a smaller context", several ? " or fewer sequences" : "",
                     ", or take a smaller quantization");
  const bool limited = cgroup_memory_limit() == host_memory_bytes();
  return join_text("take a smaller quantization or model", device.host_memory ? "" : ", or another device",
                   limited ? ", or raise the memory limit of the container (cgroup)" : "");
}

// A token whose logits are wanted.
struct Output {
  float* logits;  // where they go, if anywhere
  const Feed* feed;
  bool samples;
  int position;
};

}  // namespace

Placement placement_of(const Model& model, const Device& device, const Options& options) {
  const auto plan = [&](const Options& tried) {
    return plan_placement(model, capacity_of(model, device.info(), tried), tried.arithmetic, device,
                          threads_of(tried), tried.host_layers, tried.device_budget);
  };
  const auto fits = [&](const Options& tried) {
    try {
      plan(tried);
      return true;
    } catch (const Error&) {
      return false;
    }
  };
  try {
    return plan(options);
  } catch (const DoesNotFit& error) {
    fail(error.status(), error.what(), "; ", way_to_fit(options, device.info(), fits));
  }
}

Decoder::Decoder(const Model& model, Device& device, const Options& options)
    : capacity_(capacity_of(model, device.info(), options)),
      placement_(placement_of(model, device, options)),
      reads_file_(device.info().host_memory || placement_.host_layers != 0),
      runner_(
          model, device, capacity_, placement_, options.arithmetic, threads_of(options),
          options.progress ? options.progress : [](size_t, size_t) {}),
      lengths_(capacity_.sequences),
      samplers_(sampler_threads(device.info(), capacity_, threads_of(options))) {
  model.file->check_unchanged();
}

bool Decoder::is_recurrent() const {
  return std::ranges::any_of(
      model().layers, [](const Layer& layer) { return std::holds_alternative<DeltaMixer>(layer.mixer); });
}

int Decoder::length(int sequence) const {
  if (sequence < 0 || sequence >= capacity_.sequences)
    fail(Status::invalid_argument, "sequence: expected 0 to ", capacity_.sequences - 1, ", got ", sequence);
  return lengths_[sequence];
}

void Decoder::truncate(int sequence, int length) {
  const int old_length = this->length(sequence);
  if (length < 0 || length > old_length)
    fail(Status::invalid_argument, "length: expected 0 to the sequence's ", old_length, ", got ", length);
  if (length != 0 && length != old_length && is_recurrent()) {
    fail(Status::unsupported, "length: a recurrent state cannot go back from ", old_length, " tokens to ",
         length, "; restore a saved state, or start again from 0");
  }
  lengths_[sequence] = length;
}

void Decoder::check(std::span<const Feed> feeds) const {
  const Checker checker("step", Scrutiny::addresses);
  std::vector<bool> fed(capacity_.sequences);
  for (const Feed& feed : feeds) {
    const int64_t held = length(feed.sequence);
    const int64_t count = std::ssize(feed.tokens);
    checker.require(!fed[feed.sequence], "sequence", "expected each one once, got ", feed.sequence, " twice");
    fed[feed.sequence] = true;
    checker.require(held + count <= capacity_.context, "tokens", "expected at most ",
                    capacity_.context - held, ", since the sequence holds ", held, " and the context ",
                    capacity_.context, ", got ", count,
                    "; shorten the text, or load the model with a larger context");
    for (const int32_t id : feed.tokens) {
      checker.require(id >= 0 && id < model().vocabulary(), "tokens", "expected ids from 0 to ",
                      model().vocabulary() - 1, ", got ", id);
    }
    checker.require(feed.logit_rows >= 0 && feed.logit_rows <= count, "logit_rows", "expected 0 to the ",
                    count, " tokens, got ", feed.logit_rows);
    checker.require(feed.logit_rows == 0 || feed.logits != nullptr, "logits", "expected a pointer, got null");
    if (feed.sampled == nullptr) continue;
    checker.require(count != 0, "tokens", "expected at least one to sample from, got none");
    feed.sampling.check(checker);
  }
}

void Decoder::step(std::span<const Feed> feeds, const StepProgress& progress) {
  check(feeds);
  const std::vector<int> before = lengths_;
  spoiled_ = -1;
  bool stopped = false;
  const StepProgress report = [&](double done, int64_t total) {
    stopped = true;
    progress(done, total);
    stopped = false;
  };
  try {
    run_passes(feeds, progress ? report : progress);
  } catch (...) {
    for (const Feed& feed : feeds) lengths_[feed.sequence] = 0;
    if (stopped) runner_.wait();
    if (stopped && !is_recurrent()) lengths_ = before;
    throw;
  }
  if (spoiled_ >= 0) {
    fail(Status::bad_file, "sequence ", spoiled_.load(),
         ": the logits are not finite, so the weights are damaged or a value passed the cache's range; "
         "download the file again, or take another quantization");
  }
}

void Decoder::run_passes(std::span<const Feed> feeds, const StepProgress& progress) {
  int64_t total = 0;
  for (const Feed& feed : feeds) total += std::ssize(feed.tokens);
  std::vector<Piece> pieces;
  int64_t done = 0;
  int taken = 0;
  for (const Feed& feed : feeds) {
    for (int first = 0; first < std::ssize(feed.tokens);) {
      const int count =
          std::min(capacity_.chunk_tokens - taken, static_cast<int>(feed.tokens.size()) - first);
      pieces.push_back({&feed, first, count});
      first += count;
      taken += count;
      if (taken != capacity_.chunk_tokens && done + taken != total) continue;
      const Runner::PassProgress report = [&](double share) {
        progress(static_cast<double>(done) + share * taken, total);
      };
      run(pieces, progress ? report : nullptr);
      pieces.clear();
      done += std::exchange(taken, 0);
    }
  }
}

void Decoder::run(std::span<const Piece> pieces, const Runner::PassProgress& progress) {
  const int64_t vocabulary = model().vocabulary();
  std::array<std::vector<int32_t>, static_cast<size_t>(Index::end)> arrays;
  const auto array = [&](Index index) -> std::vector<int32_t>& {
    return arrays.at(static_cast<size_t>(index));
  };
  std::vector<Output> outputs;
  int tokens = 0;
  for (const auto& [feed, first, count] : pieces) {
    int& length = lengths_[feed->sequence];
    array(Index::starts).push_back(tokens);
    array(Index::lengths).push_back(length + count);
    array(Index::slots).push_back(feed->sequence);
    for (int i = first; i < first + count; ++i, ++tokens, ++length) {
      array(Index::ids).push_back(feed->tokens[i]);
      array(Index::positions).push_back(length);
      array(Index::token_slots).push_back(feed->sequence);
      const int64_t later = std::ssize(feed->tokens) - 1 - i;
      const int64_t row = feed->logit_rows - 1 - later;
      const bool samples = later == 0 && feed->sampled != nullptr;
      if (row < 0 && !samples) continue;
      array(Index::output_rows).push_back(tokens);
      outputs.push_back({row >= 0 ? feed->logits + row * vocabulary : nullptr, feed, samples, length});
    }
  }
  const StepShape shape{tokens, static_cast<int>(pieces.size()), static_cast<int>(outputs.size())};
  std::vector<int32_t> indices(shape.size());
  for (size_t i = 0; i < arrays.size(); ++i)
    std::ranges::copy(arrays.at(i), indices.begin() + shape.offset(static_cast<Index>(i)));

  runner_.run(shape, indices, progress, samplers_, [&](int64_t output, std::span<const float> logits) {
    const auto& [destination, feed, samples, position] = outputs[output];
    if (destination != nullptr) std::ranges::copy(logits, destination);
    if (samples) *feed->sampled = sample(logits, feed->sampling, position);
    if (samples ? *feed->sampled < 0 : !are_usable(logits)) spoiled_ = feed->sequence;
  });
  if (reads_file_) model().file->check_unchanged();
}

}  // namespace gatefuse::decoder
