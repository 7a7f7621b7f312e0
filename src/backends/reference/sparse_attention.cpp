#include <algorithm>
#include <numeric>

#include "backends/reference/operators.h"

namespace gatefuse::reference {
namespace {

std::vector<double> decoded(const Tensor& heads, int64_t head) {
  std::vector<double> values(heads.columns());
  decode_row(heads, head, values.data());
  return values;
}

// The heads [kv_heads, size] at a position of a token's sequence.
Tensor cached(const Tensor& cache, const BlockedQueries& queries, int64_t token, int64_t position) {
  const int64_t slot = queries.list(cache).slots[token];
  if (!queries.page_table) return cache.select(0, slot).select(0, position);
  const int64_t page_tokens = cache.shape[1];
  const int64_t entry = reinterpret_cast<const int32_t*>(queries.page_table.at(slot))[position / page_tokens];
  return cache.select(0, entry >= 0 && entry < cache.shape[0] ? entry : 0).select(0, position % page_tokens);
}

std::vector<double> block_scores(const SelectBlocks& call, int64_t token) {
  const QueryList queries = call.queries.list(call.k_cache);
  std::vector<double> scores(queries.whole_blocks(token));
  for (int64_t head = 0; head < call.q.shape[1]; ++head) {
    const std::vector<double> query = decoded(call.q.select(0, token), head);
    for (int64_t block = 0; block < std::ssize(scores); ++block) {
      const int64_t last = (block + 1) * queries.block_tokens - 1;
      const std::vector<double> key = decoded(cached(call.k_cache, call.queries, token, last), 0);
      scores[block] += std::fmax(dot(query.data(), key.data(), std::ssize(key)), 0);
    }
  }
  return scores;
}

void attend(const SparseAttention& call, int64_t token, int64_t head, std::span<const int> positions,
            std::span<Number> out) {
  const auto row = [&](const Tensor& cache, int position) {
    return decoded(cached(cache, call.queries, token, position), head / call.group());
  };
  const int64_t size = call.q.columns();
  const std::vector<double> query = decoded(call.q.select(0, token), head);
  std::vector<double> weights;
  for (const int position : positions)
    weights.push_back(call.options.scale_for(size) *
                      dot(query.data(), row(call.k_cache, position).data(), size));
  const double peak = std::ranges::max(weights);
  double sum = 0;
  for (double& weight : weights) sum += weight = std::exp(weight - peak);
  for (size_t key = 0; key < weights.size(); ++key) {
    const std::vector<double> value = row(call.v_cache, positions[key]);
    for (int64_t i = 0; i < size; ++i) {
      const double term = weights[key] / sum * value[i];
      out[i] = {out[i].value + term, out[i].size + term * term};
    }
  }
  const std::vector<double> gate =
      call.gate ? decoded(call.gate.select(0, token), head) : std::vector<double>();
  for (int64_t i = 0; i < size; ++i) {
    const double share = call.gate ? logistic(gate[i]) : 1;
    out[i] = {out[i].value * share, std::max(std::sqrt(out[i].size), std::abs(out[i].value)) * share};
  }
}

}  // namespace

Matrix evaluate(const SelectBlocks& call) {
  const QueryList queries = call.queries.list(call.k_cache);
  Matrix lists(call.q.shape[0], call.top_k + 1);
  for (int64_t token = 0; token < lists.rows(); ++token) {
    const std::vector<double> scores = block_scores(call, token);
    std::vector<int> blocks(scores.size());
    std::iota(blocks.begin(), blocks.end(), 0);
    std::ranges::stable_sort(blocks, std::greater(), [&](int block) { return scores[block]; });
    blocks.resize(std::min<size_t>(blocks.size(), call.top_k));
    std::ranges::sort(blocks);
    if (queries.length(token) % queries.block_tokens != 0) blocks.push_back(queries.whole_blocks(token));
    blocks.resize(lists.columns(), -1);
    for (int64_t entry = 0; entry < lists.columns(); ++entry) lists[token][entry].value = blocks[entry];
  }
  return lists;
}

Matrix evaluate(const SparseAttention& call) {
  const QueryList queries = call.queries.list(call.k_cache);
  const int64_t heads = call.q.shape[1];
  Matrix out(call.q.rows(), call.q.columns());
  for (int64_t token = 0; token < call.q.shape[0]; ++token) {
    const auto* blocks = reinterpret_cast<const int32_t*>(call.blocks.at(token));
    std::vector<int> positions;
    for (int index = 0; index < queries.listed_keys(token, call.blocks.columns()); ++index) {
      if (const int position = queries.listed_position(blocks, index, queries.length(token)); position >= 0)
        positions.push_back(position);
    }
    for (int64_t head = 0; head < heads && !positions.empty(); ++head)
      attend(call, token, head, positions, out[token * heads + head]);
  }
  return out;
}

}  // namespace gatefuse::reference
