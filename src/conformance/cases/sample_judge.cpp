#include "conformance/cases/sample_judge.h"

#include <cstring>

#include "backends/reference/sample.h"

namespace gatefuse::conformance {
namespace {

constexpr double share_tolerance = 1e-4;  // of top_p and min_p
constexpr double score_tolerance = 1e-4;

struct Expected {
  reference::SampledRow row;
  int32_t token;
  double loosest_cut = 0;
  int32_t sure_candidate = 0;  // the best of those that stay under the strictest cut
  std::vector<int32_t> top;

  Expected(const Sample& call, int64_t index) : row(call, index), token(row.fault()) {
    if (call.top_tokens) top = row.likeliest(call.top_tokens.columns());
    if (row.fault() != 0) return;
    token = row.winner(row.cut());
    loosest_cut = row.cut(share_tolerance);
    sure_candidate = row.winner(row.cut(-share_tolerance));
  }

  bool accepts(int32_t got, int64_t vocabulary) const {
    if (got == token) return true;
    if (token < 0 || got < 0 || got >= vocabulary) return false;
    if (row.settings().temperature == 0) return row.score(got) < 0 && row.score(got) > -single_tolerance;
    return row.adjusted(got) >= loosest_cut && row.score(got) >= row.score(sure_candidate) - score_tolerance;
  }

  bool accepts_log_probability(float got, int32_t of) const {
    const double expected = row.log_probability(of);
    if (!std::isfinite(expected)) return std::isnan(expected) ? std::isnan(got) : got == expected;
    return std::abs(got - expected) <= single_tolerance * std::max(1.0, -expected);
  }
};

template <class Value>
Value value_of(const Tensor& tensor, int64_t row, int64_t column) {
  return reinterpret_cast<const Value*>(tensor.at(row))[column];
}

Verdict judge(const Problem& problem, const Sample& call, std::span<const Expected> rows,
              const Outputs& outputs) {
  const auto result = [&](const Tensor& output) { return problem.result(outputs, output); };
  const HostTensor counts = call.counts ? HostTensor::copy_of(call.counts) : HostTensor();
  for (int64_t index = 0; index < std::ssize(rows); ++index) {
    const Expected& expected = rows[index];
    const auto wrong = [&](const char* name, auto got, auto instead) {
      const sampling::Settings& settings = expected.row.settings();
      return failure(join_text(name, ": row ", index, ": got ", got, ", expected ", instead, " (temperature ",
                               settings.temperature, ", top_k ", settings.top_k, ", top_p ", settings.top_p,
                               ", min_p ", settings.min_p, ")"));
    };
    const auto token = value_of<int32_t>(result(call.tokens), 0, index);
    if (!expected.accepts(token, call.logits.columns())) return wrong("tokens", token, expected.token);
    if (token >= 0 && expected.row.counts() != nullptr)
      counts.data<int32_t>()[expected.row.counts() - static_cast<int32_t*>(call.counts.data) + token] += 2;
    if (call.log_probabilities) {
      const auto got = value_of<float>(result(call.log_probabilities), 0, index);
      if (!expected.accepts_log_probability(got, token))
        return wrong("log_probabilities", got, expected.row.log_probability(token));
    }
    for (int64_t rank = 0; rank < std::ssize(expected.top); ++rank) {
      const auto top = value_of<int32_t>(result(call.top_tokens), index, rank);
      if (top != expected.top[rank]) return wrong("top_tokens", top, expected.top[rank]);
      const auto got = value_of<float>(result(call.top_log_probabilities), index, rank);
      if (!expected.accepts_log_probability(got, top))
        return wrong("top_log_probabilities", got, expected.row.log_probability(top));
    }
  }
  if (counts.bytes() != 0 && std::memcmp(counts.data(), result(call.counts).data, counts.bytes()) != 0)
    return failure("counts: expected 2 more for each drawn token, and no other change");
  return {};
}

}  // namespace

bool may_draw(const Sample& call, int64_t row, int32_t token) {
  return Expected(call, row).accepts(token, call.logits.columns());
}

void expect_samples(Problem& problem, const Sample& call) {
  std::vector<Expected> rows;
  rows.reserve(call.logits.shape[0]);
  for (int64_t row = 0; row < call.logits.shape[0]; ++row) rows.emplace_back(call, row);
  problem.expect([&problem, &call, rows = std::move(rows)](const Outputs& outputs) {
    return judge(problem, call, rows, outputs);
  });
}

}  // namespace gatefuse::conformance
