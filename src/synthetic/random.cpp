#include "synthetic/random.h"

#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/half.h"

namespace gatefuse::synthetic {
namespace {

constexpr size_t table_size = 4096;
using Table = std::array<float, table_size>;

// Gaussian samples of mean 0 and variance 1/2. The sum of two gives millions of values for two look-ups.
const Table& halves() {
  static const Table table = [] {
    Table samples{};
    Random random(1);
    double squares = 0;
    for (size_t i = 0; i < table_size; i += 2) {
      const double radius = std::sqrt(-std::log(1 - random.uniform()));
      samples[i] = static_cast<float>(radius * std::cos(2 * std::numbers::pi * random.uniform()));
      samples[i + 1] = -samples[i];
      squares += 2.0 * samples[i] * samples[i];
    }
    for (float& sample : samples) sample *= static_cast<float>(std::sqrt(table_size / (2 * squares)));
    return samples;
  }();
  return table;
}

float draw(const Table& table, uint64_t bits) {
  return table[bits % table_size] + table[(bits >> 32) % table_size];
}

template <class Narrow>
void fill_rows(const Tensor& tensor, Random& random, float deviation, float mean, Narrow narrow) {
  const Table& table = halves();
  const int64_t columns = tensor.columns();
  for (int64_t row = 0; row < tensor.rows(); ++row) {
    auto* values = reinterpret_cast<decltype(narrow(0.0F))*>(tensor.row(row));
    for (int64_t i = 0; i < columns; ++i) values[i] = narrow(mean + deviation * draw(table, random.bits()));
  }
}

}  // namespace

float Random::gaussian() { return draw(halves(), bits()); }

void fill_gaussian(const Tensor& tensor, Random& random, float deviation, float mean) {
  if (tensor.empty()) return;
  switch (tensor.type) {
    case Type::f32:
      return fill_rows(tensor, random, deviation, mean, [](float value) { return value; });
    case Type::f16:
      return fill_rows(tensor, random, deviation, mean, [](float value) { return float_to_half(value); });
    case Type::bf16:
      return fill_rows(tensor, random, deviation, mean, [](float value) { return float_to_bfloat(value); });
    default:
      fail(Status::invalid_argument, "fill_gaussian: tensor: expected F32, F16 or BF16, got ", tensor.type);
  }
}

HostTensor gaussian(Type type, std::initializer_list<int64_t> shape, Random& random, float deviation,
                    float mean) {
  HostTensor tensor(type, shape);
  fill_gaussian(tensor.view(), random, deviation, mean);
  return tensor;
}

}  // namespace gatefuse::synthetic
