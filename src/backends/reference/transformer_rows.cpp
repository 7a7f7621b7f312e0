// The operators of a transformer block that work on one token at a time.
#include <cstring>

#include "backends/reference/operators.h"

namespace gatefuse::reference {
namespace {

Number operator+(Number first, Number second) {
  return {first.value + second.value, std::hypot(first.size, second.size)};
}

Number operator*(Number number, double factor) {
  return {number.value * factor, number.size * std::abs(factor)};
}

// `absent` for a table that was left out, and NaN outside it.
Number entry(const Matrix& table, double row, int64_t column, double absent) {
  if (table.columns() == 0) return {absent, absent};
  if (row < 0 || row >= static_cast<double>(table.rows())) return {NAN, NAN};
  return table[static_cast<int64_t>(row)][column];
}

void normalize(std::span<Number> row, double eps) {
  double squares = 0;
  for (const Number& number : row) squares += number.value * number.value;
  const double inverse = 1 / std::sqrt(squares / static_cast<double>(row.size()) + eps);
  for (Number& number : row) number = number * inverse;
}

void center(std::span<Number> row) {
  double sum = 0;
  for (const Number& number : row) sum += number.value;
  const double mean = sum / static_cast<double>(row.size());
  for (Number& number : row) number = number + Number{-mean, std::abs(mean)};
}

Matrix with_bias(const Tensor& values, const Tensor& bias) {
  Matrix sums = load(values);
  const Matrix biases = load(bias);
  for (int64_t row = 0; bias && row < sums.rows(); ++row) accumulate(sums[row], 1, biases[0]);
  return sums;
}

void rotate(const QkNormRope& call, int pairs, double position, std::span<Number> head) {
  const auto look_up = [&](const Tensor& table, int pair) -> double {
    if (position < 0 || position >= static_cast<double>(table.shape[0])) return NAN;
    return *reinterpret_cast<const float*>(table.at(static_cast<int64_t>(position)) +
                                           pair * QkNormRope::pair_stride(table));
  };
  for (int pair = 0; pair < pairs; ++pair) {
    Number& first = head[call.interleaved ? 2 * pair : pair];
    Number& second = head[call.interleaved ? 2 * pair + 1 : pair + pairs];
    const double cos = look_up(call.cos, pair);
    const double sin = look_up(call.sin, pair);
    const Number turned = first * cos + second * -sin;
    second = first * sin + second * cos;
    first = turned;
  }
}

Matrix prepare(const QkNormRope& call, const QkNormRope::Part& part) {
  Matrix heads = load(part.heads);
  const Matrix bias = load(part.bias);
  const Matrix weight = load(part.weight);
  const Matrix positions = load(call.positions);
  const int64_t tokens = part.heads.shape[1];
  const int64_t count = part.heads.shape[2];
  for (int64_t row = 0; row < heads.rows(); ++row) {
    const std::span<Number> head = heads[row];
    const int64_t token = row / count % tokens;
    const int64_t sequence = call.positions.rank == 2 ? row / count / tokens : 0;
    if (part.bias) accumulate(head, call.bias_scale, bias[row % count]);
    if (part.norm) normalize(head, call.eps);
    for (int64_t i = 0; i < heads.columns(); ++i) head[i] = head[i] * entry(weight, 0, i, 1).value;
    rotate(call, part.pairs, call.positions ? positions[sequence][token].value : static_cast<double>(token),
           head);
    for (Number& number : head) number = number * part.scale;
  }
  return heads;
}

Matrix with_normed_branch(const ResidualNorm& call) {
  const ResidualNorm::Fusion& fusion = call.fusion;
  const auto normed = [&](Matrix rows, const Tensor& weight) {
    const Matrix weights = load(weight);
    for (int64_t token = 0; token < rows.rows(); ++token) {
      normalize(rows[token], call.eps);
      for (int64_t i = 0; i < rows.columns(); ++i) rows[token][i] = rows[token][i] * weights[0][i].value;
    }
    return rows;
  };
  Matrix branch = normed(load(call.y), fusion.y_weight);
  if (fusion.other) {
    const Matrix other = normed(load(fusion.other), fusion.other_weight);
    for (int64_t token = 0; token < other.rows(); ++token) accumulate(branch[token], 1, other[token]);
    branch = normed(branch, fusion.sum_weight);
  }
  Matrix x = load(call.x);
  const double scale = entry(load(fusion.x_scale), 0, 0, 1).value;
  for (int64_t token = 0; token < x.rows(); ++token) {
    for (int64_t i = 0; i < x.columns(); ++i)
      x[token][i] = (x[token][i] + branch[token][i] * fusion.y_scale) * scale;
  }
  return x;
}

// Keeps every bit if the types agree.
void copy(const Tensor& from, const Tensor& to) {
  if (from.type != to.type) return store(load(from), to);
  for (int64_t row = 0; !to.empty() && row < to.rows(); ++row)
    std::memcpy(to.row(row), from.row(row), to.row_bytes());
}

}  // namespace

NormedRows evaluate(const ResidualNorm& call) {
  if (call.is_fused()) return {with_normed_branch(call), {}};
  const Matrix y = with_bias(call.y, call.bias);
  const Matrix multiplier = load(call.uses_gate() ? call.gate : call.layer_scale);
  const Matrix weight = load(call.weight);
  const Matrix scale = load(call.scale);
  const Matrix shift = load(call.shift);
  const Matrix rows = load(call.rows);
  NormedRows result{load(call.x), Matrix(call.x.rows(), call.x.columns())};
  for (int64_t token = 0; token < result.x.rows(); ++token) {
    const double row = call.rows ? rows[0][token].value : 0;
    const std::span<Number> x = result.x[token];
    for (int64_t i = 0; call.y && i < std::ssize(x); ++i) {
      x[i] = x[i] + y[token][i] * entry(multiplier, call.uses_gate() ? row : 0, i, 1).value;
    }
    result.out.set_row(token, x);
    const std::span<Number> out = result.out[token];
    if (call.centered) center(out);
    normalize(out, call.eps);
    for (int64_t i = 0; i < std::ssize(out); ++i) {
      const double factor = entry(weight, 0, i, 1).value * (1 + entry(scale, row, i, 0).value);
      out[i] = (out[i] * factor + entry(shift, row, i, 0)) * call.out_scale;
    }
  }
  return result;
}

std::array<Matrix, 3> evaluate(const QkNormRope& call) {
  const auto [q, k, v] = call.parts();
  return {prepare(call, q), prepare(call, k), call.changes_v() ? prepare(call, v) : load(call.v)};
}

Matrix evaluate(const GatedActivation& call) {
  Matrix out =
      activate(call.activation, with_bias(call.gate, call.gate_bias), with_bias(call.up, call.up_bias));
  for (int64_t row = 0; row < out.rows(); ++row) {
    for (Number& number : out[row]) number = number * call.out_scale;
  }
  return out;
}

void perform(const SplitQkv& call) {
  for (const auto& [from, to] : call.copies()) copy(from, to);
}

void perform(const KvAppend& call) {
  const Matrix slots = load(call.slots);
  const Matrix positions = load(call.positions);
  const CacheShape shape = cache_shape(call.k_cache, call.page_table);
  const int64_t page_tokens = call.k_cache.shape[1];
  const auto is_within = [](double index, int64_t count) {
    return index >= 0 && index < static_cast<double>(count);
  };
  for (int64_t token = 0; token < call.k.shape[0]; ++token) {
    if (!is_within(slots[0][token].value, shape.slots) ||
        !is_within(positions[0][token].value, shape.capacity))
      continue;
    const auto slot = static_cast<int64_t>(slots[0][token].value);
    const auto position = static_cast<int64_t>(positions[0][token].value);
    const int64_t page =
        call.page_table ? reinterpret_cast<const int32_t*>(call.page_table.at(slot))[position / page_tokens]
                        : slot;
    if (page < 0 || page >= call.k_cache.shape[0]) continue;
    const auto place = [&](const Tensor& cache) {
      return cache.select(0, page).select(0, position % page_tokens);
    };
    copy(call.k.select(0, token), place(call.k_cache));
    copy(call.v.select(0, token), place(call.v_cache));
  }
}

}  // namespace gatefuse::reference
