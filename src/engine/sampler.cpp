#include "engine/sampler.h"

namespace gatefuse::engine {
namespace {

template <class Value>
const Value* values_in(const Tensor& tensor) {
  return static_cast<const Value*>(tensor.data);
}

// The settings of Sample, with an entry for each output.
struct Settings {
  void add(const Output& output, int32_t mask_row) {
    static const Sampling greedy;
    const Sampling& sampling = output.sampling != nullptr ? *output.sampling : greedy;
    temperatures.push_back(sampling.temperature);
    top_k.push_back(sampling.top_k);
    top_p.push_back(sampling.top_p);
    min_p.push_back(sampling.min_p);
    seeds.push_back(sampling.seed);
    positions.push_back(output.position);
    bias_rows.push_back(sampling.biases.empty() ? -1 : output.slot);
    mask_rows.push_back(mask_row);
    count_rows.push_back(sampling.penalizes() ? output.slot : -1);
    penalties.insert(penalties.end(),
                     {sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty});
    depths.push_back(output.drafts);
  }

  void pack_draws(Sample& sample, Packer& packer) const {
    sample.temperatures = packer.add(Type::f32, temperatures);
    sample.top_k = packer.add(Type::i32, top_k);
    sample.top_p = packer.add(Type::f32, top_p);
    sample.min_p = packer.add(Type::f32, min_p);
    sample.seeds = packer.add(Type::i64, seeds);
    sample.positions = packer.add(Type::i32, positions);
  }

  void pack_counts(Sample& sample, const Tensor& counts, Packer& packer) const {
    sample.counts = counts;
    sample.count_rows = packer.add(Type::i32, count_rows);
    sample.penalties =
        Tensor::dense(packer.add(Type::f32, penalties).data, Type::f32, {std::ssize(count_rows), 3});
  }

  std::vector<float> temperatures, top_p, min_p, penalties;
  std::vector<int32_t> top_k, positions, bias_rows, mask_rows, count_rows, depths;
  std::vector<uint64_t> seeds;
};

bool names_a_row(const std::vector<int32_t>& rows) {
  return std::ranges::any_of(rows, [](int32_t row) { return row >= 0; });
}

// In a round, each token has a mask of its own.
int mask_rows_of(const Setup& setup) {
  return setup.table_rows != 0 ? std::max(setup.table_rows, most_round_tokens) : 0;
}

}  // namespace

Draws::Draws(std::span<const Output> outputs, int64_t vocabulary) {
  const int64_t rows = std::ssize(outputs);
  int64_t top = -1;
  for (const Output& output : outputs)
    top = std::max<int64_t>(top, output.top_log_probabilities.value_or(-1));
  tokens = Tensor::dense(nullptr, Type::i32, {rows});
  if (top >= 0) log_probabilities = Tensor::dense(nullptr, Type::f32, {rows});
  if (top <= 0) return;
  top_tokens = Tensor::dense(nullptr, Type::i32, {rows, std::min(top, vocabulary)});
  top_log_probabilities = Tensor::dense(nullptr, Type::f32, {rows, top_tokens.columns()});
}

size_t Draws::bytes() const {
  return tokens.bytes() + (log_probabilities ? log_probabilities.bytes() : 0) +
         (top_tokens ? 2 * top_tokens.bytes() : 0);
}

Draws Draws::at(void* memory) const {
  Draws placed = *this;
  auto next = reinterpret_cast<uintptr_t>(memory);
  for (Tensor* tensor :
       {&placed.tokens, &placed.log_probabilities, &placed.top_tokens, &placed.top_log_probabilities}) {
    if (!*tensor) break;
    tensor->data =
        reinterpret_cast<void*>(next);  // NOLINT(performance-no-int-to-ptr): there may be no memory
    next += tensor->bytes();
  }
  return placed;
}

Token Draws::token(int output, std::optional<int> top) const {
  Token token{{values_in<int32_t>(tokens)[output]}};
  if (!top) return token;
  token.log_probability = values_in<float>(log_probabilities)[output];
  const int64_t columns = top_tokens ? top_tokens.columns() : 0;
  for (int64_t rank = 0; rank < std::min<int64_t>(*top, columns); ++rank) {
    token.likeliest.push_back({values_in<int32_t>(top_tokens)[output * columns + rank],
                               values_in<float>(top_log_probabilities)[output * columns + rank]});
  }
  return token;
}

Sampler::Sampler(const Setup& setup, int64_t vocabulary, const state::Memory::Allocate& allocate)
    : bias_(Tensor::dense(nullptr, Type::f32, {setup.table_rows, vocabulary})),
      mask_(Tensor::dense(nullptr, Type::i32, {mask_rows_of(setup), divide_up(vocabulary, 32)})),
      counts_(Tensor::dense(nullptr, Type::i32, {setup.table_rows, vocabulary})) {
  for (Tensor* table : {&bias_, &mask_, &counts_}) table->data = allocate(table->bytes());
}

void Sampler::begin(int slot, const Sampling& sampling, std::span<const int32_t> prompt,
                    std::span<const int32_t> answer, program::Uploads& uploads) const {
  if (!sampling.biases.empty()) {
    std::vector<float> row(bias_.columns());
    for (const auto& [token, bias] : sampling.biases) row[token] += bias;
    uploads.add(bias_.at(slot), row);
  }
  if (sampling.penalizes()) {
    std::vector<int32_t> row(counts_.columns());
    for (const int32_t token : prompt) row[token] = 1;
    for (const int32_t token : answer) row[token] += 2;
    uploads.add(counts_.at(slot), row);
  }
}

void Sampler::set_masks(std::span<const uint32_t> masks, program::Uploads& uploads) const {
  uploads.add(mask_.data, masks);
}

std::vector<Sample> Sampler::operations(std::span<const Output> outputs, const Tensor& logits,
                                        const Draws& draws, Packer& packer, const Tensor& drafted_ids) const {
  std::vector<Sample> all;
  int32_t masks = 0;
  for (int64_t first = 0; first < std::ssize(outputs); first += logits.shape[0]) {
    const int64_t count = std::min(logits.shape[0], std::ssize(outputs) - first);
    const auto own = [&](const Tensor& tensor) { return tensor ? tensor.slice(0, first, count) : tensor; };
    Settings settings;
    for (const Output& output : outputs.subspan(first, count))
      settings.add(output, output.is_masked ? masks++ : -1);
    Sample& sample = all.emplace_back(Sample{.logits = logits.slice(0, 0, count),
                                             .tokens = own(draws.tokens),
                                             .log_probabilities = own(draws.log_probabilities),
                                             .top_tokens = own(draws.top_tokens),
                                             .top_log_probabilities = own(draws.top_log_probabilities)});
    // What no output uses is left out, so that a device may take a shorter way.
    if (std::ranges::max(settings.temperatures) != 0) settings.pack_draws(sample, packer);
    if (names_a_row(settings.bias_rows)) {
      sample.bias = bias_;
      sample.bias_rows = packer.add(Type::i32, settings.bias_rows);
    }
    if (names_a_row(settings.mask_rows)) {
      sample.mask = mask_;
      sample.mask_rows = packer.add(Type::i32, settings.mask_rows);
    }
    if (names_a_row(settings.count_rows)) {
      settings.pack_counts(sample, counts_, packer);
      sample.drafts = own(drafted_ids);
      if (drafted_ids) sample.depths = packer.add(Type::i32, settings.depths);
    }
  }
  return all;
}

Sample Sampler::for_drafts(std::span<const Output> outputs, Packer& packer) const {
  Settings settings;
  for (const Output& output : outputs) settings.add(output, -1);
  Sample sample{.bias = bias_, .bias_rows = packer.add(Type::i32, settings.bias_rows)};
  settings.pack_draws(sample, packer);
  settings.pack_counts(sample, counts_, packer);
  // These zeros keep it from counting.
  sample.drafts = sample.depths = packer.add(Type::i32, std::vector<int32_t>(outputs.size()));
  return sample;
}

}  // namespace gatefuse::engine
