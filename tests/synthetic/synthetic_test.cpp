#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "formats/formats.h"
#include "formats/plain_block.h"
#include "synthetic/weights.h"

namespace gatefuse {
namespace {

TEST(Synthetic, WeightsHaveZeroMeanAndTheChosenDeviation) {
  constexpr int64_t count = 1 << 19;
  for (const Type type : formats::decodable_types) {
    for (const float deviation : {0.02F, 3.0F}) {
      synthetic::Random random(1);
      const HostTensor weights = synthetic::weights(type, {count}, random, deviation);
      std::vector<double> values(count);
      formats::visit(type, [&]<class Format>(Format) {
        formats::decode_values<Format>(weights.data(), 0, count, values.data());
      });
      double sum = 0;
      double squares = 0;
      for (const double value : values) {
        sum += value;
        squares += value * value;
      }
      EXPECT_NEAR(sum / count, 0, 0.01 * deviation) << to_text(type);
      EXPECT_NEAR(std::sqrt(squares / count), deviation, 0.03 * deviation) << to_text(type);
    }
  }
}

TEST(Synthetic, TheSeedDecidesTheBytes) {
  const auto make = [](uint64_t seed) {
    synthetic::Random random(seed);
    const HostTensor weights = synthetic::weights(Type::q4_k, {3, 512}, random, 1);
    return std::string(weights.data<char>(), weights.bytes());
  };
  EXPECT_EQ(make(1), make(1));
  EXPECT_NE(make(1), make(2));
}

}  // namespace
}  // namespace gatefuse
