// Which device "auto" takes among made-up back ends, and what it says of those before it.
#include "backends/devices.h"

#include <gtest/gtest.h>

#include "backends/cpu/cpu_backend.h"
#include "backends/reference/reference_backend.h"

namespace gatefuse {
namespace {

// Only its second device opens, and that is the reference.
std::unique_ptr<Device> open_second(int index, const DeviceOptions& options) {
  if (index != 1) fail(Status::device_error, "no code");
  return reference::backend().open(0, options);
}

constexpr Backend absent{"absent", [] { return Census{0, "no driver"}; }, nullptr};
constexpr Backend outdated{"outdated", [] { return Census{0, "old driver", "old driver"}; }, nullptr};
constexpr Backend broken{"broken", [] { return Census{1}; }, open_second};
constexpr Backend pair{"pair", [] { return Census{2}; }, open_second};
constexpr Backend software{"software", [] { return Census{.devices = 2, .emulated = 1}; }, open_second};

DeviceInfo best_of(std::vector<Backend> backends, const DeviceOptions& options = {}) {
  backends.push_back(cpu::backend());
  return open_best_device(backends, options)->info();
}

TEST(BestDevice, SaysNothingOfHardwareThatIsNotThere) {
  const DeviceInfo info = best_of({absent});
  EXPECT_EQ(info.name, "cpu");
  EXPECT_EQ(info.passed_over, "");
}

TEST(BestDevice, TakesTheNextBackEndAndGivesEveryReason) {
  const DeviceInfo info = best_of({outdated, absent, broken}, {.threads = 3});
  EXPECT_EQ(info.name, "cpu");
  EXPECT_EQ(info.threads, 3);
  EXPECT_EQ(info.passed_over, "outdated is not used (old driver); broken:0 is not used (no code)");
}

TEST(BestDevice, TakesTheNextDeviceOfABackEndUnlessItIsSoftware) {
  const DeviceInfo info = best_of({pair, outdated});
  EXPECT_EQ(info.name, "reference");
  EXPECT_EQ(info.passed_over, "pair:0 is not used (no code)");
  EXPECT_EQ(best_of({software}).name, "cpu");
}

TEST(BestDevice, WrongOptionsLeadToNoOtherDevice) {
  EXPECT_EQ(best_of({broken}, {.kernel_set = "portable"}).kernel_set, "portable");
  EXPECT_THROW(best_of({pair}, {.kernel_set = "portable"}), Error);
  EXPECT_THROW(best_of({broken}, {.threads = -1}), Error);
}

}  // namespace
}  // namespace gatefuse
