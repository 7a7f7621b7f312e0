// The operators that carry a state from token to token.
#include <algorithm>

#include "backends/reference/operators.h"

namespace gatefuse::reference {
namespace {

void clear_rows(Matrix& matrix, int64_t first, int64_t count) {
  for (int64_t row = first; row < first + count; ++row) std::ranges::fill(matrix[row], Number{});
}

// Gives the first row of the copy.
int64_t copy_rows(Matrix& matrix, int64_t from, int64_t to, int64_t count) {
  for (int64_t row = 0; from != to && row < count; ++row) matrix.set_row(to + row, matrix[from + row]);
  return to;
}

std::vector<double> normalized(std::span<const Number> head, double eps, double scale) {
  double squares = eps;
  for (const Number& number : head) squares += number.value * number.value;
  std::vector<double> values;
  for (const Number& number : head) values.push_back(number.value * scale / std::sqrt(squares));
  return values;
}

double softplus(double value) { return std::max(value, 0.0) + std::log1p(std::exp(-std::abs(value))); }

// Convolves the heads of one of [q | k | v], whose channels start at `first`.
Matrix convolved(const GatedDelta& call, const Tensor& x, int64_t first, Matrix& past) {
  const int64_t size = x.columns();
  Matrix out(x.rows(), size);
  for (int64_t head = 0; head < x.shape[1]; ++head, first += size) {
    const Advanced part = evaluate(CausalConv{x.select(1, head),
                                              call.fusion.convolution.slice(0, first, size),
                                              call.fusion.past.slice(2, first, size),
                                              call.sequences,
                                              {},
                                              true});
    for (int64_t token = 0; token < x.shape[0]; ++token)
      out.set_row(token * x.shape[1] + head, part.out[token]);
    for (int64_t row = 0; row < past.rows(); ++row)
      std::ranges::copy(part.state[row], past[row].begin() + first);
  }
  return out;
}

void normalize_and_gate(const GatedDelta& call, Matrix& out) {
  const Matrix weight = load(call.fusion.norm_weight);
  const Matrix gate = load(call.fusion.gate);
  for (int64_t row = 0; row < out.rows(); ++row) {
    double squares = 0;
    for (const Number& number : out[row]) squares += number.value * number.value;
    const double rms = std::sqrt(squares / static_cast<double>(out.columns()) + call.eps);
    for (int64_t i = 0; i < out.columns(); ++i) {
      const double logit = gate[row][i].value;
      const double factor =
          weight[0][i].value * (call.fusion.logistic_gate ? 1 : logit) * logistic(logit) / rms;
      out[row][i] = {out[row][i].value * factor, out[row][i].size * std::abs(factor)};
    }
  }
}

}  // namespace

Advanced evaluate(const CausalConv& call) {
  const Matrix x = load(call.x);
  const Matrix weight = load(call.weight);
  Advanced result{Matrix(x.rows(), x.columns()), load(call.state)};
  const int64_t kept = call.kept();
  const StretchList stretches = call.stretches();
  for (int index = 0; index < stretches.size(); ++index) {
    const Stretch stretch = stretches[index];
    if (stretch.slot < 0 || stretch.first == stretch.end) continue;
    int64_t oldest = stretch.slot * kept;
    for (int token = stretch.first; token < stretch.end; ++token) {
      oldest = copy_rows(result.state, oldest, stretches.slot_after(stretch, token) * kept, kept);
      if (stretch.fresh && token == stretch.first) clear_rows(result.state, oldest, kept);
      for (int64_t channel = 0; channel < x.columns(); ++channel) {
        Number& sum = result.out[token][channel];
        for (int64_t tap = 0; tap < call.width(); ++tap) {
          const int64_t row = tap * call.dilation;
          const Number& input = row < kept ? result.state[oldest + row][channel] : x[token][channel];
          accumulate({&sum, 1}, weight[channel][tap].value, {&input, 1});
        }
        if (call.silu) sum.value *= logistic(sum.value);
      }
      for (int64_t tap = 1; tap < kept; ++tap)
        result.state.set_row(oldest + tap - 1, result.state[oldest + tap]);
      result.state.set_row(oldest + kept - 1, x[token]);
    }
  }
  return result;
}

Advanced evaluate(const GatedDelta& call) {
  Advanced result{Matrix(call.v.rows(), call.v.columns()), load(call.state), load(call.fusion.past)};
  const auto input = [&](const Tensor& x, int64_t place) {
    return call.is_fused() ? convolved(call, x, place * call.q.shape[1] * call.q.columns(), result.past)
                           : load(x);
  };
  const Matrix q = input(call.q, 0);
  const Matrix k = input(call.k, 1);
  const Matrix v = input(call.v, 2);
  const Matrix decay = load(call.decay);
  const Matrix decay_bias = load(call.decay_bias);
  const Matrix decay_scale = load(call.decay_scale);
  const Matrix strength = load(call.strength);
  const int64_t heads = call.v.shape[1];
  const int64_t size = q.columns();

  const auto advance = [&](int64_t token, int64_t head, int64_t first_row) {
    const int64_t key_row = token * call.q.shape[1] + call.key_head(head);
    const std::vector<double> key = normalized(k[key_row], call.eps, 1);
    const std::vector<double> query = normalized(q[key_row], call.eps, 1 / std::sqrt(size));
    const double kept =
        std::exp(decay_scale[0][head].value * softplus(decay[token][head].value + decay_bias[0][head].value));
    const std::span<const Number> value = v[token * heads + head];
    std::vector<Number> correction(value.begin(), value.end());
    for (int64_t i = 0; i < size; ++i) {
      for (Number& number : result.state[first_row + i]) number = {number.value * kept, number.size * kept};
      accumulate(correction, -key[i], result.state[first_row + i]);
    }
    for (int64_t i = 0; i < size; ++i) {
      accumulate(result.state[first_row + i], key[i] * logistic(strength[token][head].value), correction);
      accumulate(result.out[token * heads + head], query[i], result.state[first_row + i]);
    }
  };
  const StretchList stretches = call.stretches();
  for (int index = 0; index < stretches.size(); ++index) {
    const Stretch stretch = stretches[index];
    if (stretch.slot < 0 || stretch.first == stretch.end) continue;
    for (int64_t head = 0; head < heads; ++head) {
      const auto row_of = [&](int slot) { return (slot * heads + head) * size; };
      int64_t first_row = row_of(stretch.slot);
      for (int token = stretch.first; token < stretch.end; ++token) {
        first_row = copy_rows(result.state, first_row, row_of(stretches.slot_after(stretch, token)), size);
        if (stretch.fresh && token == stretch.first) clear_rows(result.state, first_row, size);
        advance(token, head, first_row);
      }
    }
  }
  if (call.is_fused()) normalize_and_gate(call, result.out);
  return result;
}

}  // namespace gatefuse::reference
