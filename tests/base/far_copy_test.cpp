#include "base/far_copy.h"

#include <gtest/gtest.h>

#include <numeric>
#include <vector>

namespace gatefuse {
namespace {

TEST(FarCopy, WritesExactlyItsValuesAtAnyAlignment) {
  std::vector<float> from(2100);
  std::iota(from.begin(), from.end(), 1.0F);
  for (const size_t count : {0, 1, 15, 16, 17, 47, 2099}) {
    for (size_t offset = 0; offset < 17; ++offset) {
      const auto values = std::span(from).subspan(1, count);
      std::vector<float> got(count + 40);
      std::vector<float> expected = got;
      std::ranges::copy(values, &expected[offset]);
      copy_far(values, &got[offset]);
      EXPECT_EQ(got, expected) << count << " values at " << offset;
    }
  }
}

}  // namespace
}  // namespace gatefuse
