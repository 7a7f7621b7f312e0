#include <algorithm>
#include <cstring>
#include <limits>

#include "backends/reference/operators.h"

namespace gatefuse::reference {
namespace {

// One sequence, with all views as [tokens, heads, size].
struct Sequence {
  Tensor q, k, v;
  bool causal;
  double scale;
  double out_scale = 1;
  int64_t window = 0;
  Matrix sinks;
};

std::vector<double> decode_head(const Tensor& tensor, int64_t head) {
  const Tensor rows = tensor.select(1, head);
  std::vector<double> values(rows.rows() * rows.columns());
  for (int64_t row = 0; row < rows.rows(); ++row) decode_row(rows, row, &values[row * rows.columns()]);
  return values;
}

// `weights` holds the logits of the keys whose values start at `values`.
void mix(std::vector<double>& weights, double sink, const double* values, double out_scale,
         std::span<Number> out) {
  const double peak = std::max(std::ranges::max(weights), sink);
  double sum = std::exp(sink - peak);
  for (double& weight : weights) sum += weight = std::exp(weight - peak);
  for (const double weight : weights) {
    const double factor = weight / sum * out_scale;
    for (Number& number : out) {
      const double term = factor * *values++;
      number = {number.value + term, number.size + term * term};
    }
  }
  for (Number& number : out) number.size = std::max(std::sqrt(number.size), std::abs(number.value));
}

void attend(const Sequence& sequence, Matrix& out, int64_t first_token) {
  const int64_t queries = sequence.q.shape[0];
  const int64_t heads = sequence.q.shape[1];
  const int64_t size = sequence.q.columns();
  const int64_t length = sequence.k.shape[0];
  const int64_t group = heads / sequence.k.shape[1];
  std::vector<double> keys;
  std::vector<double> values;
  std::vector<double> logits;
  for (int64_t head = 0; head < heads; ++head) {
    if (head % group == 0) {
      keys = decode_head(sequence.k, head / group);
      values = decode_head(sequence.v, head / group);
    }
    const std::vector<double> q = decode_head(sequence.q, head);
    const double sink =
        sequence.sinks.rows() != 0 ? sequence.sinks[0][head].value : -std::numeric_limits<double>::infinity();
    for (int64_t query = 0; query < queries; ++query) {
      const int64_t end = sequence.causal ? length - queries + query + 1 : length;
      if (end <= 0) continue;
      const int64_t begin = sequence.window != 0 ? std::max<int64_t>(end - sequence.window, 0) : 0;
      logits.clear();
      for (int64_t key = begin; key < end; ++key)
        logits.push_back(sequence.scale * dot(&q[query * size], &keys[key * size], size));
      mix(logits, sink, &values[begin * sequence.v.columns()], sequence.out_scale,
          out[(first_token + query) * heads + head]);
    }
  }
}

// A slot's first tokens as [length, kv_heads, size]. Those that lie in pages are copied to `memory`.
Tensor tokens_of(const Tensor& cache, const Tensor& page_table, int64_t slot, int64_t length,
                 std::vector<std::byte>& memory) {
  if (!page_table) return cache.select(0, slot).slice(0, 0, length);
  const int64_t page_tokens = cache.shape[1];
  memory.resize(length * cache.shape[2] * cache.row_bytes());
  const Tensor tokens = Tensor::dense(memory.data(), cache.type, {length, cache.shape[2], cache.columns()});
  for (int64_t position = 0; position < length; ++position) {
    const int64_t entry = reinterpret_cast<const int32_t*>(page_table.at(slot))[position / page_tokens];
    const int64_t page = entry >= 0 && entry < cache.shape[0] ? entry : 0;
    for (int64_t head = 0; head < cache.shape[2]; ++head)
      std::memcpy(tokens.at(position, head), cache.at(page, position % page_tokens, head), cache.row_bytes());
  }
  return tokens;
}

}  // namespace

Matrix evaluate(const Attention& call) {
  Matrix out(call.q.rows(), call.v.columns());
  for (int64_t batch = 0; batch < call.q.shape[0]; ++batch) {
    attend({call.q.select(0, batch), call.k.select(0, batch), call.v.select(0, batch), call.causal,
            call.options.scale_for(call.q.columns()), call.out_scale},
           out, batch * call.q.shape[1]);
  }
  return out;
}

Matrix evaluate(const CachedAttention& call) {
  Matrix out(call.q.rows(), call.v_cache.columns());
  const int64_t tokens = call.q.shape[0];
  const int64_t count = call.slots.shape[0];
  const auto entry = [](const Tensor& array, int64_t index) -> int64_t {
    return static_cast<const int32_t*>(array.data)[index];
  };
  const CacheShape shape = cache_shape(call.k_cache, call.page_table);
  std::vector<std::byte> keys;
  std::vector<std::byte> values;
  int64_t start = 0;
  for (int64_t index = 0; index < count; ++index) {
    start = std::clamp(entry(call.query_starts, index), start, tokens);
    const int64_t end =
        index + 1 < count ? std::clamp(entry(call.query_starts, index + 1), start, tokens) : tokens;
    const int64_t slot = entry(call.slots, index);
    const int64_t length = entry(call.key_lengths, index);
    if (slot < 0 || slot >= shape.slots || length <= 0 || length > shape.capacity) continue;
    attend({call.q.slice(0, start, end - start), tokens_of(call.k_cache, call.page_table, slot, length, keys),
            tokens_of(call.v_cache, call.page_table, slot, length, values), true,
            call.options.scale_for(call.q.columns()), 1, call.window, load(call.sinks)},
           out, start);
  }
  const Matrix gate = load(call.gate);
  for (int64_t row = 0; row < gate.rows(); ++row) {
    for (int64_t i = 0; i < gate.columns(); ++i) {
      const double share = logistic(gate[row][i].value);
      out[row][i] = {out[row][i].value * share, out[row][i].size * share};
    }
  }
  return out;
}

Matrix evaluate(const LatentAttention& call) {
  const int64_t latent_size = call.q.columns();
  std::vector<float> memory(call.q.rows() * call.cache.columns());
  const Tensor q =
      Tensor::dense(memory.data(), Type::f32, {call.q.shape[0], call.q.shape[1], call.cache.columns()});
  store(load(call.q), q.slice(2, 0, latent_size));
  store(load(call.q_rotary), q.slice(2, latent_size, call.q_rotary.columns()));
  return evaluate(CachedAttention{.q = q,
                                  .k_cache = call.cache,
                                  .v_cache = call.latents(),
                                  .query_starts = call.query_starts,
                                  .key_lengths = call.key_lengths,
                                  .slots = call.slots,
                                  .options = call.options,
                                  .page_table = call.page_table});
}

}  // namespace gatefuse::reference
