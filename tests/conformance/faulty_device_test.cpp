// Shows that the conformance run can fail: each test gives it the reference with one fault.
#include <gtest/gtest.h>

#include <cmath>

#include "backends/devices.h"
#include "backends/reference/matrix.h"
#include "conformance/conformance.h"

namespace gatefuse::conformance {
namespace {

constexpr size_t workspace_bytes = 1000;

// What a fault may look at and spoil. `run` computes the right result of a call.
struct Scene {
  const Operation& operation;
  std::byte* workspace;
  int threads;
  Device& reference;

  template <class Call = Linear>
  Call call() const {
    return std::get<Call>(operation);
  }
  void run(const Operation& other) const { reference.run(other, {}); }
  Linear run() const {
    run(operation);
    return call();
  }
};
using Fault = std::function<void(const Scene&)>;

class FaultyDevice : public Device {
 public:
  FaultyDevice(const DeviceOptions& options, Fault fault, bool host_memory)
      : info_{.name = "faulty",
              .host_memory = host_memory,
              .threads = options.threads == 0 ? 2 : options.threads,
              .kernel_sets = {"sound", "faulty"}},
        fault_(std::move(fault)) {
    apply_options(info_, options);
  }
  const DeviceInfo& info() const override { return info_; }

 protected:
  Plan plan_checked(const Operation& /*operation*/) const override { return {workspace_bytes, "mock"}; }
  void run_checked(const Operation& operation, const Execution& execution) override {
    if (info_.kernel_set == "sound") return reference_->run(operation, {});
    fault_({operation, static_cast<std::byte*>(execution.workspace), info_.threads, *reference_});
  }

 private:
  DeviceInfo info_;
  Fault fault_;
  std::unique_ptr<Device> reference_ = open_device("reference");
};

// Computes when it records, so a replay does not see new inputs.
class EagerDevice final : public FaultyDevice {
 public:
  using FaultyDevice::FaultyDevice;
  Replay record(std::span<const Operation> operations, const Execution& execution) override {
    run(operations.front(), execution);
    return [] {};
  }
};

template <class Mock = FaultyDevice>
Report run_with(const std::string& filter, const Fault& fault, bool host_memory = true) {
  return run(
      [&](const DeviceOptions& options) { return std::make_unique<Mock>(options, fault, host_memory); },
      {.filter = filter, .jobs = 1});
}

// Every case must fail on the faulty kernel set, for the given reason, and none on the sound one.
void expect_caught(const std::string& filter, const std::string& reason, const Fault& fault) {
  for (const Result& result : run_with(filter, fault).results) {
    EXPECT_EQ(result.passed, result.kernel_set == "sound") << result.name << ": " << result.detail;
    EXPECT_EQ(result.kernel, "mock");
    EXPECT_TRUE(result.passed || result.detail.find(reason) != std::string::npos) << result.detail;
  }
}

void change(const Tensor& out, double factor, double offset = 0) {
  reference::Matrix values = reference::load(out);
  for (int64_t row = 0; row < values.rows(); ++row) {
    for (reference::Number& number : values[row]) number.value = number.value * factor + offset;
  }
  reference::store(values, out);
}

void flip_last_bit(const Tensor& out) { *out.at() ^= std::byte{1}; }

constexpr const char* plain = "linear/types/Q4_K/fast/F32-F32";

TEST(FaultyDevice, PassesWithoutAFaultInEitherKindOfMemory) {
  for (const bool host_memory : {true, false}) {
    const Report report = run_with(
        "linear/layouts/Q8_0", [](const Scene& scene) { scene.run(); }, host_memory);
    EXPECT_EQ(report.results.size(), 2 * case_names({.filter = "linear/layouts/Q8_0"}).size());
    EXPECT_EQ(report.failures(), 0);
  }
}

TEST(FaultyDevice, RowsJustPastTheTolerance) {
  expect_caught(plain, "row error 0.016", [](const Scene& scene) { change(scene.run().out, 1.0161); });
  expect_caught("linear/types/Q4_K/exact/F32-F32", "row error 0.0016",
                [](const Scene& scene) { change(scene.run().out, 1.00161); });
}

TEST(FaultyDevice, OneElementThatTheNormHides) {
  expect_caught(plain, "out[0, 200]",
                [](const Scene& scene) { change(scene.run().out.select(0, 0).slice(0, 200, 1), 1, 0.15); });
}

TEST(FaultyDevice, AnUnwrittenColumn) {
  expect_caught(plain, "nan", [](const Scene& scene) {
    Linear call = scene.call();
    call.weight = call.weight.slice(0, 0, 255);
    call.out = call.out.slice(1, 0, 255);
    scene.run(call);
  });
}

TEST(FaultyDevice, WritesWhereItMayNot) {
  expect_caught(plain, "outside the view", [](const Scene& scene) { scene.run().out.at()[-1] = {}; });
  expect_caught(plain, "in an input", [](const Scene& scene) { flip_last_bit(scene.run().x); });
  expect_caught(plain, "outside the workspace", [](const Scene& scene) {
    scene.run();
    scene.workspace[workspace_bytes] = {};
  });
  expect_caught("linear/layouts/Q4_K", "outside the view", [](const Scene& scene) {
    const Tensor out = scene.run().out;
    const bool has_gaps = out.strides[0] > out.row_bytes();
    out.at()[has_gaps ? out.row_bytes() : extent(out).end] = {};
  });
}

TEST(FaultyDeviceDeathTest, ReadsPastTheWeights) {
  const auto over_read = [](const Scene& scene) {
    const Tensor weight = scene.run().weight;
    scene.workspace[0] = weight.at()[weight.bytes()];
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(run_with(plain, over_read), "");
}

TEST(FaultyDevice, TrustsTheWorkspaceToBeZero) {
  expect_caught(plain, "out[0, 0]", [](const Scene& scene) {
    change(scene.run().out, 1, static_cast<double>(scene.workspace[7]));
  });
}

TEST(FaultyDevice, BitsThatDependOnTheWrongThing) {
  int calls = 0;
  const auto flip_if = [](std::function<bool(const Scene&)> condition) {
    return [condition = std::move(condition)](const Scene& scene) {
      const Tensor out = scene.run().out;
      if (condition(scene)) flip_last_bit(out);
    };
  };
  expect_caught(plain, "second run", flip_if([&](const Scene&) { return ++calls % 2 == 0; }));
  expect_caught("linear/threads", "on 3 threads",
                flip_if([](const Scene& scene) { return scene.threads == 3; }));
  expect_caught("linear/batches/Q8_0", "batch of 9",
                flip_if([](const Scene& scene) { return scene.call().x.shape[0] == 9; }));
  expect_caught("linear/isolation", "others held nan", flip_if([](const Scene& scene) {
                  return std::isnan(reference::load(scene.call().x)[1][0].value);
                }));
}

TEST(FaultyDevice, AReplayOfOldInputs) {
  for (const Result& result :
       run_with<EagerDevice>("linear/replay", [](const Scene& scene) { scene.run(); }).results) {
    EXPECT_NE(result.detail.find("in a replay"), std::string::npos) << result.name;
  }
}

TEST(FaultyDevice, AnErrorFailsOnlyItsOwnCase) {
  expect_caught("linear/types/Q4_K", "no kernel",
                [](const Scene&) { fail(Status::unsupported, "no kernel"); });
}

TEST(FaultyDevice, EmptySlotsThatAreNotExactlyZero) {
  expect_caught("expert_matmul/ids-outside", "expected 0 ", [](const Scene& scene) {
    scene.run(scene.operation);
    change(scene.call<ExpertMatmul>().out, 1, 1e-6);
  });
}

TEST(FaultyDevice, IgnoredArguments) {
  expect_caught("moe_experts/partial", "out[", [](const Scene& scene) {
    auto call = scene.call<MoeExperts>();
    call.experts.down_bias = {};
    scene.run(call);
  });
  expect_caught("route/groups/", "ids[", [](const Scene& scene) {
    auto call = scene.call<Route>();
    call.routing.top_groups = call.routing.groups;
    scene.run(call);
  });
  expect_caught("moe_layer/like-qwen2/Q4_K:Q8_0/fast/F32-F32/T3,", "out[", [](const Scene& scene) {
    auto call = scene.call<MoeLayer>();
    call.weights.shared.router = {};
    scene.run(call);
  });
}

}  // namespace
}  // namespace gatefuse::conformance
