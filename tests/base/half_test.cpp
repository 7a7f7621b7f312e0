#include "base/half.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>

namespace gatefuse {
namespace {

struct Encoding {
  int fraction_bits;
  int bias;
  uint16_t infinity;
  float (*widen)(uint16_t);
  uint16_t (*narrow)(float);

  // By IEEE's definition. Infinity's bits give the next power of two, which is what rounding compares with.
  double magnitude(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int significand = (bits & ((1 << fraction_bits) - 1)) + (exponent != 0 ? 1 << fraction_bits : 0);
    return std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
  }
};

constexpr std::array encodings{Encoding{10, 15, 0x7C00, [](uint16_t bits) { return half_to_float(bits); },
                                        [](float value) { return float_to_half(value); }},
                               Encoding{7, 127, 0x7F80, [](uint16_t bits) { return bfloat_to_float(bits); },
                                        [](float value) { return float_to_bfloat(value); }}};

TEST(Half, EveryFiniteValueWidensExactlyAndComesBack) {
  for (const Encoding& encoding : encodings) {
    for (uint16_t bits = 0; bits < encoding.infinity; ++bits) {
      const auto value = static_cast<float>(encoding.magnitude(bits));
      ASSERT_EQ(encoding.widen(bits), value);
      ASSERT_EQ(bit_cast<uint32_t>(encoding.widen(bits | 0x8000U)), bit_cast<uint32_t>(-value));
      ASSERT_EQ(encoding.narrow(value), bits);
      ASSERT_EQ(encoding.narrow(-value), bits | 0x8000U);
    }
  }
}

TEST(Half, EveryMidpointRoundsToEven) {
  for (const Encoding& encoding : encodings) {
    for (int bits = 0; bits < encoding.infinity; ++bits) {
      const auto middle = static_cast<float>((encoding.magnitude(bits) + encoding.magnitude(bits + 1)) / 2);
      ASSERT_EQ(encoding.narrow(middle), bits + bits % 2);
      ASSERT_EQ(encoding.narrow(std::nextafter(middle, 0.0F)), bits);
      ASSERT_EQ(encoding.narrow(std::nextafter(middle, INFINITY)), bits + 1);
    }
  }
}

TEST(Half, InfinityAndNanStayWhatTheyAre) {
  for (const Encoding& encoding : encodings) {
    EXPECT_EQ(encoding.widen(encoding.infinity), INFINITY);
    EXPECT_EQ(encoding.widen(encoding.narrow(-INFINITY)), -INFINITY);
    for (const uint32_t nan : {0x7F800001U, 0x7FC00000U, 0xFFFFFFFFU}) {
      EXPECT_TRUE(std::isnan(encoding.widen(encoding.narrow(bit_cast<float>(nan)))));
    }
  }
}

}  // namespace
}  // namespace gatefuse
