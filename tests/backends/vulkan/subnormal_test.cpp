// F16 values come through bit for bit, whether or not the driver can promise to keep subnormal ones.
#include <cmath>
#include <numeric>

#include "base/half.h"
#include "mock_driver.h"

namespace gatefuse::vulkan {
namespace {

class VulkanHalves : public VulkanTest, public testing::WithParamInterface<bool> {
 protected:
  VulkanHalves() { driver.promises_subnormals = GetParam(); }

  template <class To, class From>
  std::vector<To> converted(Type to, Type from, const std::vector<From>& values) {
    const auto device = open();
    std::vector<To> results(values.size());
    const Handle input = device->allocate(values.size() * sizeof(From));
    const Handle output = device->allocate(results.size() * sizeof(To));
    device->upload(input.get(), values.data(), values.size() * sizeof(From), nullptr);
    device->run(Dequantize{Tensor::dense(input.get(), from, {std::ssize(values)}),
                           Tensor::dense(output.get(), to, {std::ssize(values)})},
                {});
    device->download(results.data(), output.get(), results.size() * sizeof(To), nullptr);
    return results;
  }
};

TEST_P(VulkanHalves, EveryOneIsRead) {
  std::vector<uint16_t> halves(65536);
  std::iota(halves.begin(), halves.end(), 0);
  const std::vector<float> values = converted<float>(Type::f32, Type::f16, halves);
  for (const uint16_t half : halves) {
    const float expected = half_to_float(half);
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(values[half]) : values[half] == expected) << half;
  }
}

TEST_P(VulkanHalves, EveryOneIsWrittenAndRoundedToEven) {
  std::vector<float> values;
  for (uint16_t half = 0; half < 0x7BFF; ++half) {
    const float tie = std::midpoint(half_to_float(half), half_to_float(half + 1));
    for (const float value :
         {half_to_float(half), std::nextafter(tie, 0.0F), tie, std::nextafter(tie, INFINITY)})
      values.insert(values.end(), {value, -value, -value});  // so that each reaches both halves of a word
  }
  const std::vector<uint16_t> halves = converted<uint16_t>(Type::f16, Type::f32, values);
  for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(halves[i], float_to_half(values[i])) << values[i];
}

INSTANTIATE_TEST_SUITE_P(Promised, VulkanHalves, testing::Bool());

}  // namespace
}  // namespace gatefuse::vulkan
