// One thread samples a row, so its sums have one order.
#include <atomic>

#include "backends/cpu/operators.h"
#include "backends/cpu/row_kernels.h"
#include "backends/cpu/tiled_logits.h"

namespace gatefuse::cpu {
namespace {

template <class Value>
Value* values_of(const Tensor& tensor, int64_t row = 0) {
  return reinterpret_cast<Value*>(tensor.at(row));
}

template <class Value>
Value* table_row(const Tensor& table, const Tensor& rows, int64_t row) {
  const int32_t index = rows ? values_of<int32_t>(rows)[row] : -1;
  return index >= 0 && index < table.shape[0] ? values_of<Value>(table, index) : nullptr;
}

// top_p needs no cut: a token stays if the likelier ones fall short of the share. If the winner does not
// stay, the next draw is among those likelier ones. Keeping a part q of the chances takes 1 - log(q) draws on
// average.
int32_t choose(TiledLogits& logits, const sampling::Settings& settings, int vocabulary, float* weights) {
  const float peak = logits.peak();
  if (!std::isfinite(peak)) return peak < 0 ? nothing_allowed : unusable_logits;
  if (settings.temperature == 0) return logits.first_at_peak();
  const float top_k_cut = settings.top_k != 0 ? logits.largest(settings.top_k) : -INFINITY;
  float floor = std::max({top_k_cut, peak + std::log(settings.min_p), -FLT_MAX});
  if (settings.top_p == 1) return logits.draw(settings, floor);

  const double total = logits.mass(top_k_cut, weights);
  // All tokens below this one have less than the share that goes.
  floor = std::max<float>(floor, peak + std::log((1 - settings.top_p) * total / vocabulary));
  while (true) {
    const int token = logits.draw(settings, floor);
    if (logits.mass_above(token, weights) < settings.top_p * total) return token;
    floor = std::nextafter(logits[token], INFINITY);
  }
}

void report(const Sample& call, int64_t row, const TiledLogits& given, int32_t token) {
  const bool usable = std::isfinite(given.peak());
  const double log_total = usable ? std::log(given.mass(-INFINITY)) : 0;
  const auto log_probability = [&](int32_t one) {
    return one < 0 ? NAN : static_cast<float>(given[one] - given.peak() - log_total);
  };
  if (call.log_probabilities) values_of<float>(call.log_probabilities)[row] = log_probability(token);
  if (call.top_tokens.empty()) return;
  const std::span top(values_of<int32_t>(call.top_tokens, row), call.top_tokens.columns());
  std::ranges::fill(top, unusable_logits);
  if (usable) given.list_likeliest(top);
  std::ranges::transform(top, values_of<float>(call.top_log_probabilities, row), log_probability);
}

// Gives the copy.
const int32_t* with_drafts(std::span<const int32_t> counts, const Sample& call, int64_t row, int32_t* copy) {
  const auto arrays = sampling::SettingArrays::of(call);
  std::ranges::copy(counts, copy);
  for (int64_t index = arrays.first_draft(row); index <= row; ++index) {
    const int32_t draft = arrays.drafts[index];
    if (draft >= 0 && draft < std::ssize(counts)) copy[draft] = sampling::with_another_draw(copy[draft]);
  }
  return copy;
}

void sample_row(const SampleKernels& kernels, const Sample& call, int64_t row, float* room_to_adjust,
                float* weights, int32_t* room_to_count) {
  const auto vocabulary = static_cast<int>(call.logits.columns());
  const std::span<const float> logits(values_of<float>(call.logits, row), vocabulary);
  const sampling::Settings settings =
      sampling::settings_of(sampling::SettingArrays::of(call), row, vocabulary);
  auto* counts = table_row<int32_t>(call.counts, call.count_rows, row);
  Adjustments adjustments{table_row<float>(call.bias, call.bias_rows, row),
                          table_row<uint32_t>(call.mask, call.mask_rows, row), counts};
  if (counts != nullptr)
    adjustments.penalties = sampling::penalties_of(values_of<float>(call.penalties, row));
  if (counts != nullptr && call.drafts)
    adjustments.counts = with_drafts({counts, logits.size()}, call, row, room_to_count);

  TiledLogits given(kernels, logits);
  int32_t token = unusable_logits;
  if (std::isfinite(given.peak())) {
    if (adjustments.bias != nullptr || adjustments.mask != nullptr || counts != nullptr) {
      TiledLogits adjusted(kernels, logits, adjustments, room_to_adjust);
      token = choose(adjusted, settings, vocabulary, weights);
    } else {
      token = choose(given, settings, vocabulary, weights);
    }
  }
  values_of<int32_t>(call.tokens)[row] = token;
  if (token >= 0 && counts != nullptr && !call.drafts)
    counts[token] = sampling::with_another_draw(counts[token]);
  if (call.log_probabilities || !call.top_tokens.empty()) report(call, row, given, token);
}

}  // namespace

void execute(Context& context, const Sample& operation) {
  const int64_t rows = operation.logits.shape[0];
  const int64_t workers = std::min<int64_t>(rows, context.threads);
  const bool adjusts = operation.bias || operation.mask || operation.counts;
  const int64_t padded = round_up(operation.logits.columns(), tile_tokens);
  const Tensor adjusted = context.arena.take(Type::f32, {workers, adjusts ? padded : 0});
  const Tensor weights = context.arena.take(Type::f32, {workers, operation.top_p ? padded : 0});
  const Tensor counts = context.arena.take(Type::i32, {workers, operation.drafts ? padded : 0});
  context.kernel_name = "tiles";
  if (context.planning()) return;
  std::atomic<int64_t> next = 0;
  context.for_rows(workers, padded * rows / workers, [&](int64_t worker) {
    for (int64_t row = next++; row < rows; row = next++) {
      sample_row(*context.kernels.rows->sample, operation, row, values_of<float>(adjusted, worker),
                 values_of<float>(weights, worker), values_of<int32_t>(counts, worker));
    }
  });
}

void execute(Context& context, const AcceptDrafts& operation) {
  if (context.planning()) return;
  const Acceptance acceptance(operation);
  for (int sequence = 0; sequence < acceptance.sequences(); ++sequence) acceptance.settle(sequence);
}

}  // namespace gatefuse::cpu
