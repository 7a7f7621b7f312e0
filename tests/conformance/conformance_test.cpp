// Runs the conformance cases on each device. GATEFUSE_TEST_SMALL=1 keeps to the small subset, for slow tools.
#include "conformance/conformance.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <set>

#include "backends/devices.h"
#include "formats/formats.h"
#include "support/needed_device.h"

namespace gatefuse::conformance {
namespace {

template <class... Calls>
std::vector<std::string> names_of(const std::variant<Calls...>& /*operation*/) {
  return {Calls::name...};
}

void expect_no_failure(const Report& report) {
  for (const Result& result : report.results) {
    EXPECT_TRUE(result.passed) << result.name << " on " << result.kernel_set << " (" << result.kernel
                               << "): " << result.detail;
  }
}

class Conformance : public testing::TestWithParam<std::tuple<std::string, std::string>> {};

TEST_P(Conformance, Passes) {
  const auto& [backend, operation] = GetParam();
  NEEDS_DEVICE(backend);
  const bool small = std::getenv("GATEFUSE_TEST_SMALL") != nullptr;  // NOLINT(concurrency-mt-unsafe)
  expect_no_failure(run(backend, {.filter = "/" + operation + "/", .small = small}));
}

INSTANTIATE_TEST_SUITE_P(Devices, Conformance,
                         testing::Combine(testing::Values("cpu", "cuda"),
                                          testing::ValuesIn(names_of(Operation{}))),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" + std::get<1>(test.param);
                         });

TEST(CaseList, TheReferenceDevicePassesOnStridedViews) {
  expect_no_failure(run("reference", {.filter = "/layouts/", .small = true}));
}

TEST(CaseList, NamesAreDistinct) {
  std::set<std::string> seen;
  for (const std::string& name : case_names()) EXPECT_TRUE(seen.insert(name).second) << name;
}

TEST(CaseList, TheSmallSubsetReachesEveryOperatorAndFormat) {
  const std::set<std::string> with_weights{Dequantize::name,   GatherRows::name,   Linear::name,
                                           ExpertMatmul::name, ExpertGateUp::name, MoeExperts::name,
                                           MoeLayer::name};
  const std::vector<std::string> names = case_names({.small = true});
  const auto has = [&](const std::string& start) {
    return std::ranges::any_of(names, [&](const std::string& name) { return name.starts_with(start); });
  };
  for (const std::string& operation : names_of(Operation{})) {
    EXPECT_TRUE(has(operation + "/")) << operation;
    if (!with_weights.contains(operation)) continue;
    for (const Type format : formats::decodable_types) {
      const std::string start = join_text(operation, "/formats/", format);
      EXPECT_TRUE(has(start)) << start;
    }
  }
}

TEST(CaseList, AFilterThatMatchesNothingIsAnError) {
  EXPECT_THROW(run("reference", {.filter = "no such case"}), Error);
}

}  // namespace
}  // namespace gatefuse::conformance
